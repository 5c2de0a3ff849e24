"""`verify`: send anyone's shards through the steps of `repair`, change nothing, and report what it would do."""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import attrs
import msgspec

from shardsmith.audit.findings import build_findings, finding_of
from shardsmith.audit.inspection import Inspection, ShardStats
from shardsmith.audit.mixture import check_mixture
from shardsmith.audit.origins import OriginCheck
from shardsmith.audit.packed_source import PackedSource
from shardsmith.audit.shard_copies import find_copies
from shardsmith.audit.training_checks import TrainingChecks
from shardsmith.build.conversations import notes_on_masks
from shardsmith.build.inputs import list_sources, skip_non_token_files
from shardsmith.build.pipeline import Pipeline
from shardsmith.build.source import Source
from shardsmith.build.token_source import TokenSource
from shardsmith.build.token_steps import token_steps
from shardsmith.build.units import Unit
from shardsmith.chat.stored import usable_chat
from shardsmith.config.command_line import command_line
from shardsmith.config.commands import RepairConfig, VerifyConfig
from shardsmith.config.groups import TokenRowConfig
from shardsmith.core.errors import ConfigError, DataError, redact, some_of
from shardsmith.core.recipe import Recipe, TokenRows
from shardsmith.core.results import Finding, Verification
from shardsmith.dataset.card import as_output
from shardsmith.dataset.damage import check_sums
from shardsmith.dataset.drop_list import choose_file
from shardsmith.dataset.folder_check import folder_faults
from shardsmith.dataset.reader import DatasetReader, is_output, miscounted
from shardsmith.dataset.schema import MANIFEST, TOKENIZER, ManifestHeader, Shard
from shardsmith.dataset.shard_reader import REPACK
from shardsmith.executors.selection import Executors
from shardsmith.formats import FORMATS, format_of
from shardsmith.formats.base import ShardFault
from shardsmith.migration.migration_plan import MigrationPlan, original_config
from shardsmith.sources.columns import ColumnError
from shardsmith.sources.discovery import InputFile
from shardsmith.sources.shards.grouping import is_token_file
from shardsmith.storage import Location, for_each
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.files import model_config
from shardsmith.tokenizer.frozen import load_frozen, tokenizer_fault, tokenizer_faults
from shardsmith.tokenizer.loading import load

# Re-encoded by default: a twentieth of a second's work, but something of every unit.
_SAMPLE_TOKENS = 1 << 19
_SAMPLE_OF_UNIT = 1 << 12
_FRAMING = ("bos", "eos", "pad", "chat_template")


def verify(config: VerifyConfig) -> Verification:
    started = time.monotonic()
    report = Verification(ok=False, path=" ".join(map(redact, config.inputs)), findings=[])
    root = Location.of(config.inputs[0], config.input_storage_options)
    try:
        if len(config.inputs) == 1 and is_output(root):
            _verify_ours(DatasetReader(root), config, report)
        else:
            _verify_foreign(config, report)
    except DataError as error:
        report.findings.append(finding_of(None, error))
    report.ok, report.seconds = not report.findings, round(time.monotonic() - started, 3)
    if not report.ok:
        first = report.findings[0]
        failure = DataError(
            f"{report.path} fails with {len(report.findings):,} finding(s). "
            f"The first{f', in {first.shard}' if first.shard else ''}: {first.cause}. {first.remedy}"
        )
        failure.result = report
        raise failure
    return report


