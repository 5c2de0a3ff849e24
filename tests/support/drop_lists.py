"""Write drop lists from entries that a test states itself."""

import pyarrow as pa

from shardsmith.dataset.drop_list import choose_file, write_drop_list
from shardsmith.dataset.reader import DatasetReader
from shardsmith.storage import Location


def entry(output, row, kept=None, reason="exact_duplicate", **evidence):
    """Name a row of an output whose one source is `in.parquet`. `kept` is the output and row of the kept copy."""
    values = {"output_index": output, "sequence": row, "source": "in.parquet", "row": row, "reason": reason}
    if kept:
        values |= {"match_output_index": kept[0], "match_sequence": kept[1]}
        values |= {"match_source": "in.parquet", "match_row": kept[1]}
    return pa.Table.from_pylist([values | evidence])


def save(url, outputs, entries, command="dedup", settings=None):
    readers = [DatasetReader(Location.of(str(output))) for output in outputs]
    write_drop_list(choose_file(str(url), None, readers, command), entries, readers, command, settings or {})
    return url
