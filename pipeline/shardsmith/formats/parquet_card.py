"""Write and check the front matter of the card, by which `load_dataset(OUTPUT)` loads exactly the manifest's shards.

The check reads the dataset card as `datasets` does, so it compares meaning and not wording. Prose, metadata such as
a licence, further configs, and a glob that matches the right shards are no faults.
"""

import json
import posixpath
import re
from dataclasses import replace
from typing import Any

import msgspec
import yaml
from fsspec.utils import glob_translate

from shardsmith.core.errors import some_of
from shardsmith.core.metadata import to_features
from shardsmith.formats import provenance
from shardsmith.formats.base import Faults, Guide, ListedShard, Output, ShardFault, compare_listing
from shardsmith.storage import Location

_CARD = "README.md"
# `datasets` lets the keys of this file replace those of the card.
_OVERRIDES = ".huggingface.yaml"
# `load_dataset` refuses a folder that holds this file, which marks the output of `save_to_disk`.
_SAVED_STATE = "state.json"
_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\r?\n---[ \t]*(\r?\n|$)", re.DOTALL)
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _SplitFiles(msgspec.Struct, forbid_unknown_fields=True):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str
    default: bool = False
    data_dir: str | None = None
    data_files: str | list[str | _SplitFiles] | None = None
    features: list[dict[str, Any]] | None = None
    columns: Any = None
    filters: Any = None


class _SplitSize(msgspec.Struct):
    name: str
    num_examples: int = 0


class _Info(msgspec.Struct):
    config_name: str = "default"
    features: list[dict[str, Any]] | None = None
    splits: list[_SplitSize] | None = None


class _Metadata(msgspec.Struct):
    configs: list[_Config] | None = None
    dataset_info: _Info | list[_Info] | None = None


class _WrongCard(Exception):
    """The message completes the sentence "`load_dataset` would not load this output, because ..."."""


def make_guide(output: Output) -> Guide:
    # Shards are named one by one: a glob would also match those of an unfinished run, in another order.
    # The features are stated, so that shards with and without `id` load together.
    lines = ["---", "configs:"]
    # A name in quotes stays text, even if it is `1` or `no`.
    for config, part in ({"default": output} | {f'"{name}"': part for name, part in output.phases.items()}).items():
        lines += [f"- config_name: {config}", "  data_files:"]
        for name, shards in _splits(part).items():
            lines += [f"  - split: {name}", "    path:", *(f"    - {shard.path}" for shard in shards)]
    lines += [
        "dataset_info:",
        f"  features: {json.dumps(to_features(provenance.table_schema(output.spec)))}",
        "---",
        "\n",
    ]
    usage = 'A trainer that shuffles must load one phase at a time: `load_dataset(OUTPUT, "PHASE")`.'
    return Guide(
        usage if output.phases else "",
        "For TRL's `SFTTrainer`, set `max_length=None` and leave `packing` off.",
        "\n".join(lines),
    )


def _splits(output: Output) -> dict[str, list[ListedShard]]:
    """Return the shards of each split that has any, under the name that `datasets` gives the split."""
    named = {"train": output.shards_of("train"), "validation": output.shards_of("val")}
    return {name: shards for name, shards in named.items() if shards}


def check_card(output: Output, _: dict[str, object], shards_with_id: set[bool]) -> tuple[Faults, list[str]]:
    folder, faults = output.folder, []
    try:
        metadata = _read_metadata(folder)
        config, info = _default_config(metadata)
        _check_splits(_files_by_split(config, folder), info, output)
        _check_columns(config, info, output, shards_with_id)
        configs = {each.config_name: each for each in metadata.configs or []}
        for name, part in output.phases.items():
            if name not in configs:
                raise _WrongCard(f"the card has no config for the phase {name}")
            _check_splits(_files_by_split(configs[name], folder), _Info(), part)
    except _WrongCard as error:
        cause = f"`load_dataset` would not load the shards of the manifest, because {error}"
        remedy = "Repeat the command that made this output, which writes the card anew."
        if (folder / _OVERRIDES).read():
            remedy += f" Also check {_OVERRIDES}, whose keys replace those of the card."
        faults.append((_CARD, ShardFault("bad_card", cause, remedy)))
    if (folder / _SAVED_STATE).read() is not None:
        cause = "`load_dataset` refuses a folder that holds this file, and takes it for the output of `save_to_disk`"
        faults.append((_SAVED_STATE, ShardFault("bad_card", cause, "Move it away.")))
    return faults, []


def _read_metadata(folder: Location) -> _Metadata:
    text, overrides = (folder / _CARD).read(), (folder / _OVERRIDES).read()
    if text is None and overrides is None:
        raise _WrongCard("the card is missing")
    try:
        block = _FRONT_MATTER.match((text or b"").decode())
        merged: dict[Any, Any] = {}
        for source in block[1] if block else "", overrides or "":
            merged |= msgspec.convert(yaml.load(source, _YAML_LOADER) or {}, dict)
        return msgspec.convert(merged, _Metadata)
    except (ValueError, yaml.YAMLError) as error:
        raise _WrongCard(f"the card's YAML is damaged ({' '.join(str(error).split())})") from None


