"""Time `run` with every check on, beside other tools that tokenize the same text and check nothing."""

import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.harness import corpora, stored_ids
from benchmarks.harness.measuring import CORES, MATERIAL, ORACLE, OUTPUT, ROOT, Command, Measured, measure, shardsmith
from benchmarks.harness.results import row, table

GIGATOKEN = ROOT / ".cache/gigatoken/bin/python"
LLAMA3 = MATERIAL / "llama3/tokenizer.json"
MISTRAL = MATERIAL / "mistral/tokenizer.json"
LLAMA3_BOS, LLAMA3_EOS = 128000, 128001
MISTRAL_BOS, MISTRAL_EOS = 1, 2


@dataclass(frozen=True)
class Contender:
    """A command to time, and how to read the ids that it writes."""

    title: str
    command: Command
    job: str
    """Contenders with the same job must write the same ids."""
    files: str
    """A glob for its token files."""
    once: bool = False
    """Whether it is too slow to run in every round."""
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    """`before` and `after` are the BOS and EOS that the comparison must add, if the tool does not write them."""
    times_itself: bool = False


def contenders(corpus: Path, work: Path) -> dict[str, Contender]:
    """Return the contenders in the order in which they run. Contenders that are compared run close together."""

    def ours(title: str, job: str, source: Path, tokenizer: Path, kind: str, *flags: str) -> Contender:
        command = shardsmith("run", source, "-o", OUTPUT, "-t", tokenizer, "--format", kind, *flags)
        return Contender(title, command, job, "shards/*.bin" if kind == "megatron" else "shards/*.parquet")

    def script(python: str | Path, name: str, *words: object, tokenizer: Path = LLAMA3) -> Command:
        return [python, "-m", f"benchmarks.peers.{name}", corpus, OUTPUT, tokenizer, *map(str, words)]

    def ray_script(title: str, style: str, once: bool) -> Contender:
        return Contender(title, script(sys.executable, "ray_data_map", LLAMA3_EOS, style), job, "*.parquet", once)

    job, few, small = "Llama 3", work / "few", work / "small.parquet"
    on_ray, in_threads = ("parquet", "--executor", "ray"), ("parquet", "--executor", "local")
    gigatoken = script(GIGATOKEN, "gigatoken_encode", LLAMA3_BOS, LLAMA3_EOS)
    datatrove = script(ORACLE, "datatrove_tokenize")
    datasets = script(sys.executable, "datasets_text", LLAMA3_EOS)
    library = script(sys.executable, "tokenizers_encode", tokenizer=MISTRAL)
    return {
        "megatron": ours("shardsmith, default executor, Megatron", job, corpus, LLAMA3, "megatron"),
        "gigatoken": Contender("gigatoken, four files at a time", gigatoken, job, "*.u32"),
        "threads": ours("shardsmith in threads, Parquet", job, corpus, LLAMA3, *in_threads),
        "ray": ours("shardsmith on Ray, Parquet", job, corpus, LLAMA3, *on_ray),
        "ray-script": ray_script("Ray Data script, plain", "lists", once=False),
        "ray-script-tuned": ray_script("Ray Data script, tuned", "arrays", once=True),
        "datasets": Contender("`datasets.map`", datasets, job, "tokens*.arrow", once=True),
        "datatrove": Contender("datatrove", datatrove, job, "*.ds", once=True, before=(LLAMA3_BOS,)),
        "threads-start": ours("start-up in threads", "Llama 3, a few rows", few, LLAMA3, *in_threads),
        "ray-start": ours("start-up on Ray", "Llama 3, a few rows", few, LLAMA3, *on_ray),
        "mistral": ours("shardsmith, default executor, Megatron", "Mistral", corpus, MISTRAL, "megatron"),
        "mistral-library": Contender(
            "`tokenizers`, its encode calls alone",
            library,
            "Mistral",
            "*.bin",
            before=(MISTRAL_BOS,),
            after=(MISTRAL_EOS,),
            times_itself=True,
        ),
        "small": ours("shardsmith, default settings", "GPT-2, 1 MB", small, MATERIAL / "gpt2", "parquet"),
    }


NAMES = list(contenders(Path(), Path()))


