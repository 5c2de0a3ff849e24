"""The recipe: everything that decides an output's bytes, and nothing else."""

from typing import Any

import msgspec
import xxhash

from shardsmith.config import Settings
from shardsmith.result import SpecialTokens


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    tokenizer: dict[str, str]
    """The library with its major version, and a digest of each part of the tokenizer."""
    bos_id: int | None
    eos_id: int
    pad_id: int
    allow_special: list[str]
    text_column: str | None
    max_length: int | None
    pad_to: int | None
    format: str
    dtype: str
    shard_bytes: int
    max_document_bytes: int
    max_unknown_share: float

    @classmethod
    def of(cls, settings: Settings, identity: dict[str, str], special: SpecialTokens) -> "Recipe":
        return cls(
            tokenizer=identity,
            bos_id=special.bos.id if special.bos else None,
            eos_id=special.eos.id,
            pad_id=special.pad.id,
            allow_special=sorted(set(settings["allow_special"])),
            # A column named `text` is chosen whether or not it is asked for.
            text_column=None if settings["text_column"] == "text" else settings["text_column"],
            max_length=settings["max_length"] or settings["pad_to"],
            pad_to=settings["pad_to"],
            format=settings["format"],
            dtype=settings["dtype"],
            shard_bytes=settings["shard_bytes"],
            max_document_bytes=settings["max_document_bytes"],
            max_unknown_share=settings["max_unknown_share"],
        )

    def digest(self) -> str:
        return digest(msgspec.json.encode(self, order="sorted"))

    def differences(self, stored: "Recipe") -> list[str]:
        """One phrase for each thing that this recipe does differently from a stored one."""
        now: dict[str, Any] = msgspec.structs.asdict(self)
        was: dict[str, Any] = msgspec.structs.asdict(stored)
        parts_now, parts_was = now.pop("tokenizer"), was.pop("tokenizer")
        if parts_now["library"] != parts_was["library"]:
            found = [f"the tokenizer's library was {parts_was['library']} and is now {parts_now['library']}"]
        else:
            found = [f"the tokenizer's {part} differs" for part in parts_now if parts_now[part] != parts_was.get(part)]
        return found + [f"{name} was {was[name]!r} and is now {now[name]!r}" for name in now if now[name] != was[name]]
