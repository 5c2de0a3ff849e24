"""Parquet token shards: one row for each sequence, with its provenance."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardsmith.core.batch import Batch
from shardsmith.core.columns import IGNORED_LABEL, PER_TOKEN
from shardsmith.formats import parquet_card, provenance
from shardsmith.formats.base import GROUP_TOKENS, File, Format, NewFile, ShardSpec
from shardsmith.formats.page_index import IndexingSink

# A page of a packed shard ends with the first sequence that takes it to this many ids. Pages are what a rank fetches,
# and these make a shard about 3% larger than Arrow's own. A long document makes a long page, hence the lower figure.
_PAGE_TOKENS_OF_ROWS, _PAGE_TOKENS_OF_DOCUMENTS = 1 << 14, 1 << 12


def table(batch: Batch, schema: pa.Schema) -> pa.RecordBatch:
    # Arrow's casts are checked: an id or an offset that does not fit raises.
    offsets = pa.array(batch.offsets).cast(pa.int32())
    values = {"input_ids": pa.array(batch.ids).cast(schema.field("input_ids").type.value_type)}
    if batch.attention is not None:
        values["attention_mask"] = batch.attention.view(np.int8)
    if "labels" in schema.names:
        ids = values["input_ids"].cast(pa.int32()).to_numpy()
        values["labels"] = ids if batch.trained is None else np.where(batch.trained, ids, IGNORED_LABEL)
    lists = {name: pa.ListArray.from_arrays(offsets, flat) for name, flat in values.items()}
    return provenance.stored_table(batch, schema, **lists)


class _ParquetWriter:
    def __init__(self, new_file: NewFile, spec: ShardSpec) -> None:
        self._schema = provenance.table_schema(spec)
        self._held: list[pa.RecordBatch] = []
        self._held_tokens = 0
        self._has_one_length = bool(spec.recipe.seq_len)
        file, self._sink = new_file(".parquet"), None
        paging = {"write_batch_size": 1 << 16}
        if spec.recipe.packing:
            self._sink = IndexingSink(file, [name for name in self._schema.names if name in ("input_ids", *PER_TOKEN)])
            page_tokens = _PAGE_TOKENS_OF_ROWS if self._has_one_length else _PAGE_TOKENS_OF_DOCUMENTS
            # After each batch of values, Arrow ends a page that has reached this size. An id takes four bytes.
            paging = {"write_batch_size": page_tokens, "data_page_size": 4 * page_tokens}
        # Ids have the plain encoding, since Spark and fastparquet cannot read integers that are split into planes.
        # fastparquet also fails on lists in pages of version 2.
        # A dictionary or statistics of ids would cost more time than all the rest.
        self._writer = pq.ParquetWriter(
            self._sink.stream if self._sink else file,
            self._schema,
            compression="zstd",
            compression_level=1,
            use_dictionary=["source", "source.list.element"],
            write_statistics=["source", "row"],
            data_page_version="1.0",
            **paging,
        )

    def write(self, batch: Batch) -> None:
        self._held.append(table(batch, self._schema))
        self._held_tokens += len(batch.ids)
        if self._held_tokens >= GROUP_TOKENS:
            self._flush()

    def _flush(self) -> None:
        if not self._held:
            return
        rows, tokens = pa.Table.from_batches(self._held), self._held_tokens
        self._held, self._held_tokens = [], 0
        if self._sink:
            lengths = None if self._has_one_length else pc.list_value_length(rows["input_ids"]).to_numpy()
            self._sink.write_group(self._writer, rows, tokens, lengths)
        else:
            self._writer.write_table(rows)

    def close(self) -> None:
        try:
            self._flush()
        finally:
            if self._sink:
                self._sink.close(self._writer)
            else:
                self._writer.close()


def _reads_stray(path: str, file: File, is_likely: bool) -> bool:
    # pyarrow and Spark read a folder's Parquet files whatever their names are.
    return "/." not in path and (is_likely or file.head(4) == b"PAR1")


FORMAT = Format(
    "parquet",
    ".parquet",
    "int32",
    "datasets",
    is_flat=False,
    writer=_ParquetWriter,
    # Its ids are compressed to about a byte each.
    packed_block_bytes=4 << 10,
    holds_mask=True,
    holds_rows=True,
    guide=parquet_card.make_guide,
    check_guide=parquet_card.check_card,
    reads_stray=_reads_stray,
)
