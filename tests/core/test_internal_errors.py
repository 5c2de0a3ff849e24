"""A bug of ours exits 4 with its traceback. It never becomes a reject, an error of another kind or a retry."""

import json
import pkgutil
import subprocess

import pyarrow as pa
import pytest

import shardsmith
from shardsmith.executors.task import Task
from tests.support import COMMAND, GPT2, edited, rejects, write
from tests.support.injection import injected

BUG = "raise IndexError('planted')"


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.parquet", ["a", "b"])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    shardsmith.run(write(folder / "in.parquet", ["a", "b"]), folder / "out", GPT2)
    return folder / "out"


def call(env, *arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=200)


def assert_bug(done):
    assert done.returncode == 4, done.stderr
    assert "Traceback (most recent call last)" in done.stderr
    assert "IndexError: planted" in done.stderr
    assert "This is a bug in shardsmith" in done.stderr
    assert "run again" not in done.stderr.lower()


def plant(monkeypatch, target, kind):
    calls = []

    def broken(*_, **__):
        calls.append(kind)
        raise kind("planted")

    owner, _, name = f"shardsmith.{target}".rpartition(".")
    monkeypatch.setattr(pkgutil.resolve_name(owner), name, broken)
    return calls


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("tokenizer.kernels.library.offsets_of", IndexError),
        ("tokenizer.kernels.selection.Kernel.encode", ValueError),
        ("tokenizer.tokenizers_backend.TokenizersBackend.added_around", KeyError),
        ("tokenizer.tokenizers_backend._sentencepiece_decoder", ValueError),
        ("storage.listing.local_stat", TypeError),
        ("storage.location._read_at", ValueError),
        ("storage.scratch.ScratchFile.finish", AssertionError),
        ("storage.urls._with_our_options", TypeError),
    ],
)
def test_the_api_raises_a_bug_as_it_is(target, kind, source, out, monkeypatch):
    calls = plant(monkeypatch, target, kind)
    with pytest.raises(kind, match="planted"):
        shardsmith.run(source, out, GPT2, workers=1)
    assert (len(calls), rejects(out), (out / "manifest.json").exists()) == (1, [], False)


def test_a_bug_in_reading_a_remote_listing_is_no_storage_error(s3, out, monkeypatch):
    s3.fs.pipe_file(path := f"{s3.bucket()}/in/t.jsonl", b'{"text": "a"}\n')
    plant(monkeypatch, "storage.listing.stat_of", KeyError)
    with pytest.raises(KeyError, match="planted"):
        shardsmith.run(f"s3://{path}", out, GPT2, input_storage_options={"endpoint_url": s3.endpoint})


def test_a_bug_in_preparing_the_word_cache_is_not_passed_over(run_on, monkeypatch):
    monkeypatch.setenv("SHARDSMITH_WORD_CACHE", "always")
    plant(monkeypatch, "tokenizer.kernels.cut_rule._sentencepiece_prefix", ValueError)
    with pytest.raises(ValueError, match="planted"):
        run_on(["a"], "mistral")


@pytest.mark.parametrize("command", ["verify", "show"])
@pytest.mark.parametrize(
    ("target", "kind"),
    [("tokenizer.tokenizers_backend._sentencepiece_decoder", KeyError), ("dataset.reader.decode", ValueError)],
)
def test_a_bug_in_opening_an_output_is_no_finding(target, kind, command, finished, monkeypatch):
    plant(monkeypatch, target, kind)
    with pytest.raises(kind, match="planted"):
        getattr(shardsmith, command)(finished)


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"{}", b"\xff", b'{"model": 1}', b'{"model": {"type": "BPE"}}', b"[" * 100_000],
    ids=range(7),
)
def test_a_damaged_tokenizer_is_no_bug(content, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(shardsmith.ConfigError, match="Cannot load the tokenizer"):
        shardsmith.doctor(tmp_path)


def test_a_tokenizer_that_refuses_some_text_is_no_bug(tmp_path, run_on):
    folder = edited("bert", tmp_path / "bert", edit=lambda file: file["model"].update(unk_token="[GONE]"))
    with pytest.raises(shardsmith.ConfigError, match="fails on a test text: WordPiece error"):
        shardsmith.doctor(folder, eos="[SEP]")
    assert run_on(["a", "\U0001f600"], folder).rejects == {"encode_failed": 1}


@pytest.mark.parametrize("path", ["a\0b", "\ud800"], ids=["nul", "surrogate"])
def test_an_impossible_path_is_no_bug(path, out):
    with pytest.raises(shardsmith.ConfigError, match="a character that no path can have"):
        shardsmith.run(path, out, GPT2)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "repair", "verify", "doctor", "migrate", "pack", "show", "report"])
