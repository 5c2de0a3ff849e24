"""Write the stored outputs in format-1/ with a released shardsmith.

    unshare --map-root-user --mount python tests/golden/write.py RELEASE/.venv/bin/shardsmith

The files in format-1/ were written once, by commit 29272c9. Never write them again with later code: they stand for
the outputs that users already have. For a later release, change NAME and add a folder.

An output records absolute paths. The script therefore mounts an empty file system on /srv, in the private mount
namespace that `unshare` gives it, and works in /srv/golden.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

NAME = "format-1"
WORK = Path("/srv/golden")
# A file's modification time is part of its fingerprint, and git does not keep it. The tests set this time again.
MODIFIED = 1_700_000_000

SPECIAL = ["<s>", "</s>", "<pad>", "<|user|>", "<|assistant|>", "<|system|>"]
BOS, EOS, PAD = 0, 1, 2
MERGES = [("h", "e"), ("Ġ", "t"), ("Ġt", "he"), ("i", "n"), ("e", "r"), ("Ġ", "a")]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '<|' + message['role'] + '|>' + message['content'] + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

LINES = [
    '{"id": "a0", "text": "The river runs past the mill."}',
    '{"id": "a1", "text": "Rain in the north."}',
    '{"id": "a2", "text": ""}',
    '{"id": "a3", "text": "cut off',
    '{"id": "a4", "text": "A naïve café, 日本語 and 😀."}',
    '{"id": "a5", "text": "It spells </s> as text."}',
]
TABLE = [
    "Hello",
    "One line.\nAnother line.",
    "A longer document, which has to be split because it does not fit in a single row of the shard.",
    "the end",
]
CONVERSATIONS = [
    [("user", "Hi"), ("assistant", "Hello there.")],
    [("system", "Be brief."), ("user", "Rain?"), ("assistant", "Yes."), ("user", "Where?"), ("assistant", "North.")],
]

RUNS = [
    "run inputs/text -o outputs/parquet -t tokenizers/tiny",
    "run inputs/text -o outputs/megatron -t tokenizers/tiny --format megatron",
    "run inputs/text -o outputs/datatrove -t tokenizers/tiny --format datatrove",
    "run inputs/text -o outputs/olmo -t tokenizers/tiny --format olmo",
    "run inputs/text -o outputs/llmc -t tokenizers/tiny --format llmc",
    "run inputs/text -o outputs/split -t tokenizers/tiny --max-length 16",
    "run inputs/text -o outputs/padded -t tokenizers/tiny --pad-to 32",
    "run inputs/chat -o outputs/chat -t tokenizers/tiny",
    "repair inputs/ids -o outputs/repaired -t tokenizers/tiny",
    "repair outputs/parquet -o outputs/converted -t tokenizers/tiny --format megatron",
    "migrate outputs/parquet -o outputs/migrated -t tokenizers/grown",
    "pack outputs/megatron -o outputs/shuffled --seed 1 --shard-tokens 80 --val-fraction 0.3",
    "pack outputs/parquet outputs/chat -o outputs/packed --seq-len 32 --shard-tokens 100 --val-fraction 0.3",
    "pack outputs/olmo -o outputs/concatenated --seq-len 32 --shard-tokens 120 --strategy concatenate",
]


def byte_characters():
    """Return the character with which byte-level BPE spells each byte."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def write_tokenizer(folder, merges):
    tokens = [*SPECIAL, *byte_characters(), *(left + right for left, right in merges)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    opened = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": text, "special": True, **flags} for id, text in enumerate(SPECIAL)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": opened,
            "pair": [*opened, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges},
    }
    folder.mkdir(parents=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, separators=(",", ":"), ensure_ascii=False))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def write_inputs(folder):
    for name in "text", "chat", "ids":
        (folder / name).mkdir(parents=True)
    (folder / "text/a.jsonl").write_text("".join(f"{line}\n" for line in LINES))
    pq.write_table(pa.table({"text": TABLE}), folder / "text/b.parquet")
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns]} for turns in CONVERSATIONS]
    (folder / "chat/talk.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    def ids(text):
        """No merge applies to these texts, so each byte is one token."""
        return [len(SPECIAL) + byte for byte in text.encode()]

    faulty = [
        [BOS, *ids("Sound."), EOS],
        [BOS, *ids("No EOS.")],
        [BOS, *ids("Two of EOS."), EOS, EOS],
        [BOS, 60_000, EOS],
        [BOS, *ids("Also sound."), EOS],
    ]
    pq.write_table(pa.table({"input_ids": faulty}), folder / "ids/rows.parquet")


def call(program, command, expected_code=0):
    for path in WORK.rglob("*"):
        os.utime(path, (MODIFIED, MODIFIED))
    code = subprocess.run([program, *command.split()], cwd=WORK).returncode
    if code != expected_code:
        sys.exit(f"`{command}` exited {code}")


def write_unfinished(program):
    """The run finishes a.jsonl, and then fails because b.parquet is cut short."""
    table = WORK / "inputs/text/b.parquet"
    whole = table.read_bytes()
    table.write_bytes(whole[:100])
    call(program, "run inputs/text -o outputs/unfinished -t tokenizers/tiny", expected_code=1)
    table.write_bytes(whole)


def main(program):
    target = Path(__file__).resolve().parent / NAME
    if target.exists():
        sys.exit(f"{target} exists, and stored outputs are never written again.")
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", WORK.parent], check=True)
    write_tokenizer(WORK / "tokenizers/tiny", MERGES)
    write_tokenizer(WORK / "tokenizers/grown", [*MERGES, ("l", "l")])
    write_inputs(WORK / "inputs")
    for command in RUNS:
        call(program, command)
    write_unfinished(program)
    shutil.copytree(WORK, target)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
