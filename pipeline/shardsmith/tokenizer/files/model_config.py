"""Check a tokenizer or a dataset against the config.json of the model that will be trained."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardsmith.core.errors import ConfigError
from shardsmith.core.results import Symptom, Token
from shardsmith.storage import Location
from shardsmith.tokenizer.backend import Backend
from shardsmith.tokenizer.files.fetching import parse_config

# Matrix multiplications on GPUs are fastest at such sizes, and Megatron pads to them too.
_ROW_MULTIPLE = 128


@dataclass(frozen=True)
class Model:
    name: str
    rows: int
    """The number of rows in the model's embedding."""
    bos: list[int]
    eos: list[int]
    pad: list[int]


def read_model(path: str) -> Model:
    location = Location.of(f"{path}/config.json" if Path(path).is_dir() else path)
    if (data := location.read()) is None:
        raise ConfigError(f"The model config {location} does not exist. Check the path.")
    if (model := model_of(parse_config(data, str(location)), str(location))) is None:
        raise ConfigError(f"{location} has no vocab_size. Give the model's config.json.")
    return model


def model_of(config: dict[str, Any], name: str) -> Model | None:
    def ids(role: str) -> list[int]:
        value = config.get(f"{role}_token_id")
        # Old configs write -1 for "none".
        return [id for id in (value if isinstance(value, list) else [value]) if isinstance(id, int) and id >= 0]

    rows = config.get("padded_vocab_size") or config.get("vocab_size")
    return Model(name, rows, ids("bos"), ids("eos"), ids("pad")) if isinstance(rows, int) else None


def suggested_rows(size: int) -> int:
    return math.ceil(size / _ROW_MULTIPLE) * _ROW_MULTIPLE


def too_few_rows(model: Model, highest: int, whose: str, size: int) -> list[Symptom]:
    if highest < model.rows:
        return []
    return [
        Symptom(
            kind="embedding_too_small",
            severity="error",
            fact=f"{whose} highest id is {highest:,}, but the embedding in {model.name} has only {model.rows:,} rows.",
            risk="The first batch with such an id ends in an index error or a CUDA assert, perhaps days in.",
            fix=f"Use the model's own tokenizer, or resize the embedding to at least {size:,} rows; "
            f"{suggested_rows(size):,} is the next multiple of {_ROW_MULTIPLE}.",
        )
    ]


def other_tokens(model: Model, backend: Backend, bos: Token | None, eos: Token, pad: int | None) -> list[Symptom]:
    """Report each special id of the model that differs from the data's. `pad` is None if nothing is padded."""

    def spelled(ids: list[int]) -> str:
        return " or ".join(f"{id} ({text!r})" if (text := backend.id_to_token(id)) else str(id) for id in ids)

    found = []

    def differs(role: str, fact: str, risk: str, right: int | str) -> None:
        fact = f"{role}_token_id in {model.name} is {spelled(getattr(model, role))}, {fact}."
        fix = f"Set {role}_token_id to {right}."
        found.append(Symptom(kind=f"model_{role}_differs", severity="error", fact=fact, risk=risk, fix=fix))

    if model.eos and eos.id not in model.eos:
        risk = "Generation waits for a token that ends no document, so it never stops."
        differs("eos", f"but documents end in {spelled([eos.id])}", risk, eos.id)
    if bos and model.bos and bos.id not in model.bos:
        risk = "Generation from an empty prompt starts with a token that opened no document."
        differs("bos", f"but documents start with {spelled([bos.id])}", risk, bos.id)
    if model.pad and pad is not None and pad not in model.pad:
        risk = "Code that finds padding by the model's id misses it, and trains on it."
        differs("pad", f"but rows are padded with {spelled([pad])}", risk, pad)
    elif any(backend.id_to_token(id) and id not in (eos.id, *backend.special.values()) for id in model.pad):
        risk = "The padding row of an embedding gets no gradient, so the model cannot learn to read that token."
        differs("pad", "an ordinary token", risk, "a special token's id, or to null")
    return found
