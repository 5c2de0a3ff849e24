"""The well-known split patterns."""

from typing import Any

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_R50K = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{_ENDING}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
_TEKKEN = O200K.replace(f"{_ENDING}?", "").replace("{1,3}", "")
LIKE_GPT4 = (LLAMA3, QWEN2, O200K, _TEKKEN)
"""The patterns that differ from GPT-4's only in how they split digits, capitals and contractions."""
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
"""DeepSeek V3 splits by these three patterns in turn."""

# tokenizers has fast code for these exact spellings. Any other pattern would run no faster than
# in tiktoken, and in a regex dialect where `{1,3}+` and `$` mean something else.
FAST = {pattern: pattern for pattern in (GPT2, *LIKE_GPT4)} | {
    _R50K: GPT2,
    CL100K: LLAMA3,
}
PORTABLE = frozenset(FAST.values())
"""The patterns that mean the same in every regex dialect."""

FRAGMENTS = (
    *" \t\n\r\x0b\x0c\x1c\x85\xa0\u2028\u3000\x00\x04\x7f\u200b\ufeff\u0301'’.,/_-=<|ſKİǅʰ²٣Ⅷ😀",
    *("  ", "    ", "\r\n", "\n\n", "'s", "'S", "'ll", "'RE", "'d", "1", "12", "1234567", "//", "...", "a", "A"),
    *("word", "Word", "WORD", "wordWord", "naïve", "Привет", "日本語", "한국어", "مرحبا", "नमस्ते", "ไทย", "👩‍💻"),
)
"""Short texts that are hard to split correctly when they are joined."""


def split_by(pattern: str | dict[str, str]) -> dict[str, Any]:
    """Return the step of a split rule that makes a word of each match. Format 2.0 also names the dialect."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