def _verify_foreign(config: VerifyConfig, report: Verification) -> None:
    if config.output:
        raise ConfigError(
            f"A drop list needs one output of shardsmith, but you gave: {report.path}. Verify one output at a time, "
            "and convert other tools' shards with `shardsmith repair` first. Or drop --output."
        )
    files, ignored = list_sources(config, None, of_tokens=True)
    if not config.tokenizer:
        raise ConfigError(
            f"{report.path} is not an output of shardsmith, so nothing says what its ids mean. "
            "Name the tokenizer that the model uses with -t."
        )
    encoder = load(config)
    recipe = Recipe.of(config, {}, encoder.spec.special, "int32")
    source = TokenSource.of(encoder, recipe, config)
    files, bystanders = skip_non_token_files(files, source.options)
    report.ignored_files = ignored + bystanders
    _inspect(files, source, config, report, None, TrainingChecks(encoder, lists_spans=False))
    if not (report.tokens or report.findings):
        report.findings.append(Finding(kind="no_tokens", cause="there is no document", remedy="Check the path."))


def _verify_ours(output: DatasetReader, config: VerifyConfig, report: Verification) -> None:
    manifest, drop_list = output.manifest, None
    if config.output and manifest.recipe.packing:
        raise ConfigError(
            f"{output.folder} is packed, and a drop list applies to the inputs of `pack`. Drop --output, or verify "
            f"each output that was packed: {some_of(manifest.asked.inputs, 5)}."
        )
    if config.output:
        drop_list = choose_file(config.output, config.output_storage_options, [output], "verify")
    report.findings += [finding_of(path, fault) for path, fault in folder_faults(output)]
    encoder = load_frozen(output)
    if config.tokenizer or any(getattr(config, name) is not None for name in _FRAMING):
        _compare(output, encoder, config, report)
    stated = manifest.recipe.token_rows or TokenRows()
    recipe = msgspec.structs.replace(
        manifest.recipe,
        text_column=None,
        filters=msgspec.UNSET,
        token_rows=TokenRows(noncanonical=config.noncanonical or stated.noncanonical),
        # A document at the limit has grown by its BOS and EOS, and a padded row by more.
        max_document_bytes=1 << 31,
    )
    shards = [shard for shard in manifest.shards if all(map(output.has, shard.files + shard.block_lists))]
    source = TokenSource.of(encoder, recipe, attrs.evolve(original_config(manifest, config), text_column=None))
    if recipe.packing:
        held_out = frozenset(shard.path for shard in manifest.shards if shard.split == "val")
        from_text = manifest.recipe.token_rows is None
        source = PackedSource(
            source.options, encoder, recipe, source.turn_rules, held_out=held_out, made_from_text=from_text
        )
    checks = TrainingChecks(encoder, lists_spans=drop_list is not None)
    seen = _inspect(list(map(output.input, shards)), source, config, report, output, checks)
    faulty = {finding.shard for finding in report.findings}
    for shard in shards:
        if shard.path not in faulty:
            report.findings += [finding_of(MANIFEST, fault) for fault in _miscounts(shard, *seen[shard.path], recipe)]
    if not report.findings:
        report.findings += check_mixture(output, Executors(config, config.inputs))
    _check_tokenizer_files(output, encoder, config, report)
    # These checks go by the manifest, so a fault of the manifest would be blamed on other files too.
    if not any(finding.shard == MANIFEST or finding.kind == "wrong_split" for finding in report.findings):
        _check_guide(output, [unit for unit, _ in seen.values()], config, report)
        origins = OriginCheck(config.input_storage_options)
        origins.check(output)
        report.findings += origins.findings
        report.notes += origins.notes
    report.notes += notes_on_masks(output, encoder, original_config(manifest, config))
    if drop_list and report.findings:
        report.notes.append(f"The drop list {drop_list} was not written, because the output has faults.")
    elif drop_list:
        checks.spans.write(drop_list, output)
        report.drop_list = str(drop_list)


def _check_guide(output: DatasetReader, units: list[Unit], config: VerifyConfig, report: Verification) -> None:
    if check := FORMATS[output.head.recipe.format].check_guide:
        shards_with_id = {unit.layout.columns.document_id is not None for unit in units}
        listed = as_output(output.manifest, output.folder, True in shards_with_id)
        faults, notes = check(listed, config.input_storage_options, shards_with_id)
        report.findings += [finding_of(path, fault) for path, fault in faults]
        report.notes += notes


