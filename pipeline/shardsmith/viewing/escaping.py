"""Format users' text and numbers for a terminal or a page."""

import unicodedata

from shardsmith.core.errors import printable


def visible(text: str) -> str:
    """Return the text on one line, with each control, bidi or other invisible character escaped."""
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


def columns(text: str) -> int:
    """Estimate how many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") - bool(unicodedata.combining(char)) for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(part: float, whole: float) -> str:
    """Format a share so that it reads 0% only for none, and 100% only for all."""
    share = 100 * part / whole if whole else 0
    if share in (0, 100):
        return f"{share:.0f}%"
    return "<0.01%" if share < 0.01 else ">99.99%" if share > 99.99 else f"{share:.{1 if 1 <= share <= 99 else 2}f}%"
