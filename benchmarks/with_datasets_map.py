"""The usual way to tokenize conversations: `INPUT OUTPUT TOKENIZER TEMPLATE_FILE`. The template needs markers."""

import os
import sys
import tempfile
from pathlib import Path

import datasets
from transformers import PreTrainedTokenizerFast

source, output, folder, template = sys.argv[1:]
os.environ["TOKENIZERS_PARALLELISM"] = "false"
tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, chat_template=Path(template).read_text())


def encode(rows: dict[str, list[object]]) -> dict[str, list[list[int]]]:
    encoded = tokenizer.apply_chat_template(rows["messages"], return_assistant_tokens_mask=True)
    return {name: encoded[name] for name in ("input_ids", "assistant_masks")}


with tempfile.TemporaryDirectory() as cache:
    kind = "json" if source.endswith(".jsonl") else "parquet"
    rows = datasets.load_dataset(kind, data_files=source, split="train", cache_dir=cache)
    rows.map(encode, batched=True, num_proc=os.cpu_count(), remove_columns=["messages"]).save_to_disk(output)
