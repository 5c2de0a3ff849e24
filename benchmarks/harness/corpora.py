"""The corpus that the benchmarks are given: a folder of Parquet files with the columns `id` and `text`."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

SCHEMA = pa.schema({"id": pa.string(), "text": pa.large_string()})


def files(corpus: Path) -> list[Path]:
    return sorted(corpus.rglob("*.parquet"))


def load(corpus: Path) -> pa.Table:
    return pa.concat_tables(pq.read_table(path, columns=SCHEMA.names).cast(SCHEMA) for path in files(corpus))


def text_megabytes(rows: pa.Table) -> float:
    return float(pc.sum(pc.binary_length(rows["text"])).as_py() / 1e6)


def sample(rows: pa.Table, megabytes: float, longest: float = np.inf) -> pa.Table:
    """Draw rows of up to `longest` bytes until they hold this much text. Rows repeat if there are too few."""
    sizes = pc.binary_length(rows["text"]).to_numpy()
    eligible = np.flatnonzero(sizes <= longest)
    seeded = np.random.default_rng(0)
    passes = int(megabytes * 1e6 // sizes[eligible].sum()) + 1
    order = np.concatenate([seeded.permutation(eligible) for _ in range(passes)])
    return rows.take(order[: np.searchsorted(np.cumsum(sizes[order]), megabytes * 1e6) + 1])
