"""Compare every row of an output with transformers. Runs in the oracle environment.

python -m benchmarks.suites.id_agreement CORPUS OUTPUT TOKENIZER

CORPUS and OUTPUT are local folders.
"""

import json
import sys
from pathlib import Path

import pyarrow.parquet as pq
from transformers import PreTrainedTokenizerFast


def main(corpus: Path, output: Path, name: str) -> None:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name, split_special_tokens=True)
    opening = tokenizer("a")["input_ids"][:1] if len(tokenizer("")["input_ids"]) else []
    manifest = json.loads((output / "manifest.json").read_text())
    unseen = {
        (str(path.relative_to(corpus)), row)
        for path in corpus.rglob("*.parquet")
        for row in range(pq.read_metadata(path).num_rows)
    }
    print(f"{len(unseen):,} input rows")
    equal = different = justified = unjustified = 0
    for entry in manifest["shards"] + manifest["rejects"]:
        table = pq.read_table(output / entry["path"])
        source = table["source"][0].as_py()
        texts = pq.read_table(corpus / source)["text"]
        for batch in table.to_batches(200):
            rows = batch.to_pylist()
            chosen = [texts[row["row"]].as_py() for row in rows]
            encoded = tokenizer(chosen, add_special_tokens=False, verbose=False)["input_ids"]
            for row, text, ids in zip(rows, chosen, encoded, strict=True):
                unseen.remove((source, row["row"]))
                if "reason" in row:
                    lossy = tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False) != text
                    justified, unjustified = justified + lossy, unjustified + (not lossy)
                else:
                    same = row["input_ids"] == [*opening, *ids, tokenizer.eos_token_id]
                    equal, different = equal + same, different + (not same)
    print(f"kept: {equal:,} equal, {different:,} different")
    print(f"rejected: {justified:,} that transformers loses text from too, {unjustified:,} that it does not")
    print(f"neither kept nor rejected: {len(unseen):,}")
    sys.exit(bool(different or unjustified or unseen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
