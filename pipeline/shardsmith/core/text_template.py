"""The template of `--text-template`, such as `{title}\\n\\n{text}`, which builds a document from a row's columns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from shardsmith.core.errors import ConfigError

_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\", "{{": "{", "}}": "}"}
_MARKUP = re.compile(r"\\[nt\\]|\{\{|\}\}|\{([^{}]+)\}|[{}]")
# The pattern is for bytes, since a text is not known to be UTF-8 until the steps check it.
_NOT_BLANK = r"[^ \t\n\r\f\v]"


@dataclass(frozen=True)
class TextTemplate:
    """A document is the first literal, the first column, the second literal, and so on. It ends with a literal."""

    literals: tuple[str, ...]
    columns: tuple[str, ...]

    def map_literals(self, change: Callable[[str], str]) -> "TextTemplate":
        return replace(self, literals=tuple(map(change, self.literals)))

    def fill(self, texts: Sequence[pa.Array]) -> pa.Array:
        """Build a document for each row, from large binary columns. A null counts as an empty text.

        A row whose columns are all null or blank gives null, so that the template's own text makes no document.
        """
        literals = [pa.scalar(literal.encode(), pa.large_binary()) for literal in (*self.literals, "")]
        parts = [part for pair in zip(literals, texts, strict=False) for part in pair]
        documents = pc.binary_join_element_wise(*parts, *literals[-2:], null_handling="replace")
        has_text = pa.repeat(False, len(documents))
        for text in texts:
            has_text = pc.or_(has_text, pc.match_substring_regex(text, _NOT_BLANK).fill_null(False))
        if has_text.false_count:
            return pc.if_else(has_text, documents, pa.scalar(None, pa.large_binary()))
        return documents


@cache
def parse_template(text: str) -> TextTemplate:
    """Parse a template. Escapes apply here alone, so a column's value is never changed."""
    if re.search("[\ud800-\udfff]", text):
        raise ConfigError("--text-template holds a byte that is not UTF-8. Check its spelling.")
    literals, columns, start = [""], [], 0
    for markup in _MARKUP.finditer(text):
        literals[-1] += text[start : markup.start()]
        start = markup.end()
        if markup[0] in _ESCAPES:
            literals[-1] += _ESCAPES[markup[0]]
        elif markup[1]:
            columns.append(markup[1])
            literals.append("")
        else:
            raise ConfigError(
                f"--text-template has a {markup[0]!r} at character {markup.start() + 1} that encloses no column's "
                f"name. Write a column as {{title}}, and a brace itself as {markup[0] * 2}."
            )
    if not columns:
        raise ConfigError(
            "--text-template names no column, so every document would be the same. "
            "Put columns in braces, as in '{title}\\n\\n{text}'."
        )
    literals[-1] += text[start:]
    return TextTemplate(tuple(literals), tuple(columns))
