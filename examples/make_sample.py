"""Write the demo's input: four small Parquet files, with a few bad rows. make_sample.py FOLDER"""

import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

SENTENCES = [
    "The ferry leaves at dawn, unless the fog is thick.",
    "Sourdough needs flour, water, salt and a great deal of waiting.",
    "A lighthouse is known by the rhythm of its flashes.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "Der Zug hält heute ausnahmsweise an jedem Bahnhof.",
    "雨の日は図書館が静かです。",
    "Prices rose by 3.5% in the year to March.",
]
ODD_ROWS = [
    None,  # rejected: empty
    b"   \n",  # rejected: empty
    b"caf\xe9 saved as Latin-1",  # rejected: invalid_utf8
    b"this tokenizer drops \x04 without a word",  # rejected: roundtrip_mismatch
    b"a tutorial that quotes <|endoftext|>",  # kept, as plain text
]


def main(folder: Path) -> None:
    seeded = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(4):
        texts = [" ".join(seeded.choices(SENTENCES, k=seeded.randint(2, 40))).encode() for _ in range(500)]
        rows = [*texts[:100], *ODD_ROWS[part::4], *texts[100:]]
        # A view skips validation, as the writers of real bad files do.
        text = pa.array(rows, pa.binary()).view(pa.string())
        ids = [f"doc-{part}-{row}" for row in range(len(rows))]
        pq.write_table(pa.table({"id": ids, "text": text}), folder / f"part-{part}.parquet")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