@dataclass
class Results:
    runs: dict[str, list[Measured]] = field(default_factory=lambda: defaultdict(list))
    ids: dict[str, Counter[int]] = field(default_factory=dict)

    def add(self, name: str, contender: Contender) -> None:
        def read_ids(output: Path) -> None:
            if name not in self.ids:
                self.ids[name] = stored_ids.digests(output.glob(contender.files), contender.before, contender.after)

        run = measure(contender.command, watch_memory=True, inspect=read_ids)
        if contender.times_itself:
            run.seconds = float(run.stdout)
        self.runs[name].append(run)
        print(f"{name}: {run.seconds:.2f} s", file=sys.stderr)

    def seconds(self, name: str) -> float:
        return statistics.median(run.seconds for run in self.runs[name])

    def peak(self, name: str) -> float:
        return statistics.median(run.tree_bytes for run in self.runs[name])


def main(corpus: Path, megabytes: float, rounds: int, names: list[str]) -> bool:
    """Print the tables, and return whether all contenders wrote the same ids."""
    results = Results()
    with tempfile.TemporaryDirectory() as work:
        _write_small_inputs(corpus, Path(work))
        chosen = {name: each for name, each in contenders(corpus, Path(work)).items() if name in names}
        # Interleaved, because a shared machine's speed drifts. Those that run once do so midway.
        for number in range(rounds):
            for name, contender in chosen.items():
                if not contender.once or number == rounds // 2:
                    results.add(name, contender)
    equal = _print_contenders(chosen, results, megabytes)
    _print_targets(results)
    return equal


def _write_small_inputs(corpus: Path, work: Path) -> None:
    rows = corpora.sample(corpora.load(corpus), 1, longest=50_000)
    pq.write_table(rows, work / "small.parquet", compression="zstd")
    # A file for each core, so that as many actors start as in a real run.
    (work / "few").mkdir()
    for number in range(CORES):
        pq.write_table(rows.slice(number % len(rows), 1), work / f"few/{number}.parquet")


def _print_contenders(chosen: dict[str, Contender], results: Results, megabytes: float) -> bool:
    table("job", "contender", "runs", "median s", "range", "MB/s", "peak MB", "ids")
    all_equal = True
    for name, contender in chosen.items():
        first, *others = (other for other, each in chosen.items() if each.job == contender.job)
        ids, expected = results.ids[name], results.ids[first]
        different = max((ids - expected).total(), (expected - ids).total())
        all_equal &= bool(ids) and not different
        if name == first:
            verdict = f"{ids.total():,} documents" + (", the reference" if others else "")
        else:
            verdict = f"{different:,} documents DIFFER" if different else "equal"
        seconds = [run.seconds for run in results.runs[name]]
        row(
            contender.job,
            contender.title,
            str(len(seconds)),
            f"{results.seconds(name):.2f}",
            f"{min(seconds):.2f}-{max(seconds):.2f}" if len(seconds) > 1 else "",
            f"{megabytes / results.seconds(name):.1f}" if contender.job in ("Llama 3", "Mistral") else "",
            f"{results.peak(name) / 1e6:,.0f}",
            verdict,
        )
    return all_equal


def _print_targets(results: Results) -> None:
    def ran(*names: str) -> bool:
        return all(name in results.runs for name in names)

    def faster(title: str, ours: str, theirs: str, target: float | None = None) -> None:
        if ran(ours, theirs):
            at_least(title, results.seconds(theirs) / results.seconds(ours), target)

    def at_least(title: str, ratio: float, target: float | None) -> None:
        row(title, f"{ratio:.2f}x", *((f"{target}x", _met(ratio >= target)) if target else ("", "")))

    table("measure", "result", "target", "met")
    faster("default executor, Megatron, against streamed gigatoken", "megatron", "gigatoken", 1.2)
    if ran("megatron", "gigatoken"):
        share = results.peak("megatron") / results.peak("gigatoken")
        row("its share of that script's memory", f"{share:.0%}", "", "")
    faster("Ray, Parquet, against the plain Ray Data script", "ray", "ray-script", 2.5)
    faster("Ray, Parquet, against the tuned Ray Data script", "ray", "ray-script-tuned", 2.2)
    faster("default executor against datatrove", "megatron", "datatrove", 25)
    faster("threads, Parquet, against `datasets.map`", "threads", "datasets")
    if ran("threads", "threads-start", "ray", "ray-start"):
        threads, ray = (results.seconds(name) - results.seconds(f"{name}-start") for name in ("threads", "ray"))
        at_least("Ray against threads, each beyond its start-up", threads / ray, 0.9)
    faster("Mistral, whole process, against the library's encode calls", "mistral", "mistral-library", 2)
    if ran("small"):
        seconds = results.seconds("small")
        row("1 MB, start to exit, GPT-2", f"{seconds:.2f} s", "under 1.5 s", _met(seconds < 1.5))


def _met(held: bool) -> str:
    return "yes" if held else "NO"
