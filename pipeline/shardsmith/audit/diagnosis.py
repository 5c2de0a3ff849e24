"""`doctor`: describe a tokenizer and its chat template, and find what in them can go wrong in training."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardsmith.chat.encoder import ChatEncoder
from shardsmith.chat.setup import UnusableTemplate, find_chat
from shardsmith.chat.spec import Chat
from shardsmith.config.groups import TokenizerConfig
from shardsmith.core.batch import Batch
from shardsmith.core.errors import ConfigError
from shardsmith.core.results import Diagnosis, SpecialTokens, Symptom
from shardsmith.formats.base import id_bits
from shardsmith.tokenizer import special, symptoms
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.failures import LibraryError
from shardsmith.tokenizer.files import model_config
from shardsmith.tokenizer.loading import OpenedTokenizer, encoder_for, open_tokenizer
from shardsmith.tokenizer.special import Declarations, from_ids

_ORDER = ("error", "warning", "note")
_Sample = list[tuple[str, bool]]
"""A conversation as the template renders it, in stretches that are trained or not."""

_CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 2}}}
_NUMBER = {"type": "integer", "description": "A term"}
_PARAMETERS = {"type": "object", "properties": {"a": _NUMBER, "b": _NUMBER}, "required": ["a", "b"]}
_QUESTION, _ANSWER = {"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}
_GREETING = [{"role": "user", "content": "Hi!"}, {"role": "assistant", "content": "Hello."}]
_TOOL = {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": _PARAMETERS}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "add", "tool_call_id": _CALL["id"], "content": "The sum is 4."}
# Each further kind of row has one or more forms, which are tried in order.
_FURTHER: dict[str, list[dict[str, Any]]] = {
    "reasoning": [
        {"messages": [_QUESTION, _ANSWER | {"reasoning_content": "Two and two."}]},
        {"messages": [_QUESTION, _ANSWER | {"content": "<think>\nTwo and two.\n</think>\n\n4"}]},
    ],
    "tools": [{"messages": [_QUESTION, _CALLING, _RESULT, _ANSWER], "tools": [_TOOL]}],
}


@dataclass
class _TemplateReport:
    """What `doctor` says about a chat template, with the made-up rows that it shows."""

    chat: Chat | None = None
    symptoms: list[Symptom] = field(default_factory=list)
    sample: _Sample = field(default_factory=list)
    further_samples: dict[str, _Sample] = field(default_factory=dict)
    rejected_samples: dict[str, str] = field(default_factory=dict)


def doctor(config: TokenizerConfig) -> Diagnosis:
    opened = open_tokenizer(config.tokenizer, [], for_bulk=False)
    try:
        return _diagnose(opened, config)
    except LibraryError as error:
        raise ConfigError(
            f"The tokenizer {opened.name} fails on a test text: {error}. Correct the file, or download it again."
        ) from None


def _diagnose(opened: OpenedTokenizer, config: TokenizerConfig) -> Diagnosis:
    backend, claims = opened.backend, opened.claims
    vocabulary = backend.build_vocabulary()
    declared = {role: special.stated(backend, claims, role) for role in ("bos", "eos", "pad")}
    tokens, found = _resolve(opened, config)
    found += symptoms.check_files(opened, declared)
    if tokens:
        found += symptoms.check_roles(opened, tokens, declared)
    dropped = symptoms.dropped_bytes(backend, vocabulary)
    found += symptoms.check_vocabulary(opened, vocabulary, dropped)

    examined = _TemplateReport()
    if tokens:
        examined = _examine_template(encoder_for(opened, tokens, []), claims, config)
        # The template itself says more than the names of tokens do.
        found = [symptom for symptom in found if not (examined.chat and symptom.kind == "turn_end_differs")]
        found += examined.symptoms

    path = config.model_config
    expected = model_config.read_model(path) if path else model_config.model_of(claims.model, "config.json")
    if expected:
        found += model_config.too_few_rows(expected, backend.size - 1, "The tokenizer's", backend.size)
    if path and expected and tokens:
        found += model_config.other_tokens(expected, backend, tokens.bos, tokens.eos, None)
    return Diagnosis(
        ok=all(symptom.severity != "error" for symptom in found),
        tokenizer=opened.name,
        model=backend.kind,
        bos=tokens.bos if tokens else None,
        eos=tokens.eos if tokens else None,
        pad=tokens.pad if tokens else None,
        declared=declared,
        base_vocabulary=backend.base_size,
        with_added_tokens=vocabulary.size - len(vocabulary.gaps),
        vocabulary_size=vocabulary.size,
        embedding_rows=expected.rows if expected else None,
        suggested_rows=model_config.suggested_rows(vocabulary.size),
        gaps=len(vocabulary.gaps),
        id_bits=id_bits(vocabulary.size),
        dropped_bytes=dropped,
        chat_template=examined.chat.origin if examined.chat else None,
        sample=examined.sample,
        further_samples=examined.further_samples,
        rejected_samples=examined.rejected_samples,
        findings=sorted(found, key=lambda symptom: _ORDER.index(symptom.severity)),
    )


def _resolve(opened: OpenedTokenizer, config: TokenizerConfig) -> tuple[SpecialTokens | None, list[Symptom]]:
    """Choose BOS, EOS and pad. A doubt that would stop `run` becomes a finding, but a wrong option still raises."""
    try:
        return special.resolve(opened.backend, opened.claims, config), []
    except special.UndecidedToken as error:
        risk = "Data and model may end up with different tokens for it, and then generation never stops."
        return None, [Symptom(kind="token_unsettled", severity="error", fact=error.fact, risk=risk, fix=error.fix)]


def _examine_template(encoder: Encoder, claims: Declarations, config: TokenizerConfig) -> _TemplateReport:
    """Send a plain row, a row with reasoning and a row with a tool call through the template."""
    try:
        if (chat := find_chat(encoder, config)) is None:
            return _TemplateReport()
    except UnusableTemplate as error:
        return _TemplateReport(symptoms=[_unusable(error.fact, error.fix)])
    chat_encoder = ChatEncoder(chat, encoder)
    batch, fault = chat_encoder.encode_sample({"messages": [*_GREETING, _QUESTION, _ANSWER]})
    if fault:
        fact = f"The chat template ({chat.origin}) fails on a conversation of two turns: {fault}."
        return _TemplateReport(chat, [_unusable(fact, "Close every turn of the assistant with a stop token.")])
    result = _TemplateReport(
        chat, _check_ends(chat, encoder, claims, int(batch.ids[0])), _decode_sample(batch, encoder)
    )
    for kind, rows in _FURTHER.items():
        for row in rows:
            batch, fault = chat_encoder.encode_sample(row)
            if not fault:
                result.further_samples[kind] = _decode_sample(batch, encoder)
                break
            result.rejected_samples.setdefault(kind, fault)
    return result


def _decode_sample(batch: Batch, encoder: Encoder) -> _Sample:
    assert batch.mask is not None
    bounds = np.flatnonzero(np.diff(batch.mask, prepend=~batch.mask[0], append=~batch.mask[-1]))
    texts = encoder.vocabulary.decode_bytes(batch.ids, bounds).to_pylist()
    return [(text.decode(errors="replace"), bool(batch.mask[at])) for text, at in zip(texts, bounds, strict=False)]


def _unusable(fact: str, fix: str) -> Symptom:
    risk = "No loss mask can be proven with it, and a model trained on its turns may never stop."
    return Symptom(kind="template_unusable", severity="error", fact=fact, risk=risk, fix=fix)


def _check_ends(chat: Chat, encoder: Encoder, claims: Declarations, first: int) -> list[Symptom]:
    closer, roles = chat.sentinels.ids[chat.delimiters.closer], encoder.spec.special
    configs = {"generation_config.json": claims.generation, "config.json": claims.model}
    stated = (from_ids(encoder.backend, config.get("eos_token_id"), origin) for origin, config in configs.items())
    stops = next(filter(None, stated), [roles.eos])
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
    if roles.bos and first != roles.bos.id:
        fact = f"The tokenizer adds BOS {roles.bos.text!r} to text, but the template writes none."
        risk = "Conversations start otherwise than the documents that the model knows."
        fix = "Start the template with {{ bos_token }}."
        found.append(Symptom(kind="template_lacks_bos", severity="warning", fact=fact, risk=risk, fix=fix))
    return found
