"""What `doctor` says about a chat template."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardsmith.chat.encoder import ChatEncoder
from shardsmith.chat.setup import Chat, UnusableTemplate, find_chat
from shardsmith.config.groups import TokenizerConfig
from shardsmith.core.batch import Batch
from shardsmith.core.results import Symptom
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.special import Declarations, from_ids

Sample = list[tuple[str, bool]]
"""A conversation as the template renders it, in stretches that are trained or not."""

_CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 2}}}
_NUMBER = {"type": "integer", "description": "A term"}
_PARAMETERS = {"type": "object", "properties": {"a": _NUMBER, "b": _NUMBER}, "required": ["a", "b"]}
_QUESTION, _ANSWER = {"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}
_PLAIN = {
    "messages": [{"role": "user", "content": "Hi!"}, {"role": "assistant", "content": "Hello."}, _QUESTION, _ANSWER]
}
# Each kind of row, in the forms to try.
_FURTHER: dict[str, list[dict[str, Any]]] = {
    "reasoning": [
        {"messages": [_QUESTION, _ANSWER | {"reasoning_content": "Two and two."}]},
        {"messages": [_QUESTION, _ANSWER | {"content": "<think>\nTwo and two.\n</think>\n\n4"}]},
    ],
    "tools": [
        {
            "messages": [
                _QUESTION,
                {"role": "assistant", "content": "", "tool_calls": [_CALL]},
                {"role": "tool", "name": "add", "tool_call_id": _CALL["id"], "content": "The sum is 4."},
                _ANSWER,
            ],
            "tools": [
                {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": _PARAMETERS}}
            ],
        }
    ],
}


@dataclass
class Examination:
    chat: Chat | None = None
    symptoms: list[Symptom] = field(default_factory=list)
    sample: Sample = field(default_factory=list)
    further_samples: dict[str, Sample] = field(default_factory=dict)
    rejected_samples: dict[str, str] = field(default_factory=dict)


def examine(encoder: Encoder, claims: Declarations, config: TokenizerConfig) -> Examination:
    """Send a plain row, a row with reasoning and a row with a tool call through the template."""
    try:
        if (chat := find_chat(encoder, config)) is None:
            return Examination()
    except UnusableTemplate as error:
        return Examination(symptoms=[_unusable(error.fact, error.fix)])
    chat_encoder = ChatEncoder(chat, encoder)
    batch, fault = chat_encoder.encode_sample(_PLAIN)
    if fault:
        fact = f"The chat template ({chat.origin}) fails on a conversation of two turns: {fault}."
        return Examination(chat, [_unusable(fact, "Close every turn of the assistant with a stop token.")])
    result = Examination(chat, _symptoms(chat, encoder, claims, int(batch.ids[0])), _stretches(batch, encoder))
    for kind, rows in _FURTHER.items():
        for row in rows:
            batch, fault = chat_encoder.encode_sample(row)
            if not fault:
                result.further_samples[kind] = _stretches(batch, encoder)
                break
            result.rejected_samples.setdefault(kind, fault)
    return result


def _stretches(batch: Batch, encoder: Encoder) -> Sample:
    assert batch.mask is not None
    bounds = np.flatnonzero(np.diff(batch.mask, prepend=~batch.mask[0], append=~batch.mask[-1]))
    texts = encoder.vocabulary.decode_bytes(batch.ids, bounds).to_pylist()
    return [(text.decode(errors="replace"), bool(batch.mask[at])) for text, at in zip(texts, bounds, strict=False)]


def _unusable(fact: str, fix: str) -> Symptom:
    risk = "No loss mask can be proven with it, and a model trained on its turns may never stop."
    return Symptom(kind="template_unusable", severity="error", fact=fact, risk=risk, fix=fix)


def _symptoms(chat: Chat, encoder: Encoder, claims: Declarations, first: int) -> list[Symptom]:
    closer, special = chat.sentinels.ids[chat.delimiters.closer], encoder.spec.special
    configs = {"generation_config.json": claims.generation, "config.json": claims.model}
    stated = (from_ids(encoder.backend, config.get("eos_token_id"), origin) for origin, config in configs.items())
    stops = next(filter(None, stated), [special.eos])
    found = []
    if closer not in [token.id for token in stops]:
        closer_text = chat.sentinels.show(chat.delimiters.closer)
        fact = (
            f"A turn ends with {closer_text!r} = {closer}, but generation stops only on "
            f"{', '.join(repr(token.text) for token in stops)} ({stops[0].origin})."
        )
        risk = "The model will end its turn and be made to go on, inventing the user's next one."
        fix = f"Add {closer} to eos_token_id in generation_config.json."
        found.append(Symptom(kind="turn_end_not_a_stop", severity="error", fact=fact, risk=risk, fix=fix))
    if special.bos and first != special.bos.id:
        fact = f"The tokenizer adds BOS {special.bos.text!r} to text, but the template writes none."
        risk = "Conversations start otherwise than the documents that the model knows."
        fix = "Start the template with {{ bos_token }}."
        found.append(Symptom(kind="template_lacks_bos", severity="warning", fact=fact, risk=risk, fix=fix))
    return found
