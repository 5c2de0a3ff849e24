"""Save the same rows as Parquet or as JSON Lines, and read documents back without shardsmith's own code."""

import functools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

from tests.support import GPT2, ids


def save(path, records):
    """A record that is a string is written to JSON Lines as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(records)), path)
    else:
        path.write_text("".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in records))
    return path


@functools.cache
def _gpt2():
    tokenizer = tokenizers.Tokenizer.from_file(str(GPT2 / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def texts(output):
    """Decode the documents of a Parquet output that GPT-2 made, without their EOS."""
    return [_gpt2().decode(each[:-1], skip_special_tokens=False) for each in ids(output)]
