"""What the card and the summary tell a user to give each trainer suits the output at hand."""

import json
import re
import shlex
from types import SimpleNamespace

import pytest

import shardsmith
from shardsmith.formats import FORMATS, megatron_blend
from shardsmith.formats.base import Output
from shardsmith.storage import Location
from tests.support import GPT2, cli, manifest, prose, write


def card(output):
    return (output / "README.md").read_text()


def follow_the_card(output, result):
    """Return the output to train on: this one, or the one that the card's `pack` command makes."""
    command = re.search(r"`shardsmith (pack .*?)`", card(output))
    assert bool(command) == any(f"shardsmith pack {output} -o" in note for note in result.notes)
    if not command:
        return output
    assert cli(*shlex.split(command[1]), cwd=output).returncode == 0
    assert "Pack the inputs again" not in card(output.parent / "packed")
    return output.parent / "packed"


def megatron_splits(trainers, output):
    words = re.search(r"Give Megatron-LM `(.*?)`", card(output))[1].split()
    open_files = int(re.search(r"ulimit -n (\d+)", card(output))[1])
    arguments = dict(zip(words[::2], words[1::2], strict=True))
    return trainers.build_megatron(folder=output, arguments=arguments, seq_len=4096, open_files=open_files)


@pytest.fixture(scope="module", params=["tiny files", "books"])
def corpus(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    if request.param == "books":
        texts = [" ".join(prose(2000 + 900 * number, seed=number)) for number in range(4)]
    else:
        texts = prose(10_000)
    for number, text in enumerate(texts):
        (folder / f"{number:05}.jsonl").write_text(json.dumps({"text": text}) + "\n")
    return folder


@pytest.mark.slow
def test_megatron_starts_and_gets_every_token(corpus, out, trainers):
    result = shardsmith.run(corpus, out, GPT2, format="megatron")
    assert megatron_splits(trainers, follow_the_card(out, result)) == [result.tokens, 0, 0]


@pytest.mark.slow
def test_olmo_core_gets_nearly_every_token(corpus, out, trainers):
    result = shardsmith.run(corpus, out, GPT2, format="olmo")
    output = follow_the_card(out, result)
    paths = sorted(output.glob(re.search(r"the paths `(.*?)`", card(output))[1]))
    for length in 2048, 8192:
        assert 0.99 <= trainers.count_olmo_tokens(paths=paths, seq_len=length, dtype="uint16") / result.tokens <= 1


@pytest.mark.slow
def test_a_blend_of_many_shards_starts_within_the_stated_limit_on_open_files(tmp_path, out, trainers):
    source = write(tmp_path / "in.parquet", prose(130), group_rows=1)
    result = shardsmith.run(source, out, GPT2, format="megatron", shard_bytes=1)
    assert result.shards_written == 130
    assert any("`ulimit -n 1426` and `vm.max_map_count=65530`" in note for note in result.notes)
    assert megatron_splits(trainers, out) == [result.tokens, 0, 0]
    packed = shardsmith.pack(out, tmp_path / "packed", val_fraction=0.1)
    expected = [packed.splits["train"].tokens, packed.splits["val"].tokens, 0]
    assert megatron_splits(trainers, tmp_path / "packed") == expected


def guide(format, sizes, folder="/data/out", packing=None):
    """Return the guide to an output that has shards of these sizes. No shard is written."""
    recipe = SimpleNamespace(is_split=False, row_length=None, seq_len=None, packing=packing, dtype="uint16")
    shards = [
        SimpleNamespace(path=f"shards/{n}.bin", split="train", phase=None, tokens=size) for n, size in enumerate(sizes)
    ]
    return FORMATS[format].guide(Output(Location.of(folder, {}), SimpleNamespace(recipe=recipe), shards))


def test_a_blend_has_fewer_than_32767_prefixes():
    assert guide("megatron", [10**6] * 32_766).files["blend.txt"].count(b"\n") == 32_766
    assert guide("megatron", [10**6] * 32_767).files == {"blend.txt": None}


def test_an_output_that_outgrows_its_blend_loses_it(tmp_path, out, monkeypatch):
    monkeypatch.setattr(megatron_blend, "_MOST_PREFIXES", 1)
    write(tmp_path / "in/a.parquet", prose(300))
    shardsmith.run(tmp_path / "in", out, GPT2, format="megatron")
    assert (out / "blend.txt").exists()
    write(tmp_path / "in/b.parquet", prose(300, seed=1))
    for _ in range(2):
        [note] = shardsmith.run(tmp_path / "in", out, GPT2, format="megatron").notes
        assert note.endswith(f"so it has no blend. Train on the output of `shardsmith pack {out} -o PACKED`.")
        assert (len(manifest(out)["shards"]), (out / "blend.txt").exists()) == (2, False)
    assert "`pack` this output" in shardsmith.verify(out).notes[0]


@pytest.mark.parametrize(
    ("format", "sizes", "packing", "cause"),
    [
        ("megatron", [10**7] * 6941, None, ""),
        ("megatron", [10**7] * 6942, None, "more memory maps"),
        ("megatron", [10**7, 50], None, ""),
        ("megatron", [5000] * 20, None, "repeats a shard"),
        ("olmo", [10**7] * 20, None, ""),
        ("olmo", [12_288] * 200, None, "33.3% of the tokens"),
        ("datatrove", [10**7], None, "not shuffled"),
        ("datatrove", [10**7] * 2, True, ""),
        ("datatrove", [10_000] * 2, True, "18.1% of the tokens"),
        ("llmc", [10**7] * 2, None, ""),
        ("llmc", [10**8, 1000], None, "too small for batches"),
    ],
)
def test_pack_is_advised_where_the_trainer_needs_it(format, sizes, packing, cause):
    found = guide(format, sizes, packing=packing).needs_pack
    assert cause in found
    assert bool(found) == bool(cause)


def test_a_blend_names_no_storage_that_megatron_cannot_read():
    found = guide("megatron", [7], "memory://bucket/out")
    assert found.files == {"blend.txt": b"7 shards/0\n"}
    assert "no remote storage but s3:// and msc://" in found.notes[0]
