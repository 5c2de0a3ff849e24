"""Turn the options of a mixture into its recipe, and check that recipe against the inputs."""

import pyarrow as pa

from shardsmith.config.commands import PackConfig
from shardsmith.config.mixture import SourceSettings
from shardsmith.core.column_paths import all_paths, root_of, type_at
from shardsmith.core.columns import PROVENANCE
from shardsmith.core.condition import parse_condition
from shardsmith.core.errors import ConfigError, did_you_mean, some_of
from shardsmith.core.recipe import MixtureRecipe, PhaseRecipe, SourceRecipe
from shardsmith.dataset.reader import DatasetReader
from shardsmith.storage import Location

_SELECTABLE = [PROVENANCE.field(name) for name in ("source", "row", "id")]


def selectable_columns(metadata: pa.Schema) -> pa.Schema:
    """Return the columns that --where and --val-by may name."""
    return pa.schema([*_SELECTABLE, *metadata])


def list_inputs(config: PackConfig) -> tuple[list[Location], list[SourceRecipe]]:
    """Return the outputs to read, and the sources. Without named sources, each input is a source."""
    folders = [Location.of(url, config.input_storage_options) for url in config.inputs]
    given = list(range(len(folders)))
    if not config.sources:
        return folders, [_source(None, [origin], SourceSettings(), config) for origin in given]
    sources, paths = [], [folder.real_path() for folder in folders]
    for name, settings in config.sources.items():
        origins = []
        for url in settings.inputs:
            folder = Location.of(url, config.input_storage_options)
            # Sources may share an input, which is read once.
            if folder.real_path() not in paths:
                folders.append(folder)
                paths.append(folder.real_path())
            origins.append(paths.index(folder.real_path()))
        if not (origins or given):
            raise ConfigError(f"The source {name!r} has no `inputs`, and the command has none either. Give it some.")
        sources.append(_source(name, sorted(set(origins)) or given, settings, config))
    for origin in given:
        if not any(origin in source.origins for source in sources):
            raise ConfigError(f"None of the `sources` reads the input {folders[origin]}. Add it to one, or drop it.")
    return folders, sources


def _source(name: str | None, origins: list[int], settings: SourceSettings, config: PackConfig) -> SourceRecipe:
    max_epochs = float(settings.max_epochs or config.max_epochs)
    return SourceRecipe(name=name, origins=origins, where=settings.where, max_epochs=max_epochs)


def describe_mixture(config: PackConfig, sources: list[SourceRecipe], exclude: str | None) -> MixtureRecipe:
    usual = config.weights or [each.weight for each in config.sources.values() if each.weight is not None] or None
    _check_weights(usual, "--weights", config, len(sources))
    phases = []
    for phase in config.phases:
        weights = usual if phase.weights is None else phase.weights
        if isinstance(weights, dict):
            weights = [weights.get(name, 0.0) for name in config.sources]
        _check_weights(weights, f"The phase {phase.name!r}", config, len(sources))
        phases.append(PhaseRecipe(name=phase.name, tokens=phase.tokens, weights=weights))
    return MixtureRecipe(
        sources=sources,
        phases=phases or [PhaseRecipe(name=None, tokens=config.tokens, weights=usual)],
        where=config.where,
        exclude=exclude,
        val_by=config.val_by,
    )


def _check_weights(weights: list[float] | None, owner: str, config: PackConfig, count: int) -> None:
    if weights is None:
        return
    noun = "source" if config.sources else "input"
    if len(weights) != count:
        raise ConfigError(f"{owner} has {len(weights)} weight(s) for {count} {noun}(s). Give one for each {noun}.")
    if not any(weights):
        raise ConfigError(f"{owner} gives every {noun} the weight 0. Give at least one a share.")


def takes_everything_once(mixture: MixtureRecipe) -> bool:
    """Return whether no option of a mixture is set, so that the inputs are simply shuffled together."""
    return (
        all(source.name is None and source.max_epochs == 1 for source in mixture.sources)
        and mixture.phases == [PhaseRecipe(name=None, tokens=None, weights=None)]
        and (mixture.where, mixture.exclude, mixture.val_by) == (None, None, None)
    )


def source_names(mixture: MixtureRecipe, outputs: list[DatasetReader]) -> list[str]:
    """Name each source for people. A source that is one of the inputs goes by its path."""
    return [str(outputs[each.origins[0]].folder) if each.name is None else each.name for each in mixture.sources]


def check_columns(mixture: MixtureRecipe, outputs: list[DatasetReader], metadata: pa.Schema) -> None:
    """Refuse a condition or a --val-by that names a column which some input lacks."""
    schema = selectable_columns(metadata)
    if mixture.where:
        _check_condition(mixture.where, outputs, schema)
    for source in mixture.sources:
        try:
            if source.where:
                _check_condition(source.where, [outputs[origin] for origin in source.origins], schema)
        except ConfigError as error:
            raise ConfigError(f"In the source {source.name!r}: {error}") from None
    if mixture.val_by:
        _require_column("--val-by", mixture.val_by, outputs)
        kind = type_at(schema, mixture.val_by)
        if kind is None or pa.types.is_nested(kind):
            raise ConfigError(f"--val-by needs one text or number for each document, which {mixture.val_by!r} is not.")


def _check_condition(sql: str, outputs: list[DatasetReader], schema: pa.Schema) -> None:
    condition = parse_condition(sql)
    for name in condition.columns:
        # The condition would be NULL for all documents of that input, and leave them out without a word.
        _require_column("--where", name, outputs)
    condition.check(schema)


def _require_column(flag: str, name: str, outputs: list[DatasetReader]) -> None:
    for output in outputs:
        schema = selectable_columns(output.head.recipe.metadata)
        if type_at(schema, name) is None:
            found = list(all_paths(schema))
            kept = "" if root_of(name, schema.names) else " Keep a column with `shardsmith run --keep-columns`."
            raise ConfigError(
                f"{flag} reads a column {name!r}, and {output.folder} has only {some_of(map(repr, found), 20)}."
                f"{did_you_mean(name, found)}{kept}"
            )