def _default_config(metadata: _Metadata) -> tuple[_Config, _Info]:
    configs = list({config.config_name: config for config in metadata.configs or []}.values())
    defaults = [each for each in configs if len(configs) == 1 or each.default or each.config_name == "default"]
    if len(defaults) != 1:
        raise _WrongCard("the card does not have one default config that lists them")
    [config] = defaults
    infos = [metadata.dataset_info] if isinstance(metadata.dataset_info, _Info) else metadata.dataset_info or []
    return config, {info.config_name: info for info in infos}.get(config.config_name, _Info())


def _files_by_split(config: _Config, folder: Location) -> dict[str, list[str]]:
    """Return the files that `datasets` reads for each split, in its order, as paths from the output folder."""
    if not config.data_files:
        raise _WrongCard("the card lists no data files")
    entries = _as_list(config.data_files)
    if all(isinstance(entry, str) for entry in entries):
        entries = [_SplitFiles("train", entries)]
    found: dict[str, list[str]] = {}
    for entry in entries:
        if isinstance(entry, str) or entry.split in found:
            raise _WrongCard("the card's data files do not name each split once")
        patterns = [posixpath.join(config.data_dir or "", pattern) for pattern in _as_list(entry.path)]
        found[entry.split] = [path for pattern in patterns for path in _resolve(pattern, folder)]
    return found


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _resolve(pattern: str, folder: Location) -> list[str]:
    pattern = posixpath.normpath(pattern.removeprefix(f"{folder}/"))
    if not re.search(r"[*?[]", pattern):
        return [pattern]
    try:
        wanted = re.compile(glob_translate(pattern))
    except (ValueError, re.error):
        raise _WrongCard(f"the card's pattern {pattern} is not a valid glob") from None
    paths = (path[len(folder.path) :].lstrip("/") for path, _ in folder.walk())
    matched = sorted(path for path in paths if wanted.match(path) and _is_loaded(path, pattern))
    if not matched:
        raise _WrongCard(f"the card's pattern {pattern} matches no shard")
    return matched


def _is_loaded(path: str, pattern: str) -> bool:
    """Return whether `datasets` loads a file. It skips other kinds, and hidden files that the pattern does not name."""
    is_hidden = "/." in f"/{path}" and "/." not in f"/{pattern}"
    return "parquet" in posixpath.basename(path).split(".")[1:] and not is_hidden


def _check_splits(found: dict[str, list[str]], info: _Info, output: Output) -> None:
    expected = _splits(output)
    if found.keys() != expected.keys():
        raise _WrongCard(f"the card has the splits {some_of(found)}, and the manifest has {some_of(expected)}")
    for name, shards in expected.items():
        if differences := compare_listing(found[name], shards):
            raise _WrongCard(f"the card's {name} split {differences}")
        if found[name] != [shard.path for shard in shards]:
            raise _WrongCard(f"the card's {name} split lists its shards in another order")
    rows = {name: sum(shard.sequences for shard in shards) for name, shards in expected.items()}
    if info.splits and {split.name: split.num_examples for split in info.splits} != rows:
        raise _WrongCard("the card's `dataset_info` states other splits or numbers of rows")


def _check_columns(config: _Config, info: _Info, output: Output, shards_with_id: set[bool]) -> None:
    if config.columns is not None or config.filters is not None:
        raise _WrongCard("the card's `columns` or `filters` leave data out")
    features = info.features if config.features is None else config.features
    if features is None:
        if len(shards_with_id) > 1:
            raise _WrongCard("the card states no features, and only some of the shards have the column `id`")
        return
    found = _types_by_name(features)
    spec = replace(output.spec, has_id=True in shards_with_id or "id" in found)
    expected = _types_by_name(to_features(provenance.table_schema(spec)))
    if wrong := [name for name in expected | found if found.get(name) != expected.get(name)]:
        raise _WrongCard(f"the card's features differ from the shards' columns in {some_of(wrong)}")


def _types_by_name(features: list[dict[str, Any]]) -> dict[str, str]:
    return {str(feature.get("name")): _type_of(feature) for feature in features}


def _type_of(feature: Any) -> str:
    """Return one spelling for the several in which `datasets` takes a type."""
    if isinstance(feature, list):
        return str(_types_by_name([each for each in feature if isinstance(each, dict)]))
    if not isinstance(feature, dict):
        return str(feature).removeprefix("large_")
    for key in "list", "sequence", "large_list":
        if key in feature:
            return f"list of {_type_of(feature[key])}"
    return _type_of(feature.get("dtype", feature.get("struct")))
