"""Users' text made fit to look at, in a terminal or on a page."""

import unicodedata

from shardsmith.core.errors import printable


def visible(text: str) -> str:
    """One line, in which each control, bidi or otherwise unseen character is spelled as an escape."""
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


def columns(text: str) -> int:
    """About how wide visible text is, in Latin letters."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") - bool(unicodedata.combining(char)) for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(part: float, whole: float) -> str:
    """Never 0% for some, nor 100% for not all."""
    share = 100 * part / whole if whole else 0
    if share in (0, 100):
        return f"{share:.0f}%"
    return "<0.01%" if share < 0.01 else ">99.99%" if share > 99.99 else f"{share:.{1 if 1 <= share <= 99 else 2}f}%"
