"""The input files that the settings name."""

from shardsmith.errors import DataError
from shardsmith.inputs.columns import ColumnError
from shardsmith.inputs.layout import Wanted
from shardsmith.inputs.listing import InputFile, list_inputs
from shardsmith.inputs.reading import probe
from shardsmith.options import Settings
from shardsmith.output.finished import shards_of
from shardsmith.output.schema import CLAIM
from shardsmith.storage import Location


def list_sources(settings: Settings, output: Location | None, of_tokens: bool) -> tuple[list[InputFile], list[str]]:
    roots = [Location.of(url, settings["input_storage_options"]) for url in settings["inputs"]]
    return list_inputs(roots, output, CLAIM, shards_of if of_tokens else None)


def without_bystanders(files: list[InputFile], wanted: Wanted) -> tuple[list[InputFile], list[str]]:
    """Binary shards often lie beside their source text, scripts and logs. Those are named, and not read."""

    def is_bystander(file: InputFile) -> bool:
        try:
            probe(file, wanted)
        except DataError as error:
            return isinstance(error, ColumnError) or not file.source.endswith((".parquet", ".arrow"))
        return False

    others = {file.source for file in files if file.beside_shards and is_bystander(file)}
    return [file for file in files if file.source not in others], sorted(others)
