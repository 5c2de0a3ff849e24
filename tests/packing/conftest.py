"""Inputs for mixtures: two outputs with kept columns, and each document's ids according to transformers."""

from types import SimpleNamespace

import pytest

import shardsmith
from tests.support import GPT2, GPT2_EOS, framed, prose, write


@pytest.fixture(scope="package")
def mix(tmp_path_factory, oracle):
    """`web` is Parquet in many shards. `code` is Megatron, and its longer documents are stored in pieces."""
    folder = tmp_path_factory.mktemp("mix")
    texts = [[f"{row} {text}" for row, text in enumerate(prose(count, seed=count))] for count in (400, 120)]
    for name, own, options in zip(
        ["web", "code"], texts, [{"shard_bytes": 20_000}, {"format": "megatron", "max_length": 32}], strict=True
    ):
        rows = range(len(own))
        columns = {"score": [row % 5 for row in rows], "site": [f"site-{row // 4}" for row in rows]}
        write(folder / f"{name}.parquet", own, group_rows=20, id=[f"{name}-{row}" for row in rows], **columns)
        shardsmith.run(folder / f"{name}.parquet", folder / name, GPT2, keep_columns=list(columns), **options)
    ids = {
        (origin, name, row): each
        for origin, name in enumerate(["web.parquet", "code.parquet"])
        for row, each in enumerate(framed(oracle, "gpt2", texts[origin], GPT2_EOS))
    }
    return SimpleNamespace(
        folder=folder,
        web=folder / "web",
        code=folder / "code",
        inputs=[folder / "web", folder / "code"],
        ids=ids,
        tokens=[sum(len(each) for key, each in ids.items() if key[0] == origin) for origin in (0, 1)],
        longest=max(map(len, ids.values())),
    )
