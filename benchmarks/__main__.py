"""Measure shardsmith beside its peers, and print Markdown tables. Run it through `make race` or `make bench`.

The corpus is a folder of Parquet files with the columns `id` and `text`. Linux only.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.harness import corpora
from benchmarks.harness.measuring import CORES
from benchmarks.harness.results import add_save_option, recording
from benchmarks.suites import conversations, migration, packing, text_costs, text_throughput, verify_and_repair, viewing


def main() -> None:
    def run_race() -> None:
        if not text_throughput.main(corpus, megabytes, options.rounds, options.contenders):
            sys.exit("The contenders did not write the same ids.")

    sections: dict[str, Callable[[], None]] = {
        "race": run_race,
        "tiktoken": lambda: text_costs.against_tiktoken(corpus, megabytes, options.rounds),
        "memory": lambda: text_costs.memory(corpus),
        "tokenizers": lambda: text_costs.tokenizers(corpus, megabytes),
        "shards": lambda: verify_and_repair.main(corpus, options.rounds),
        "chat": lambda: conversations.main(corpus, options.rounds),
        "migrate": lambda: migration.main(corpus, options.rounds),
        "pack": lambda: packing.main(corpus, options.rounds),
        "viewing": lambda: viewing.main(corpus, options.rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections), help="the tables to print")
    parser.add_argument(
        "--contenders", nargs="+", choices=text_throughput.NAMES, default=text_throughput.NAMES, help="those that race"
    )
    add_save_option(parser)
    options = parser.parse_args()
    corpus = options.corpus.resolve()
    if not corpora.files(corpus):
        parser.error(f"{corpus} holds no Parquet files")
    megabytes = sum(corpora.text_megabytes(pq.read_table(path)) for path in corpora.files(corpus))
    print(f"{megabytes:.0f} MB of text, {CORES} cores")
    for name in options.only:
        with recording(name, options.save):
            sections[name]()


if __name__ == "__main__":
    main()
