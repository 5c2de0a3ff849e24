"""Answer each line of JSON, which names a library, a file and texts, with the ids from the tokenizer's makers.

The library "auto" is transformers' AutoTokenizer, as a trainer would use it on an output's tokenizer.
"""

import json
import sys
from functools import cache
from pathlib import Path

from benchmarks.peers.makers import LOADERS


def load_auto(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, local_files_only=True).encode


@cache
def load(library, file):
    return (LOADERS | {"auto": load_auto})[library](Path(file))


def special_tokens(library, file):
    """Return every special token's id, by its spelling."""
    if library == "tekken":
        from mistral_common.tokens.tokenizers.tekken import Tekkenizer

        tokenizer = Tekkenizer.from_file(file)
        return {tokenizer.id_to_piece(id): id for id in tokenizer.special_ids}
    from llama_models.llama3.tokenizer import Tokenizer as Llama3
    from llama_models.llama4.tokenizer import Tokenizer as Llama4

    return {"llama3": Llama3, "llama4": Llama4}[library](Path(file)).special_tokens


for line in sys.stdin:
    library, file, texts = json.loads(line)
    answer = special_tokens(library, file) if texts is None else list(map(load(library, file), texts))
    print(json.dumps(answer), flush=True)
