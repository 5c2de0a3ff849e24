"""Look at the first rows of some inputs, so that a doubt about their text stops a run before any work."""

from contextlib import suppress

from shardsmith.build.pipeline import Flow, Unit
from shardsmith.core.errors import DataError
from shardsmith.steps.text_check import sample_texts
from shardsmith.storage import for_each

# A worker checks the start of every file again, so this need not be complete.
_SMALL_FILES, _LARGE_FILES = 32, 2
_SMALL_BYTES = 1 << 20


def preview_texts(units: list[Unit], flow: Flow) -> None:
    """Raise a `ConfigError` if the text of a file, or of many tiny files together, is in doubt."""
    if not flow.text_check:
        return
    firsts = [unit for unit in units if unit.layout.columns.text and not unit.index]
    chosen = _spread([unit for unit in firsts if unit.part.size <= _SMALL_BYTES], _SMALL_FILES)
    chosen += _spread([unit for unit in firsts if unit.part.size > _SMALL_BYTES], _LARGE_FILES)
    samples = for_each(lambda unit: _first_texts(unit, flow), chosen, (unit.file.location for unit in chosen))
    # A file that is one document may well be about a special token.
    if together := [text for texts in samples if len(texts) > 1 for text in texts]:
        flow.text_check.refuse(together, "text", "the inputs")


def _spread(units: list[Unit], most: int) -> list[Unit]:
    if len(units) <= most:
        return units
    return [units[number * (len(units) - 1) // (most - 1)] for number in range(most)]


def _first_texts(unit: Unit, flow: Flow) -> list[bytes]:
    """Reading the first batch applies the check. An unreadable file is left for the run to report."""
    with suppress(DataError):
        if first := next(flow.reads(unit), None):
            return sample_texts(first.rows.rows["text"])
    return []
