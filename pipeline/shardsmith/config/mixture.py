"""The options of `pack` that say which documents it takes, and how often."""

import os
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Annotated, Any, ClassVar

import msgspec
from attrs import field, frozen
from msgspec import Meta, Struct

from shardsmith.config.groups import Config
from shardsmith.config.options import Help, Paths, to_list, to_plain
from shardsmith.core.errors import ConfigError, did_you_mean, some_of

_Weight = Annotated[float, Meta(ge=0, le=1e18)]
_Epochs = Annotated[float, Meta(gt=0, le=10_000)]
_Tokens = Annotated[int, Meta(ge=1, le=10**18)]
_Text = Annotated[str, Meta(min_length=1)]

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_AMOUNT = re.compile(r"(?P<number>[0-9]+(_[0-9]+)*(\.[0-9]+)?(E\+?[0-9]{1,2})?) ?(?P<unit>[KMBT]?)")
# The name of a phase becomes the name of a folder, and of a config in the dataset card.
_PHASE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


class SourceSettings(Struct, forbid_unknown_fields=True, kw_only=True):
    inputs: Paths = []
    """No inputs means all that the command is given."""
    where: _Text | None = None
    weight: _Weight | None = None
    max_epochs: _Epochs | None = None


class PhaseSettings(Struct, forbid_unknown_fields=True, kw_only=True):
    name: str
    tokens: _Tokens
    weights: list[_Weight] | dict[str, _Weight] | None = None


def to_tokens(value: int | float | str | None) -> Any:
    """Read a number of tokens that may have a unit.

    >>> [to_tokens(text) for text in ("500M", "1.5B", "2e9", "10_000")]
    [500000000, 1500000000, 2000000000, 10000]
    """
    if not isinstance(value, str):
        return to_plain(value)
    found = _AMOUNT.fullmatch(value.strip().upper())
    tokens = Decimal(found["number"]) * _UNITS[found["unit"]] if found else None
    if tokens is None or tokens != int(tokens):
        raise ConfigError(f"{value!r} is not a number of tokens. Give a whole number, or one such as 500M, 1.5B or 2T.")
    return int(tokens)


def _to_weights(value: Iterable[float] | None) -> Any:
    if isinstance(value, Mapping):
        raise ConfigError("The setting 'weights' is a list. To weight sources by name, give each source a `weight`.")
    weights = to_plain([] if value is None else value)
    try:
        return (
            [float(each) if isinstance(each, str) else each for each in weights] if type(weights) is list else weights
        )
    except ValueError:
        raise ConfigError(
            f"The weights {some_of(map(repr, weights))} are not all numbers. Give one plain number for each source, "
            "with spaces between them. Put the inputs before --weights, which takes every word after it."
        ) from None


def _to_sources(value: Mapping[str, Any] | None) -> Any:
    """Let a path, or a list of paths, stand for a source with only those inputs."""
    if not isinstance(value, Mapping):
        return {} if value is None else value
    sources = {}
    for name, settings in value.items():
        if isinstance(settings, str | os.PathLike | list | tuple):
            settings = {"inputs": settings}
        if isinstance(settings, Mapping):
            settings = to_plain(settings) | {"inputs": to_list(settings.get("inputs"))}
        _check_source(name, settings)
        sources[str(name)] = settings
    return sources


def _check_source(name: str, settings: Any) -> None:
    """The check of the whole setting would not say which of the sources is at fault."""
    try:
        msgspec.convert(settings, SourceSettings, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The source {name!r} is not valid: {error}.") from None


def _to_phases(value: Iterable[Mapping[str, Any]] | None) -> Any:
    if not isinstance(value, list | tuple):
        return [] if value is None else value
    phases = []
    for settings in value:
        if isinstance(settings, Mapping):
            settings = {key: to_tokens(item) if key == "tokens" else to_plain(item) for key, item in settings.items()}
            if isinstance(settings.get("weights"), dict):
                settings["weights"] = {str(name): weight for name, weight in settings["weights"].items()}
        phases.append(settings)
    return phases


@frozen(kw_only=True, slots=False)
class MixtureConfig(Config):
    heading: ClassVar[str] = "mixture"
    weights: Annotated[
        list[_Weight], Help("each input's share of the tokens, in the order of the inputs", "W", common=True)
    ] = field(default=None, converter=_to_weights)
    tokens: Annotated[
        _Tokens | None, Help("the training budget, such as 500M or 10B (default: the largest)", "N", common=True)
    ] = field(default=None, converter=to_tokens)
    max_epochs: Annotated[_Epochs, Help("how often a source may be gone through", "E")] = 1
    where: Annotated[_Text | None, Help("take only the documents whose kept columns meet this condition", "SQL")] = None
    exclude: Annotated[
        list[str], Help("leave out the documents of drop lists, or of files of document ids", "PATH", common=True)
    ] = field(default=None, converter=to_list)
    val_by: Annotated[_Text | None, Help("hold out by this column, and not by content", "COLUMN")] = None
    sources: Annotated[
        dict[str, SourceSettings], Help("named sources, with `inputs`, `where`, `weight`, `max_epochs`", has_flag=False)
    ] = field(default=None, converter=_to_sources)
    phases: Annotated[
        list[PhaseSettings], Help("the phases of the run, each with `name`, `tokens` and `weights`", has_flag=False)
    ] = field(default=None, converter=_to_phases)
    dry_run: Annotated[bool, Help("print each source's tokens, target and epochs; write nothing", common=True)] = False

    def validate(self) -> None:
        super().validate()
        unweighted = [name for name, source in self.sources.items() if source.weight is None]
        if 0 < len(unweighted) < len(self.sources):
            raise ConfigError(f"Some sources have a `weight`, but not {some_of(unweighted)}. Give each one, or none.")
        if self.phases and self.tokens:
            raise ConfigError("Each phase has its own `tokens`. Drop --tokens, or the phases.")
        if self.weights and self.phases and all(phase.weights is not None for phase in self.phases):
            raise ConfigError("Each phase has its own `weights`, so --weights would change nothing. Edit the phases.")
        seen = {"default"}
        for phase in self.phases:
            if not _PHASE_NAME.fullmatch(phase.name):
                raise ConfigError(
                    f"The phase {phase.name!r} names a folder. Use up to 64 letters, digits, underscores and hyphens."
                )
            if phase.name.lower() in seen:
                raise ConfigError(f"The name {phase.name!r} is taken. Give each phase its own, other than 'default'.")
            seen.add(phase.name.lower())
            for name in phase.weights if isinstance(phase.weights, dict) else ():
                if name not in self.sources:
                    raise ConfigError(
                        f"The phase {phase.name!r} weights {name!r}, which is not among the `sources`."
                        f"{did_you_mean(name, self.sources)} Name it there, or give the weights as a list."
                    )
