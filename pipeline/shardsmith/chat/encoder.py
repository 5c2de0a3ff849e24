"""Turn conversations into checked ids and loss masks."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardsmith.chat.masking import mask_turns
from shardsmith.chat.rendering import Renderer
from shardsmith.chat.spec import Chat
from shardsmith.chat.stored import turn_rules
from shardsmith.core.batch import Batch
from shardsmith.core.columns import CHAT, EXAMPLE
from shardsmith.core.ledger import Ledger
from shardsmith.steps import tokens
from shardsmith.steps.roundtrip import check_roundtrip
from shardsmith.steps.text import drop_unparsed, validate_text
from shardsmith.steps.turns import check_turns
from shardsmith.tokenizer.encoder import Encoder


class Limits(NamedTuple):
    max_length: int | None = None
    max_document_bytes: int = 1 << 30
    max_unknown_share: float = 1.0


class ChatEncoder:
    """Renders, encodes and masks conversations with one template."""

    def __init__(self, chat: Chat, encoder: Encoder) -> None:
        self.chat, self._text_encoder = chat, encoder
        self._renderer = Renderer(chat)
        self._encoder = encoder.renamed(chat.sentinels.names, for_chat=True)
        self._rules = turn_rules(encoder, chat, as_sentinels=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatEncoder, (self.chat, self._text_encoder)

    def encode(self, rows: Batch, limits: Limits, ledger: Ledger) -> Batch:
        encoder, vocabulary, roles = self._encoder, self._encoder.vocabulary, self._text_encoder.roles
        adds_bos = self.chat.recipe.adds_bos
        batch, spans = self._renderer.render(drop_unparsed(rows, ledger), ledger)
        ledger.spelling = self.chat.sentinels.show
        batch = validate_text(batch, limits.max_document_bytes, ledger)
        batch = encoder.encode(batch, ledger)
        batch = tokens.check_range(batch, vocabulary.size, vocabulary.gaps, ledger)
        batch = check_roundtrip(batch, encoder.backend, vocabulary, limits.max_unknown_share, ledger)
        batch = mask_turns(batch, spans, self.chat, encoder, limits.max_length and limits.max_length - adds_bos, ledger)
        batch = batch.with_column(CHAT, np.ones(len(batch), bool))
        return self._verify(tokens.add_bos_eos(batch, roles.opener, roles.eos, ledger, adds_bos), ledger)

    def _verify(self, batch: Batch, ledger: Ledger) -> Batch:
        """Run the check of `verify` on one row of each trace, and on all rows if one of those fails."""
        if self.chat.recipe.train_on == "all":
            return batch
        examples, vocabulary = batch.filter(batch.flags(EXAMPLE)), self._encoder.vocabulary
        if len(check_turns(examples, self._rules, vocabulary, Ledger(), is_ours=True)) == len(examples):
            return batch
        return check_turns(batch, self._rules, vocabulary, ledger, is_ours=True)

    def encode_sample(self, row: dict[str, Any]) -> tuple[Batch, str | None]:
        """Encode a made-up row exactly like a real one. Also return why it was rejected, if it was."""
        chat, ledger = pa.array([msgspec.json.encode(row)], pa.large_binary()), Ledger()
        rows = pa.record_batch({"chat": chat, "source": ["a made-up sample"], "row": [0]})
        batch = self.encode(Batch.of_rows(rows), Limits(), ledger)
        rejects = ledger.settle().rejects
        return batch, rejects["detail"][0].as_py() if rejects else None
