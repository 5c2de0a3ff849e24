"""`repair`: send anyone's token shards through the steps of `verify`, and write what those leave."""

from functools import partial

import pyarrow as pa

from shardsmith.build.canonical import SMALL_JOB_BYTES, check_canonical
from shardsmith.build.file_job import write_files
from shardsmith.build.pipeline import Pipeline
from shardsmith.build.text_pipeline import load_recipe
from shardsmith.build.token_source import TokenSource
from shardsmith.build.token_steps import token_steps
from shardsmith.build.units import Unit
from shardsmith.config.commands import RepairConfig
from shardsmith.core.results import Result
from shardsmith.migration.converting import conversion_pipeline
from shardsmith.sources.discovery import InputFile
from shardsmith.steps import Step


def repair(config: RepairConfig) -> Result:
    return write_files(config, _make_pipeline)


def _make_pipeline(config: RepairConfig, files: list[InputFile], metadata: pa.Schema) -> Pipeline:
    if config.from_tokenizer:
        return conversion_pipeline(config, metadata)
    encoder, recipe = load_recipe(config, metadata)
    source = TokenSource.of(encoder, recipe, config)
    is_small = sum(file.stat.size for file in files) <= SMALL_JOB_BYTES
    return Pipeline(source, partial(_repair_steps, source, is_small), encoder, recipe)


def _repair_steps(source: TokenSource, is_small_job: bool, unit: Unit) -> list[Step]:
    return [*token_steps(source, unit), partial(check_canonical, source=source, unit=unit, whole=is_small_job)]
