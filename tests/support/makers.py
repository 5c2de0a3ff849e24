"""Tokenizer files as their makers publish them, small SentencePiece models, and the makers' libraries as oracles."""

import functools
import io
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import sentencepiece

from tests.support import MATERIAL, ORACLE_PYTHON, ROOT, documents

RAW = MATERIAL / "raw"
MISTRAL = RAW / "mistral/tokenizer.model"
HARD_TEXTS = [
    *documents(40),
    *(f"{start}{' ' * count}{end}" for count in (1, 2, 3, 15, 16, 17, 33) for start, end in (("", "a"), ("a", "\n"))),
    *("a▁b ▁▁ c▁", "▁", "ends in spaces   ", "\ttab", "a\x00b\x7f\ufeff\ufffd", "𝔘𐍈 rare 龘", "see <0x41> there"),
    *("a </s> b <s> c <unk> d", "a <|endoftext|> b <|end_of_text|> c", "a [INST] b [REFERENCE_DOC_1] c"),
]


@contextmanager
def makers_oracle():
    """Yield a function that takes a library, a file and texts. With None as the texts, it lists the special tokens."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / ".cache/makers")])}
    command = [ORACLE_PYTHON, ROOT / "tests/support/oracle/makers.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:

        def ask(library, file, texts):
            print(json.dumps([library, str(file), texts]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def sentencepiece_ids(file, texts, *, framed=True):
    processor = sentencepiece.SentencePieceProcessor(model_file=str(file))
    return processor.encode(texts, add_bos=framed and processor.bos_id() >= 0, add_eos=framed, num_threads=1)


@functools.cache
def _train(settings):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 420, "byte_fallback": True, "hard_vocab_limit": False}
    options |= {"num_threads": 1, "minloglevel": 2} | json.loads(settings)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(documents(200)), model_writer=model, **options)
    return model.getvalue()


LIKE_LLAMA = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def trained(folder, **settings):
    """Train a small model with these options of sentencepiece's trainer, and return its file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(_train(json.dumps(settings)))
    return folder / "tokenizer.model"


def beside(source, folder, **configs):
    """Copy a folder of `RAW`, unless `source` is None, and write JSON files into it, such as `config={...}`."""
    if source:
        shutil.copytree(RAW / source, folder)
    for name, content in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
