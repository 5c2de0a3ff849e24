"""The columns of `Batch.rows`, declared once. There are three sorts.

- A **stored** column is one that shards hold, with the type that `STORED` gives it.
- A **transient** column passes from one step to another, and is never stored.
- Any other column is the user's **metadata**. Every stage carries it without knowing what it is.
"""

import pyarrow as pa

STARTS, ENDS = "starts_document", "ends_document"
"""These are false where a row was cut from a longer document. Steps leave a cut edge alone."""
CHAT = "is_chat"
"""True for a conversation, whose template decides its BOS and EOS."""
SEQ_LENGTHS = "seq_lengths"
"""In a packed row, the length of each piece, and then that of the padding if there is any."""
MIX_SOURCE = "mix_source"
"""In a mixture, the number of the source that the document was drawn from."""
REPEAT = "mix_repeat"
"""In a mixture, how often the source has given this document before. It is 0 for the first copy."""
PHASE = "mix_phase"
"""In a mixture, the name of the phase that a document is read in. Its shard tells that, so it is not stored."""

WINDOW = "mix_window"
"""In the spills of a mixture, the window of the shuffle that a copy of a document is bound for."""

PROVENANCE = pa.schema(
    {
        "origin": pa.int32(),  # The number of the output that `pack` took the document from.
        "source": pa.string(),
        "row": pa.int64(),
        "id": pa.string(),
        "piece": pa.int32(),  # The number of this piece of a document that was split.
        STARTS: pa.bool_(),
        ENDS: pa.bool_(),
        "exact": pa.bool_(),  # Whether the ids decode to the very text. Null if there was no text.
        CHAT: pa.bool_(),
        MIX_SOURCE: pa.int32(),
        REPEAT: pa.int32(),
    }
)
"""What a shard may say about each piece of a document, in stored order. A packed row has a list of each."""

TAR_MEMBER, TAR_ROW = "tar_member", "tar_row"
"""Metadata of a document from a tar archive: the member that holds it, and its row in that member."""

IGNORED_LABEL = -100
LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask")
PER_TOKEN = ("attention_mask", "labels", *LOSS_MASKS)
"""Lists with an item for each of the `input_ids`. In a batch, they have become its `mask` and its `attention`."""

STORED = frozenset([*PROVENANCE.names, "input_ids", *PER_TOKEN, SEQ_LENGTHS, "tokens"])

LINE_BYTES, LINE_ROWS = "line_bytes", "line_rows"
"""For a line that its reader rejects: the size of the line, and how many rows it stands for."""
PADDING = "padding"
"""For a packed row of a flat shard: how many of its last ids are padding."""
BEFORE_FILLER = "before_filler"
"""True for the last document of a file if the reader has left out filler after it."""
MAY_GO_ON = "text_may_go_on"
"""True for a row that may have been truncated, so that its text can be longer than its ids."""
OWN_EOS, OWN_TRAILER = "opens_with_own_eos", "ends_with_own_token"
"""True for a conversation whose template writes EOS first, or a special token after EOS. Neither is padding."""
PADDED_AS_WANTED = "padded_as_wanted"
"""True for a row that came with the padding that it will be given again, which is then no repair."""
EXAMPLE = "is_example"
"""True for the first conversation of each shape in a batch, and for each that has no shape."""
ROUNDTRIP_PROOF = "roundtrip_proof"
"""What the word cache has proven of a row's ids. The round trip reads this column, and removes it."""
MEETS_WHERE = "meets_where"
"""Whether the condition of --where is true for the row. The reader sets this column, and the filter reads it."""

TRANSIENT = frozenset(
    [
        "text",  # The text to encode, or to compare with the ids.
        "chat",  # The parts of a conversation, before they are rendered.
        "reason",  # Why the reader rejects a row,
        "detail",  # and the sentence that explains the reason.
        "end",  # The token at which an index says that the document ends.
        "spells_special",  # Whether the text spells a special token, which is kept as text.
        "opened",  # Whether the row had a BOS before its tokenizer was changed.
        "sequence",  # In a shard of ours, the stored row that holds the piece,
        "offset",  # the token at which the piece starts,
        "document",  # and a number that the pieces of one document share.
        *(LINE_BYTES, LINE_ROWS, PADDING, BEFORE_FILLER, MAY_GO_ON, OWN_EOS, OWN_TRAILER),
        *(PADDED_AS_WANTED, EXAMPLE, PHASE, WINDOW, ROUNDTRIP_PROOF, MEETS_WHERE),
    ]
)


def is_metadata(name: str) -> bool:
    return name not in STORED and name not in TRANSIENT


def without_transient(rows: pa.RecordBatch) -> pa.RecordBatch:
    return rows.select([name for name in rows.schema.names if name not in TRANSIENT])