def _check_tokenizer_files(output: DatasetReader, encoder: Encoder, config: VerifyConfig, report: Verification) -> None:
    faults = tokenizer_faults(output.folder, encoder.spec.files)
    if not faults and _has_other_template(output.head, encoder, config):
        cause = "its chat template is missing, or is not the one that the conversations were rendered with"
        faults.append((TOKENIZER, tokenizer_fault(cause)))
    report.findings += [finding_of(path, fault) for path, fault in faults]


def _has_other_template(manifest: ManifestHeader, encoder: Encoder, config: VerifyConfig) -> bool:
    """Compare the frozen chat template with the digest that the manifest has for the conversations."""
    if manifest.chat is None:
        return False
    chat = usable_chat(encoder, original_config(manifest, config))
    if chat is None:
        return True
    if chat.recipe.template == manifest.chat.template:
        return False
    # The digest also covers the tokens that the template names, and two of them may rightly be others by now:
    # `pack --pad` sets the pad, and the BOS may have come from a model's config.json, which is not frozen.
    text = "".join(chat.source.templates.values())
    pad_was_set = manifest.origins and manifest.asked.pad is not None and "pad_token" in text
    bos_is_unknown = "bos_token" in text and "bos_token" not in chat.source.variables
    return not (pad_was_set or bos_is_unknown)


def _compare(output: DatasetReader, encoder: Encoder, config: VerifyConfig, report: Verification) -> None:
    """Check whether the shards also suit another tokenizer than the one that made them, as `migrate` would."""
    config = attrs.evolve(config, tokenizer=config.tokenizer or str(output.folder / TOKENIZER))
    comparison = MigrationPlan(output, encoder, config).comparison()
    report.verdict, changes = comparison.verdict, "; ".join(comparison.changes)
    if not comparison.holds:
        cause = f"the shards do not hold for {comparison.tokenizer} (verdict: {comparison.verdict}): {changes}"
        remedy = command_line("migrate", config, _FRAMING)
        if output.head.recipe.packing:
            remedy = "Migrate the outputs that it was packed from, then pack those."
        report.findings.append(Finding(kind="tokenizer_changed", cause=cause, remedy=remedy))
    elif changes:
        report.notes.append(f"The shards hold for {comparison.tokenizer}, though it differs: {changes}.")


def _miscounts(shard: Shard, unit: Unit, seen: ShardStats, recipe: Recipe) -> Iterator[ShardFault]:
    stored = {
        "sequences": (unit.part.rows or 0) if recipe.packing else seen.counts["rows"],
        "documents": seen.counts["rows"] - seen.counts["later_pieces"],
        "tokens": seen.counts["tokens"],
    }
    for name, count in stored.items():
        if count != getattr(shard, name):
            yield miscounted(f"it lists {getattr(shard, name):,} {name} for {shard.path}, which holds {count:,}")
    if unit.layout.kind != recipe.format or (unit.layout.binary and unit.layout.binary.dtype != recipe.dtype):
        yield miscounted(f"it says {recipe.format} of {recipe.dtype}, which {shard.path} is not")


