"""Time `run` on conversations, beside `datasets.map` with `apply_chat_template`."""

import json
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness.measuring import MATERIAL, ORACLE, OUTPUT, measure, shardsmith
from benchmarks.harness.results import row, table

TOKENIZER = MATERIAL / "smollm-instruct"
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content | trim }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content | trim }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)
# Qwen3's template, with the markers that the peer needs.
QWEN3 = next(ORACLE.parents[1].glob("lib/*/site-packages/trl/chat_templates/qwen3_training.jinja"))
_FUNCTIONS = 500

Row = dict[str, object]


class Author:
    """A seeded generator of conversations, which takes their text from pieces of a corpus."""

    def __init__(self, text: str) -> None:
        self._text, self._seeded = text, random.Random(0)
        self._tools = [self._tool(number) for number in range(_FUNCTIONS)]

    def _piece(self, longest: int) -> str:
        start = self._seeded.randrange(len(self._text) - longest)
        return "A " + self._text[start : start + self._seeded.randint(longest // 10, longest)]

    def _tool(self, number: int) -> dict[str, Any]:
        names = [f"field_{each}" for each in self._seeded.sample(range(50), self._seeded.randint(1, 3))]
        properties = {name: {"type": "string", "description": self._piece(60)} for name in names}
        parameters = {"type": "object", "properties": properties, "required": names}
        function = {"name": f"function_{number}", "description": self._piece(120), "parameters": parameters}
        return {"type": "function", "function": function}

    def plain(self, pairs: int, longest: int) -> Row:
        roles = ["user", "assistant"] * self._seeded.randint(1, pairs)
        return {"messages": [{"role": role, "content": self._piece(longest)} for role in roles]}

    def reasoning(self) -> Row:
        """Make a row with reasoning, which is inline in half of the rows and under its own key in the rest."""
        thought, answer = self._piece(2000), self._piece(400)
        said = {"content": answer, "reasoning_content": thought}
        if self._seeded.random() < 0.5:
            said = {"content": f"<think>\n{thought}\n</think>\n\n{answer}"}
        return {"messages": [{"role": "user", "content": self._piece(400)}, {"role": "assistant", **said}]}

    def tool_loop(self) -> Row:
        """Make a row with its own tools and one or two rounds of calls. Arguments are JSON text, as at OpenAI."""
        tools = self._seeded.sample(self._tools, self._seeded.randint(1, 3))
        messages: list[Row] = [{"role": "user", "content": self._piece(200)}]
        for _ in range(self._seeded.randint(1, 2)):
            calls = []
            for tool in self._seeded.choices(tools, k=self._seeded.randint(1, 2)):
                arguments = {name: self._piece(30) for name in tool["function"]["parameters"]["required"]}
                function = {"name": tool["function"]["name"], "arguments": json.dumps(arguments)}
                calls.append(
                    {"id": f"call{self._seeded.randrange(10**5):05d}", "type": "function", "function": function}
                )
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": self._piece(300)} for call in calls]
        return {"messages": [*messages, {"role": "assistant", "content": self._piece(300)}], "tools": json.dumps(tools)}


# Each shape has a number of conversations, and a function that makes a conversation.
SHAPES: dict[str, tuple[int, Callable[[Author], Row]]] = {
    "short": (1_000_000, lambda author: author.plain(1, 120)),
    "medium": (100_000, lambda author: author.plain(4, 800)),
    "long": (5_000, lambda author: author.plain(24, 3000)),
    "reasoning": (100_000, Author.reasoning),
    "tools": (50_000, Author.tool_loop),
}


def main(corpus: Path, rounds: int) -> None:
    texts = (pq.read_table(path, columns=["text"])["text"].to_pylist() for path in sorted(corpus.rglob("*.parquet")))
    text = "".join("\n".join(some)[:2_000_000] for some in texts)
    table("conversations", "rows", "M tokens", "shardsmith, s", "datasets.map, s", "ratio", "ratio of CPU time")
    with tempfile.TemporaryDirectory() as name:
        Path(name, "template.jinja").write_text(TEMPLATE)
        for shape, (count, make) in SHAPES.items():
            template = QWEN3 if shape in ("reasoning", "tools") else Path(name, "template.jinja")
            author = Author(text)
            rows = [make(author) for _ in range(count)]
            pq.write_table(pa.Table.from_pylist(rows), Path(name, "rows.parquet"), row_group_size=len(rows) // 20)
            Path(name, "rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
            for source in Path(name, "rows.parquet"), Path(name, "rows.jsonl"):
                row(f"{shape}, {source.suffix[1:]}", f"{count:,}", *_race(source, template, rounds))


def _race(source: Path, template: Path, rounds: int) -> list[str]:
    ours = shardsmith("run", source, "-o", OUTPUT, "-t", TOKENIZER, "--chat-template", template)
    # The peer takes a minute or more, so it runs once, between ours.
    runs = [measure(ours) for _ in range(rounds // 2)]
    peer = measure([ORACLE, "-m", "benchmarks.peers.datasets_chat", source, OUTPUT, TOKENIZER, template])
    runs += [measure(ours) for _ in range(rounds - rounds // 2)]
    own, own_cpu = statistics.median(run.seconds for run in runs), statistics.median(run.cpu_seconds for run in runs)
    tokens = json.loads(runs[0].stdout)["tokens"]
    ratios = f"{peer.seconds / own:.1f}x", f"{peer.cpu_seconds / own_cpu:.1f}x"
    return [f"{tokens / 1e6:.0f}", f"{own:.1f}", f"{peer.seconds:.1f}", *ratios]
