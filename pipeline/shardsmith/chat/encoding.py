"""From conversations to proven ids and loss masks."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardsmith.batch import CHAT, Batch
from shardsmith.chat.masking import train_turns
from shardsmith.chat.rendering import Renderer
from shardsmith.chat.setup import Chat
from shardsmith.ledger import Ledger
from shardsmith.rules import tokens
from shardsmith.rules.roundtrip import check_roundtrip
from shardsmith.rules.text import drop_unparsed, screen
from shardsmith.tokenizer.encoder import Encoder

_SAMPLE = ("Hi!", "Hello.", "2+2?", "4")


class Limits(NamedTuple):
    max_length: int | None = None
    max_document_bytes: int = 1 << 30
    max_unknown_share: float = 1.0


class ChatEncoder:
    def __init__(self, chat: Chat, encoder: Encoder) -> None:
        self.chat, self._encoder = chat, encoder
        self._renderer = Renderer(chat.template, chat.marks, chat.style)
        self._marked = encoder.renamed(chat.marks.names)
        self._marks = np.array(sorted(chat.tokens.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatEncoder, (self.chat, self._encoder)

    def documents(self, rows: Batch, limits: Limits, ledger: Ledger) -> Batch:
        encoder, vocabulary, roles = self._marked, self._marked.vocabulary, self._encoder.roles
        batch, spans = self._renderer.render(drop_unparsed(rows, ledger))
        ledger.spelling = self.chat.marks.show
        batch = screen(batch, limits.max_document_bytes, ledger)
        spelled = batch.rows.select(["row", "spells_special"])
        batch = encoder.encode(batch, ledger)
        batch = tokens.check_range(batch, vocabulary.size, vocabulary.gaps, ledger)
        batch = check_roundtrip(batch, encoder.backend, vocabulary, limits.max_unknown_share, ledger)
        rules = self.chat.recipe.train_on, limits.max_length and limits.max_length - self.chat.recipe.adds_bos
        batch = train_turns(batch, spans, self._marks, encoder, *rules, ledger)
        batch = batch.with_column(CHAT, np.ones(len(batch), bool))
        batch = tokens.frame(batch, roles.opener, roles.eos, ledger, self.chat.recipe.adds_bos)
        kept = np.isin(batch.rows["row"].to_numpy(), spelled.filter(spelled["spells_special"])["row"].to_numpy())
        ledger.repaired(batch, "special_kept_as_text", kept)
        return batch

    def sample(self, turns: int) -> tuple[Batch, str | None]:
        """A made-up conversation through the real flow, and why it was rejected, if it was."""
        messages = [
            {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(_SAMPLE[: 2 * turns])
        ]
        rows = {"chat": pa.array([msgspec.json.encode({"messages": messages})], pa.large_binary())}
        ledger = Ledger()
        batch = self.documents(Batch.of_rows(pa.record_batch(rows | {"source": [""], "row": [0]})), Limits(), ledger)
        rejects = ledger.settle().rejects
        return batch, rejects["detail"][0].as_py() if rejects else None
