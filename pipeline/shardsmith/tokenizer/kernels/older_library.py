"""Give `tokenizers` 0.x the interface of 1.x. Only `library` imports this module.

1.x reads files of version 1.0 and 2.0, and describes both as 2.0, whereas 0.x knows only 1.0. They differ in that
2.0 takes the rewriting of spaces and bytes out of the split rule, which is then nothing but splits.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import msgspec
import numpy as np
import tokenizers

from shardsmith.core.batch import Ids
from shardsmith.tokenizer.failures import LibraryError, library_errors
from shardsmith.tokenizer.files.patterns import GPT2, PORTABLE, split_by
from shardsmith.tokenizer.files.tokenizer_json import Sections, is_version_2, parsed, sections_of, steps_of

_Step = dict[str, Any]
_SHARED = ("added_tokens", "normalizer", "decoder")
_SWITCH = "TOKENIZERS_PARALLELISM"


class Tokenizer:
    def __init__(self, json: bytes) -> None:
        self._given = sections_of(json)
        if is_version_2(self._given):
            # No library has checked this file yet, so any part of it may be missing or of another type.
            try:
                json = msgspec.json.encode(_as_version_1(self._given))
            except (KeyError, TypeError, AttributeError) as error:
                raise LibraryError(f"it is not a valid file of version 2.0 ({error!r})") from None
        with library_errors():
            self._tokenizer = cast(Any, tokenizers.Tokenizer).from_str(json.decode())
        self._tokenizer.encode_special_tokens = True

    def compile(self) -> "Compiled":
        return Compiled(self._tokenizer)

    def to_str(self) -> str:
        spec = sections_of(self._tokenizer.to_str())
        spec |= _as_version_2(spec) | {"role_to_token": self._given.get("role_to_token")}
        # 0.x would write the ids that it gave them, and hide that the file declares others.
        declared = {token["content"]: token["id"] for token in parsed(self._given, "added_tokens") or []}
        spec["added_tokens"] = [token | {"id": declared[token["content"]]} for token in parsed(spec, "added_tokens")]
        spec["post_processor"] = self._given.get("post_processor") if is_version_2(self._given) else self._template()
        return msgspec.json.encode(spec).decode()

    def _template(self) -> _Step:
        """Describe any kind of post-processor as a template, by seeing which ids it puts around a marker."""
        with library_errors():
            text = self._tokenizer.encode("", add_special_tokens=False)
        text.pad(1, pad_id=(mark := (1 << 32) - 1))
        with library_errors():
            framed = self._tokenizer.post_process(text)
        return {"single": [{"seq": "A"} if id == mark else {"ids": [id]} for id in framed.ids]}


class Compiled:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.added_tokens = tokenizer.get_added_tokens_decoder()
        self.token_to_id, self.id_to_token = tokenizer.token_to_id, tokenizer.id_to_token
        self.get_vocab, self.decode = tokenizer.get_vocab, tokenizer.decode

    def encode(self, texts: list[str]) -> list[Ids]:
        # Only the calls for batches release the GIL.
        with library_errors():
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]


@contextmanager
def parallelism(enabled: bool) -> Iterator[None]:
    """Turn the library's thread pool on or off. The pool cannot be resized, but every call reads this switch."""
    before = os.environ.get(_SWITCH)
    os.environ[_SWITCH] = str(enabled).lower()
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_SWITCH, None)
        else:
            os.environ[_SWITCH] = before


def _split_steps(spec: Sections) -> list[_Step]:
    return steps_of(parsed(spec, "pre_tokenizer"), "pretokenizers")


def _before_each(space: str) -> _Step:
    return {"type": "Split", "pattern": {"String": space}, "behavior": "MergedWithNext", "invert": False}


def _as_version_2(spec: Sections) -> Sections:
    """Return the sections that differ in 2.0. Refuse what 1.x refuses, so that an output opens with both libraries."""
    steps, model = _split_steps(spec), sections_of(spec["model"])
    kinds = [step["type"] for step in steps]
    spaces: _Step | None = None
    if kinds[:1] == ["Metaspace"] or kinds == ["WhitespaceSplit", "Metaspace"]:
        at = kinds.index("Metaspace")
        space, prepend, splits = (steps[at][key] for key in ("replacement", "prepend_scheme", "split"))
        if not at or (splits and prepend == "always"):
            matches = "any_unicode" if at else "only_space"
            spaces = {"type": "Metaspace", "replacement": space, "prepend": prepend, "whitespace_match": matches}
            steps[: at + 1] = [_before_each(space)] * splits
    if kinds[-1:] == ["ByteLevel"] and (len(kinds) == 1 or not steps[-1]["add_prefix_space"]):
        last = steps.pop()
        model["byte_level"] = True
        spaces = {"type": "PrefixSpace"} if last["add_prefix_space"] else spaces
        steps += [split_by(GPT2)] * last["use_regex"]
    if odd := {"Metaspace", "ByteLevel"}.intersection(step["type"] for step in steps):
        raise LibraryError(f"its split rule has a {odd.pop()} step in an unusual place")
    rule = {"type": "Sequence", "pretokenizers": steps} if steps else None
    return {"version": "2.0", "piece_normalizer": spaces, "pre_tokenizer": rule, "model": model}


def _as_version_1(spec: Sections) -> Sections:
    """Rewrite a file of version 2.0 as 1.0. The post-processor is left out, because encoding never uses it."""
    steps, model = list(map(_split_as_version_1, _split_steps(spec))), sections_of(spec["model"])
    if spaces := parsed(spec, "piece_normalizer"):
        space = " " if spaces["type"] == "PrefixSpace" else spaces["replacement"]
        prepend = spaces.get("prepend", "always")
        first = [{"type": "Metaspace", "replacement": space, "prepend_scheme": prepend, "split": False}]
        if splits := steps[:1] == [_before_each(space)]:
            first[0]["split"], steps = True, steps[1:]
        if spaces.get("whitespace_match") == "any_unicode":
            # This also splits, which makes no difference only to a model that joins nothing.
            if prepend != "always" or not (splits or parsed(model, "merges") == []):
                raise LibraryError("its handling of spaces needs tokenizers 1.x")
            first.insert(0, {"type": "WhitespaceSplit"})
        steps = first + steps
    if parsed(model, "byte_level"):
        steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    model.pop("byte_level", None)
    shared = {key: spec[key] for key in _SHARED if parsed(spec, key) is not None}
    return shared | {"version": "1.0", "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "model": model}


def _split_as_version_1(step: _Step) -> _Step:
    if step["type"] != "Split":
        return step
    if isinstance(regex := step["pattern"].get("Regex"), dict):
        if regex.get("syntax") != "oniguruma" and regex["pattern"] not in PORTABLE:
            raise LibraryError("its split pattern is in a regex dialect that needs tokenizers 1.x")
        step = step | {"pattern": {"Regex": regex["pattern"]}}
    return {"behavior": "Isolated", "invert": False} | step
