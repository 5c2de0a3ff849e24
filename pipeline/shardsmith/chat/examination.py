"""What `doctor` says about a chat template."""

import numpy as np

from shardsmith.chat.encoding import ChatEncoder
from shardsmith.chat.setup import Chat, Unusable, find_chat
from shardsmith.options import Settings
from shardsmith.result import Symptom
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.special import Claims, from_ids


def examine(
    encoder: Encoder, claims: Claims, settings: Settings
) -> tuple[Chat | None, list[tuple[str, bool]], list[Symptom]]:
    """The template, a sample conversation in stretches that are trained or not, and the symptoms."""
    try:
        if (chat := find_chat(encoder, settings)) is None:
            return None, [], []
    except Unusable as error:
        return None, [], [_unusable(error.fact, error.fix)]
    batch, fault = ChatEncoder(chat, encoder).sample(turns=2)
    if fault or batch.mask is None:
        fact = f"The chat template ({chat.origin}) fails on a conversation of two turns: {fault}."
        return chat, [], [_unusable(fact, "Close every turn of the assistant with a stop token.")]
    bounds = np.flatnonzero(np.diff(batch.mask, prepend=~batch.mask[0], append=~batch.mask[-1]))
    texts = encoder.vocabulary.spell(batch.ids, bounds).to_pylist()
    sample = [(text.decode(errors="replace"), bool(batch.mask[at])) for text, at in zip(texts, bounds, strict=False)]
    return chat, sample, _symptoms(chat, encoder, claims, int(batch.ids[0]))


def _unusable(fact: str, fix: str) -> Symptom:
    risk = "No loss mask can be proven with it, and a model trained on its turns may never stop."
    return Symptom(kind="template_unusable", severity="error", fact=fact, risk=risk, fix=fix)


def _symptoms(chat: Chat, encoder: Encoder, claims: Claims, first: int) -> list[Symptom]:
    closer, special = chat.marks.ids[chat.style.closer], encoder.spec.special
    configs = {"generation_config.json": claims.generation, "config.json": claims.model}
    stated = (from_ids(encoder.backend, config.get("eos_token_id"), origin) for origin, config in configs.items())
    stops = next(filter(None, stated), [special.eos])
    found = []
    if closer not in [token.id for token in stops]:
        fact = (
            f"A turn ends with {chat.marks.show(chat.style.closer)!r} = {closer}, but generation stops only on "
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
