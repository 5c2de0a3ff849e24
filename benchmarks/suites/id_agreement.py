"""Compare the ids of every document of a corpus with an oracle's. CORPUS and OUTPUT are local folders.

.venv/bin/python -m benchmarks.suites.id_agreement CORPUS [--only mistral tekken ...]

tokenizes the corpus with each kind of tokenizer file, and compares it with the library of that file's makers.
`make .cache/makers/installed` installs those libraries. They are slow, so their digests are kept for later runs.

.venv-oracle/bin/python -m benchmarks.suites.id_agreement CORPUS OUTPUT TOKENIZER

compares an existing output with transformers.
"""

import argparse
import json
import sys
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.harness.results import add_save_option


def compare_output(corpus: Path, output: Path, name: str) -> None:
    from transformers import PreTrainedTokenizerFast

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path, nargs="?")
    parser.add_argument("tokenizer", nargs="?")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="the kinds of tokenizer file to compare")
    add_save_option(parser)
    options = parser.parse_args()
    if options.tokenizer:
        compare_output(options.corpus, options.output, options.tokenizer)
    elif options.output:
        parser.error("give both OUTPUT and TOKENIZER, or neither")
    else:
        # This module needs shardsmith, which the oracle environment does not have.
        from benchmarks.harness import makers_agreement

        makers_agreement.compare(options.corpus.resolve(), options.only, options.save)


if __name__ == "__main__":
    main()
