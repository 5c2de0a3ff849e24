"""The pages and the footer of a Parquet shard, as two independent readers see them."""

import itertools

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from shardsmith.core.batch import Batch, offsets_of
from shardsmith.formats import thrift
from shardsmith.formats.page_index import GroupIndex
from shardsmith.formats.token_pages import PagedWriter

TOKENS = {"input_ids": pa.list_(pa.int32()), "attention_mask": pa.list_(pa.int8()), "labels": pa.list_(pa.int32())}
SCHEMA = pa.schema(TOKENS | {"row": pa.int64(), "meta": pa.struct({"day": pa.date32(), "score": pa.float64()})})
OPTIONS = {"compression": "zstd", "compression_level": 1, "use_dictionary": ["row"], "write_statistics": ["row"]}


def write_groups(path, groups, page_tokens, seed):
    """Write row groups whose sequences have these lengths, and return the rows that they should hold."""
    random, expected = np.random.default_rng(seed), []
    with path.open("wb") as file:
        writer = PagedWriter(file, SCHEMA, page_tokens, OPTIONS)
        for lengths in groups:
            offsets = offsets_of(lengths)
            ids = random.integers(0, 2**31, offsets[-1], np.int32)
            trained, attention = random.random((2, len(ids))) > 0.01
            rows = [
                {"row": len(expected) + row, "meta": {"day": None, "score": row / 2}} for row in range(len(lengths))
            ]
            others = pa.Table.from_pylist(rows, SCHEMA)
            pages = writer.write_group(Batch(others.to_batches()[0], ids, offsets, trained, attention), others)
            if seed % 2 == 0:
                writer.write_index(GroupIndex(pages, lengths))
            columns = dict(zip(TOKENS, [ids, attention.astype(int), np.where(trained, ids, -100)], strict=True))
            for row, (start, end) in zip(rows, itertools.pairwise(offsets), strict=True):
                expected.append({name: values[start:end].tolist() for name, values in columns.items()} | row)
        writer.close()
    return expected


@given(
    groups=st.lists(
        st.lists(st.sampled_from([1, 2, 3, 64, 65, 66, 700]), min_size=1, max_size=9), min_size=1, max_size=18
    ),
    page_tokens=st.sampled_from([1, 100, 1 << 14]),
    seed=st.integers(0, 99),
)
@settings(max_examples=25)
def test_arrow_and_duckdb_read_back_what_was_written(tmp_path_factory, groups, page_tokens, seed):
    path = tmp_path_factory.mktemp("pages") / "shard.parquet"
    expected = write_groups(path, groups, page_tokens, seed)
    assert pq.read_table(path).to_pylist() == expected
    with duckdb.connect() as database:
        assert database.read_parquet(str(path)).fetchall() == [tuple(row.values()) for row in expected]


def test_the_footer_gives_the_true_sizes(tmp_path):
    # Spark divides a file by these offsets and sizes, and each count takes several bytes here.
    expected = write_groups(path := tmp_path / "shard.parquet", [[20_000, 9000]] * 16, 1 << 14, 0)
    assert pq.read_table(path, filters=[("row", "=", 31)]).to_pylist() == expected[31:]
    with duckdb.connect() as database:
        names = "row_group_bytes, row_group_compressed_bytes, data_page_offset, total_uncompressed_size"
        query = f"SELECT {names}, total_compressed_size, num_values FROM parquet_metadata(?) WHERE row_group_id = 0"
        sizes, stored_sizes, starts, own_sizes, own_stored, values = zip(
            *database.execute(query, [str(path)]).fetchall(), strict=True
        )
    assert (sizes[0], stored_sizes[0]) == (sum(own_sizes), sum(own_stored))
    assert starts[:3] == (4, 4 + own_stored[0], 4 + own_stored[0] + own_stored[1])
    assert values[:4] == (29_000, 29_000, 29_000, 2)


def test_fields_of_every_type_survive_an_edit():
    # An i32 of -3, true, a double, a byte, a list of booleans, and a binary with the far field number 300.
    rest = b"\x15\x05\x11\x17" + bytes(8) + b"\x13\x7f\x19\x21\x01\x02\x08\xd8\x04\x02hi\x00"

    def add_one(item):
        item[1][1] += 1

    assert thrift.edit_items(b"\x19\x1c\x16\x7e\x00" + rest, 1, add_one) == b"\x19\x1c\x16\x80\x01\x00" + rest
