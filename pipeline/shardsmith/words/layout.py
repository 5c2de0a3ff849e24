"""The constants that the compiled loops share with their callers."""

ROW = 16
"""The bytes that the table of pieces has for each id: the folded piece, and its size in the last byte."""
UNLISTED = 255
"""This stands for the size of a piece that is too long for its row, or that holds only part of a character."""
LONGEST_CHARACTER = 48
"""No character folds to more bytes than this. The longest is U+FDFA, a ligature of four Arabic words."""
CODE_POINTS = 0x20000
"""The table of characters ends here. What follows is nearly all rare Chinese characters, which have nothing to fold."""
SPACE = 32