def _inspect(
    files: list[InputFile],
    source: TokenSource,
    config: VerifyConfig,
    report: Verification,
    ours: DatasetReader | None,
    checks: TrainingChecks,
) -> dict[str, tuple[Unit, ShardStats]]:
    encoder = source.encoder
    pipeline = Pipeline(source, partial(token_steps, source, trusts_our_shards=True), encoder, source.recipe)
    expected = model_config.read_model(config.model_config) if config.model_config else None
    report.tokenizer, report.special_tokens, report.shards = encoder.spec.name, encoder.spec.special, len(files)
    probed = for_each(lambda file: _units(source, file), files, (file.location for file in files))
    units = [unit for outcome in probed if isinstance(outcome, list) for unit in outcome]
    if probed and not ours and all(isinstance(outcome, ColumnError) for outcome in probed):
        raise ConfigError(f"Cannot use {files[0].location}: {probed[0]}")

    sample = None if config.deep else max(_SAMPLE_TOKENS // max(len(units), 1), _SAMPLE_OF_UNIT)
    made_from_text = ours is not None and ours.manifest.recipe.token_rows is None
    task = Inspection(pipeline, sample, config.seed, made_from_text, _shards_with_pieces(ours))
    executors = Executors(config, config.inputs)
    executors.check(units)
    shards = {unit.file.source: (unit, ShardStats(unit.file.source)) for unit in units if not unit.index}
    with closing(executors.stream("Verifying", task, units)) as outcomes:
        for seen in outcomes:
            shards[seen.source][1].add(seen)
            if seen.survey:
                checks.add(seen.source, seen.survey)

    report.formats = sorted({unit.layout.kind for unit, _ in shards.values()})
    repair = REPACK if source.recipe.packing else _repair_command(config, [f for f in files if f.stat.size], ours)
    for file, outcome in zip(files, probed, strict=True):
        if isinstance(outcome, DataError):
            report.findings.append(finding_of(file.source, outcome, repair))
    findings, notes = build_findings(list(shards.values()), encoder, source.stated, repair, ours is not None)
    report.findings += findings
    if not (ours or config.allow_duplicates):
        report.findings += find_copies(shards, units, pipeline, executors)
    report.notes += encoder.spec.notes + notes

    whole = ShardStats("")
    for _, seen in shards.values():
        whole.add(seen)
    report.conversations = whole.counts["conversations"]
    report.documents = whole.counts["rows"] - whole.counts["later_pieces"]
    report.tokens, report.reencoded_tokens = whole.counts["tokens"], whole.counts["reencoded"]
    report.highest_id = whole.highest if whole.highest >= 0 else None
    if expected:
        _check_model(expected, encoder, whole, report)
    if config.deep:
        checks.describe(report, ours)
    return shards


def _shards_with_pieces(output: DatasetReader | None) -> frozenset[str]:
    if output is None or output.head.recipe.packing:
        return frozenset()
    return frozenset(shard.path for shard in output.manifest.shards if shard.sequences > shard.documents)


def _repair_command(config: VerifyConfig, files: list[InputFile], ours: DatasetReader | None) -> str:
    changes: dict[str, Any] = {"tokenizer": config.tokenizer or (str(ours.folder / TOKENIZER) if ours else "")}
    formats = (format_of(file.files) for file in files if is_token_file(file.location.path))
    if (kind := next(formats, None)) and kind.writer:
        changes["format"] = kind.name
    names = "format", *_FRAMING, "allow_special", "text_column", *attrs.fields_dict(TokenRowConfig)
    return command_line("repair", RepairConfig.take_from(config, **changes), names)


def _units(source: Source, file: InputFile) -> list[Unit] | DataError:
    try:
        try:
            return source.units(file)
        except DataError:
            # For a shard of ours, that is the cause behind whatever else is wrong.
            check_sums(file)
            raise
    except DataError as error:
        return error


def _check_model(expected: model_config.Model, encoder: Encoder, whole: ShardStats, report: Verification) -> None:
    size, tokens = encoder.backend.size, encoder.spec.special
    symptoms = model_config.too_few_rows(expected, whole.highest, "The data's", size)
    if not symptoms and size > expected.rows:
        report.notes.append(
            f"These ids fit the embedding's {expected.rows:,} rows, but the tokenizer's go up to {size - 1:,}."
        )
    for symptom in symptoms + model_config.other_tokens(expected, encoder.backend, tokens.bos, tokens.eos, whole.pad):
        cause = f"{symptom.fact} {symptom.risk}".removesuffix(".")
        report.findings.append(Finding(kind=symptom.kind, cause=cause, remedy=symptom.fix))
