"""Peer: `datasets.map` with `apply_chat_template`. The template needs `{% generation %}` markers.

python -m benchmarks.peers.datasets_chat INPUT OUTPUT TOKENIZER TEMPLATE_FILE
"""

import itertools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
from transformers import PreTrainedTokenizerFast

source, output, folder, template = sys.argv[1:]
os.environ["TOKENIZERS_PARALLELISM"] = "false"
tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, chat_template=Path(template).read_text())


def encode(rows: dict[str, list[Any]]) -> dict[str, list[list[int]]]:
    columns: dict[str, list[list[int]]] = {"input_ids": [], "assistant_masks": []}
    # One call takes one list of tools, so neighbours that have the same tools share a call.
    pairs = zip(rows["messages"], rows.get("tools") or itertools.repeat(None), strict=False)
    for tools, group in itertools.groupby(pairs, lambda pair: pair[1]):
        conversations = [messages for messages, _ in group]
        encoded = tokenizer.apply_chat_template(
            conversations, tools and json.loads(tools), return_assistant_tokens_mask=True
        )
        for name, values in columns.items():
            values += encoded[name]
    return columns


with tempfile.TemporaryDirectory() as cache:
    kind = "json" if source.endswith(".jsonl") else "parquet"
    rows = datasets.load_dataset(kind, data_files=source, split="train", cache_dir=cache)
    rows.map(encode, batched=True, num_proc=os.cpu_count(), remove_columns=rows.column_names).save_to_disk(output)
