"""An example of shardsmith inside a Ray Data job: filter, tokenize, verify.

    python jobs/submit.py jobs/filter_and_tokenize.py s3://bucket/text s3://bucket/tokens openai-community/gpt2

It joins the cluster that it runs on. The rows stream from the filter into shards, and nothing is stored in between.
"""

import argparse
import sys
import traceback

import pyarrow as pa
import pyarrow.compute as pc
import ray

import shardsmith


def long_enough(block: pa.Table, least: int) -> pa.Table:
    return block.filter(pc.greater_equal(pc.utf8_length(block["text"]), least))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", help="Parquet files with a `text` column")
    parser.add_argument("output")
    parser.add_argument("tokenizer")
    parser.add_argument("--min-characters", type=int, default=200)
    given = parser.parse_args()

    ray.init(address="auto")
    dataset = ray.data.read_parquet(given.input)
    dataset = dataset.map_batches(long_enough, fn_args=[given.min_characters], batch_format="pyarrow", batch_size=None)
    try:
        result = shardsmith.run(dataset, given.output, given.tokenizer)
        shardsmith.verify(given.output)
    except shardsmith.ShardsmithError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except Exception:
        # Any other exception is a bug. Python would exit 1, which blames the data.
        traceback.print_exc()
        return shardsmith.InternalError.exit_code
    print(f"Verified {result.kept:,} documents in {result.tokens:,} tokens; rejects: {result.rejects}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
