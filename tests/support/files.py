"""Helpers that write input files of the textual kinds, and read back the texts of an output made with GPT-2."""

import functools
import io
import json
import tarfile

import tokenizers

from tests.support import GPT2, rows


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def tar(members, mode="w"):
    """Make an archive of pairs of a name and its content, or of a dictionary of them."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            data = content.encode() if isinstance(content, str) else content
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


@functools.cache
def _gpt2():
    return tokenizers.Tokenizer.from_file(GPT2 / "tokenizer.json").compile()


def texts(output):
    return [_gpt2().decode(row["input_ids"][:-1]) for row in rows(output)]
