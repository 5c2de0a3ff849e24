"""`run` on conversations, beside `datasets.map` with `apply_chat_template`."""

import json
import random
import statistics
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from measuring import HERE, MATERIAL, ORACLE, OUTPUT, measure, row, shardsmith, table

TOKENIZER = MATERIAL / "smollm-instruct"
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content | trim }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content | trim }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)
# Name -> conversations, the most pairs of turns, and the most characters in a message.
SHAPES = {"short": (1_000_000, 1, 120), "medium": (100_000, 4, 800), "long": (5_000, 24, 3000)}


def made_up(text: str, count: int, pairs: int, longest: int) -> list[dict[str, object]]:
    seeded = random.Random(0)

    def message(number: int) -> dict[str, str]:
        start = seeded.randrange(len(text) - longest)
        content = "A " + text[start : start + seeded.randint(longest // 10, longest)]
        return {"role": ("user", "assistant")[number % 2], "content": content}

    return [{"messages": list(map(message, range(2 * seeded.randint(1, pairs))))} for _ in range(count)]


def main(corpus: Path, rounds: int) -> None:
    texts = (pq.read_table(path, columns=["text"])["text"].to_pylist() for path in sorted(corpus.rglob("*.parquet")))
    text = "".join("\n".join(some)[:2_000_000] for some in texts)
    table("conversations", "rows", "M tokens", "shardsmith, s", "datasets.map, s", "ratio")
    with tempfile.TemporaryDirectory() as name:
        (template := Path(name, "template.jinja")).write_text(TEMPLATE)
        for shape, sizes in SHAPES.items():
            rows = made_up(text, *sizes)
            pq.write_table(pa.Table.from_pylist(rows), Path(name, "rows.parquet"), row_group_size=len(rows) // 20)
            Path(name, "rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
            for source in Path(name, "rows.parquet"), Path(name, "rows.jsonl"):
                ours = shardsmith("run", source, "-o", OUTPUT, "-t", TOKENIZER, "--chat-template", template)
                # The peer takes a minute or more, so it runs once, between ours.
                runs = [measure(ours) for _ in range(rounds // 2)]
                peer = measure([ORACLE, HERE / "with_datasets_map.py", source, OUTPUT, TOKENIZER, template]).seconds
                runs += [measure(ours) for _ in range(rounds - rounds // 2)]
                own, tokens = statistics.median(run.seconds for run in runs), json.loads(runs[0].stdout)["tokens"]
                cells = f"{len(rows):,}", f"{tokens / 1e6:.0f}", f"{own:.1f}", f"{peer:.1f}", f"{peer / own:.1f}x"
                row(f"{shape}, {source.suffix[1:]}", *cells)
