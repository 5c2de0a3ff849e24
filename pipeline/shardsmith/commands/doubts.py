"""What token rows leave open, in words: `repair` stops on these, and `verify` reports them."""

from shardsmith.formats.base import ShardFault
from shardsmith.options import Settings
from shardsmith.rules.survey import Habits
from shardsmith.tokenizer.encoder import Encoder

# Short rows of one length may be so by design. No trainer cuts its windows shorter than this.
_SHORTEST_WINDOW = 128


def doubts(habits: Habits, encoder: Encoder, settings: Settings, shortest: int = _SHORTEST_WINDOW) -> list[ShardFault]:
    def named(id: int) -> str:
        text = encoder.backend.id_to_token(id)
        return f"id {id} ({text!r})" if text else f"id {id}"

    found = []
    if filler := habits.filler:
        cause = (
            f"its rows have one length and no mask, and many {'start' if filler.left else 'end'} "
            f"with a run of {named(filler.id)}, which is no special token"
        )
        flags = f"--input-pad-id {filler.id}"
        remedy = f"If that is padding, add {flags}; if it is text, add --input-pad-id none."
        # The rows' real lengths and endings are not known until this is settled.
        return [ShardFault("padding_suspected", cause, remedy, flags=flags)]
    pile, settled = habits.pile_up, settings["windows"] is not None or settings["truncated_at"]
    if pile and 2 * pile.unclosed > pile.rows and pile.length >= shortest and not settled:
        cause = (
            f"a pile-up at one length: {pile.unclosed:,} of its first {pile.of:,} rows have exactly "
            f"{pile.length:,} tokens and no EOS, so they were most likely cut there"
        )
        remedy = (
            f"An EOS would teach the model to stop mid-document. Add --windows if rows are windows of longer text, "
            f"--truncated-at {pile.length} if each row starts a document, or --no-windows if they are whole."
        )
        found.append(ShardFault("pile_up", cause, remedy, flags="--windows"))
    if habits.ending is not None and settings["eos"] is None:
        text, eos = encoder.backend.id_to_token(habits.ending), encoder.spec.special.eos
        cause = f"its rows end in {named(habits.ending)}, but the tokenizer's EOS is {named(eos.id)}"
        remedy = f"Add --eos {text!r} to keep that ending, or --eos {eos.text!r} to have EOS after it."
        found.append(ShardFault("other_eos", cause, remedy))
    return found
