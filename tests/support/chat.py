"""Chat templates in the common styles, tokenizers that have their tokens, and made-up conversations."""

import itertools
import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import MATERIAL, added_token, edited, rows

# The markers are for transformers, which cannot find the assistant's text without them.
CHATML = """
{%- if tools %}{{ '<|im_start|>system\\nTools: ' + (tools | tojson) + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\\n' }}
  {%- if m.role == 'assistant' %}
    {%- generation %}
      {{- m.content or '' }}
      {%- for call in m.tool_calls or [] %}{{ '<call>' + (call.function | tojson) + '</call>' }}{% endfor %}
      {{- '<|im_end|>' }}
    {%- endgeneration %}
  {%- else %}{{ m.content + '<|im_end|>' }}{% endif %}
  {{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

LLAMA = """
{{- bos_token }}
{%- for m in messages %}
  {{- '<|start_header_id|>' ~ m['role'] ~ '<|end_header_id|>\\n\\n' }}
  {%- set closed = m['content'] | trim + '<|eot_id|>' %}
  {%- if m['role'] == 'assistant' %}{% generation %}{{ closed }}{% endgeneration %}{% else %}{{ closed }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"""

INST = """
{%- set lead = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
  {%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must alternate') }}{% endif %}
  {%- if m.role == 'user' %}{{ '[INST] ' + ((lead if loop.first else '') + m.content).strip() + ' [/INST]' }}
  {%- else %}{% generation %}{{ ' ' + m.content.strip() + eos_token }}{% endgeneration %}{% endif %}
{%- endfor %}"""

GEMMA = """
{%- macro said(content) %}
  {%- if content is string %}{{ content | trim }}
  {%- else %}{{ content | map(attribute='text') | map('trim') | join(' ') }}{% endif %}
{%- endmacro %}
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {{- '<start_of_turn>model\\n' }}{% generation %}{{ said(m.content) }}<end_of_turn>{% endgeneration %}
  {%- else %}{{ '<start_of_turn>user\\n' + said(m.content) }}<end_of_turn>{% endif %}
  {{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"""

FORGETFUL = """
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\\n' }}
  {%- if m.role != 'assistant' %}{{ m.content }}<|im_end|>
  {%- else %}{% generation %}
    {%- if loop.last %}
      {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
    {%- else %}{{ m.content.split('</think>')[-1].lstrip('\\n') }}{% endif %}<|im_end|>
  {%- endgeneration %}{% endif %}
  {{- '\\n' }}
{%- endfor %}"""

SMOL = MATERIAL / "smollm-instruct"


def unmarked(template):
    return re.sub(r"\{%(-?) (end)?generation %\}", r"{%\1 if false %}{% endif %}", template)


def llama_instruct(folder):
    def rename(spec):
        names = {128006: "<|start_header_id|>", 128007: "<|end_header_id|>"}
        for token in spec["added_tokens"]:
            token["content"] = names.get(token["id"], token["content"])

    return edited("llama3", edited("llama3", folder, edit=rename), "tokenizer_config.json", chat_template=LLAMA)


def gemma_like(folder):
    tokens = [added_token("<start_of_turn>", 32000), added_token("<end_of_turn>", 32001)]
    return edited("mistral", folder, edit=lambda spec: spec["added_tokens"].extend(tokens))


def talk(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


PIECES = [
    "yes",
    "No.",
    "42",
    " ",
    "  ",
    "\n",
    "\n\n",
    "café",
    "cafe\u0301",
    "日本語",
    "😀",
    "x = 1;",
    "\u00a0",
    "{{ a }}",
]


def conversations(count, seed=0, pieces=PIECES):
    seeded = random.Random(seed)

    def text():
        parts = seeded.choices(pieces, k=seeded.randint(0, 6))
        parts.insert(seeded.randint(0, len(parts)), seeded.choice(["a", "Word", "7"]))
        return "".join(parts)

    made = []
    for _ in range(count):
        system = [{"role": "system", "content": seeded.choice([text(), ""])}] * (seeded.random() < 0.3)
        made.append(system + talk(*(text() for _ in range(seeded.choice([2, 2, 3, 4, 6, 12])))))
    return made


def write_chat(path, messages, column="messages", **columns):
    """Write conversations as JSON Lines or Parquet, as the path's suffix says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = {column: messages, **columns}
    if path.suffix == ".jsonl":
        lines = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    else:
        pq.write_table(pa.table(columns), path)
    return path


def ids_and_masks(output):
    assert all(
        label in (id, -100) for row in rows(output) for id, label in zip(row["input_ids"], row["labels"], strict=True)
    )
    return [{"ids": row["input_ids"], "mask": [int(label != -100) for label in row["labels"]]} for row in rows(output)]


def trained_texts(trainers, tokenizer, output):
    """Decode the trained spans of each row with the oracle's `tokenizers`."""
    spans = [
        [list(span) for trained, span in itertools.groupby(row["labels"], lambda label: label != -100) if trained]
        for row in rows(output)
    ]
    return [trainers.decode(tokenizer=tokenizer, sequences=each) for each in spans]
