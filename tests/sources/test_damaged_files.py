"""An input file with random damage is refused or read correctly. It never gives wrong tokens, and never crashes."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardsmith
from tests.support import GPT2, GPT2_EOS, documents, framed, rejects, rows

TEXTS = documents(20, longest=3)
TABLE = pa.table({"id": list(range(20)), "text": TEXTS})
DAMAGED_COPIES = 100


def write_whole(path, has_checksums):
    if path.suffix == ".parquet":
        pq.write_table(TABLE, path, row_group_size=5, write_page_checksum=has_checksums)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, TABLE.schema) as writer:
            writer.write_table(TABLE, max_chunksize=5)
    else:
        with pa.output_stream(path) as stream:
            stream.write("\n".join(map(json.dumps, TABLE.to_pylist())).encode())
    return path.read_bytes()


def texts_in(path):
    """Read the text column with Arrow alone. A value that is not UTF-8 becomes None."""
    if path.suffix == ".parquet":
        column = pq.ParquetFile(path).read(["text"])["text"]
    else:
        column = pa.ipc.open_stream(path).read_all()["text"]
    texts = []
    for value in column:
        try:
            texts.append(value.as_py())
        except UnicodeDecodeError:
            texts.append(None)
    return texts


@pytest.mark.parametrize(
    ("kind", "has_checksums"), [("parquet", True), ("parquet", False), ("arrow", False), ("jsonl.gz", True)]
)
def test_a_damaged_file_is_named_or_gives_the_right_tokens(tmp_path, oracle, kind, has_checksums):
    path = tmp_path / f"in.{kind}"
    whole, seeded, accepted = write_whole(path, has_checksums), np.random.default_rng(0), 0
    for number in range(DAMAGED_COPIES):
        data, out = bytearray(whole), tmp_path / f"out-{number}"
        # Three damaged bytes are nearly always noticed, so the later copies have one.
        for at in seeded.integers(len(data), size=3 if number < 25 else 1):
            data[at] = seeded.integers(256)
        path.write_bytes(data)
        try:
            result = shardsmith.run(path, out, GPT2)
        except (shardsmith.DataError, shardsmith.ConfigError) as error:
            assert path.name in str(error)
            continue
        accepted += 1
        # Without checksums no reader can tell a changed letter from the original, so the file's own text counts.
        texts = TEXTS if has_checksums else texts_in(path)
        good = {row: text for row, text in enumerate(texts) if text and text.strip()}
        expected = framed(oracle, "gpt2", list(good.values()), GPT2_EOS)
        assert [(row["row"], row["input_ids"]) for row in rows(out)] == list(zip(good, expected, strict=True)), number
        assert sorted(row["row"] for row in rows(out) + rejects(out)) == list(range(len(TEXTS))), number
        assert result.rows == result.kept + result.rejected == len(TEXTS)
    assert 0 < accepted < DAMAGED_COPIES
