"""Answer `[folder, texts, add_special_tokens]` on stdin with transformers' ids. Runs in the oracle environment."""

import json
import sys
from functools import cache

from transformers import PreTrainedTokenizerFast


@cache
def load(folder):
    # Not AutoTokenizer: for SmolLM2 it builds GPT-2's split rule in place of the one in tokenizer.json.
    return PreTrainedTokenizerFast.from_pretrained(folder, split_special_tokens=True, local_files_only=True)


for line in sys.stdin:
    folder, texts, add_special_tokens = json.loads(line)
    tokenizer = load(folder)
    ids = tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
    decoded = tokenizer.backend_tokenizer.decode_batch(ids, skip_special_tokens=False)
    print(
        json.dumps({"ids": ids, "decoded": decoded, "eos": tokenizer.eos_token_id, "pad": tokenizer.pad_token_id}),
        flush=True,
    )