def test_every_command_exits_4(command, source, finished, tmp_path, out):
    arguments = {
        "run": [source, "-o", out, "-t", GPT2],
        "repair": [finished, "-o", out, "-t", GPT2],
        "doctor": [GPT2],
        "migrate": [finished, "-t", GPT2],
        "pack": [finished, "-o", out],
        "report": [finished, "-o", tmp_path / "page.html"],
    }.get(command, [finished])
    assert_bug(call(injected(tmp_path, "storage.location:Location._request", BUG), command, *arguments))


def test_json_and_logs_hold_the_traceback_without_credentials(source, tmp_path, out):
    leak = "raise IndexError('planted s3://b/k?sig=HUSH1 HUSH-option ' + os.environ['AWS_SECRET_ACCESS_KEY'])"
    env = injected(tmp_path, "build.sink:drain", leak) | {"AWS_SECRET_ACCESS_KEY": "HUSH-variable"}
    flags = "--json", "--log-format", "json", "--output-storage-options", "secret=HUSH-option"
    done = call(env, "run", source, "-o", out, "-t", GPT2, *flags)
    printed, logged = json.loads(done.stdout), [json.loads(line) for line in done.stderr.splitlines()][-1]
    assert (done.returncode, printed["exit_code"], logged["exit_code"]) == (4, 4, 4)
    assert printed["traceback"] == logged["traceback"]
    assert printed["traceback"].endswith("IndexError: planted s3://b/k *** ***")
    assert "HUSH" not in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("target", ["commands.summary:_join", "core.progress:naturalsize"])
def test_a_bug_in_the_summary_or_in_a_background_thread(target, source, tmp_path, out):
    assert_bug(call(injected(tmp_path, target, BUG), "run", source, "-o", out, "-t", GPT2))


@pytest.mark.slow
def test_a_bug_in_a_helper_process(source, tmp_path, out):
    statement = "raise IndexError('planted') if 'isolation' in sys.argv[0] else MemoryError()"
    env = injected(tmp_path, "build.sink:drain", statement)
    assert_bug(call(env, "run", source, "-o", out, "-t", GPT2))
    assert rejects(out) == []


def test_a_driver_without_memory_is_no_bug(source, tmp_path, out):
    done = call(injected(tmp_path, "build.plan:make_plan", "raise MemoryError"), "run", source, "-o", out, "-t", GPT2)
    assert (done.returncode, "Traceback" in done.stderr, "out of memory" in done.stderr) == (3, False, True)


@pytest.mark.ray
@pytest.mark.parametrize(
    "target",
    [
        "build.sink:drain",
        "executors.ray.actor:WorkerState.__init__",
        "executors.ray.actor:Actor._run",
        "executors.ray.actor_pool:drain",
    ],
)
def test_a_bug_on_a_ray_actor_or_in_the_ray_driver(target, source, tmp_path, out):
    assert_bug(call(injected(tmp_path, target, BUG), "run", source, "-o", out, "-t", GPT2, "--executor", "ray"))
    assert rejects(out) == []


class BrokenStage(Task):
    def on_block(self, block, process):
        raise IndexError("planted")


def failure_of_a_dataset():
    import ray.data

    from shardsmith.build.ray_dataset.blocks import map_blocks, own_errors

    with pytest.raises(shardsmith.InternalError) as caught, own_errors():
        map_blocks(ray.data.from_arrow(pa.table({"text": ["a"]})), BrokenStage(), 1).materialize()
    return caught.value


def test_a_bug_in_the_work_on_a_dataset(cluster):
    error = cluster.call(failure_of_a_dataset)
    assert not isinstance(error, shardsmith.ShardsmithError)
    assert str(error).startswith("Traceback")
    assert str(error).endswith("IndexError: planted")
