"""The constants that the compiled loops share with their callers."""

WINDOW = 24
"""The index holds the hash of each stretch of this many bytes in the items' letters."""
STRIDE = 8
"""A document is looked up at every eighth byte."""
SHORTEST_ITEM = WINDOW + STRIDE - 1
"""A run of this many bytes holds a window that is looked up, wherever the run starts."""
SEPARATOR = 0
"""This byte stands before and after the letters of each item. Folded text never holds it."""

REPEATED = 255
"""This stands for the number of rows that share a window, if the window has occurred earlier in the same item."""

# The fields of a run, which is a stretch of letters that a document and an item have in common.
DOCUMENT, ITEM, DOCUMENT_START, ITEM_START, LENGTH = range(5)
RUN_FIELDS = 5
RECENT_RUNS = 256
"""The scan remembers this many runs, so that it need not follow a run again from each of its windows."""
