"""Describe what token rows leave ambiguous. `repair` stops on an ambiguity, and `verify` reports it."""

from shardsmith.core.recipe import TokenRows
from shardsmith.formats.base import ShardFault
from shardsmith.steps.conventions import Conventions
from shardsmith.steps.filler import FillerRun
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.special import is_chosen_by_user


def ambiguities(
    conventions: Conventions | None, encoder: Encoder, stated: TokenRows, even_slight: bool = False
) -> list[ShardFault]:
    def named(id: int) -> str:
        text = encoder.backend.id_to_token(id) if 0 <= id < encoder.backend.size else None
        return f"id {id} ({text!r})" if text else f"id {id}"

    if conventions is None:
        return []
    if filler := conventions.suspected_pad:
        cause = (
            f"its rows have no mask, and many {'start' if filler.left else 'end'} "
            f"with a run of {named(filler.id)}, which is no special token"
        )
        flags = f"--input-pad-id {filler.id}"
        remedy = f"If that is padding, add {flags}; if it is text, add --input-pad-id none."
        # The rows' real lengths and endings are not known until this is settled.
        return [ShardFault("padding_suspected", cause, remedy, flags=flags)]
    if conventions.filler:
        return [_doubt_run(conventions.filler, named(conventions.filler.id))]
    found = []
    spike, settled = conventions.spike, stated.windows is not None or stated.truncated_at
    if spike and spike.is_open and (spike.is_conclusive or even_slight) and not settled:
        cause = (
            f"a pile-up at one length: {spike.unclosed:,} of {spike.sample_rows:,} rows in a stretch have exactly "
            f"{spike.length:,} tokens and no EOS, so they were most likely cut there"
        )
        remedy = (
            f"An EOS would teach the model to stop mid-document. Add --windows if rows are windows of longer text, "
            f"--truncated-at {spike.length} if each row starts a document, or --no-windows if they are whole."
        )
        flags = "--windows" if spike.rows == spike.sample_rows else f"--truncated-at {spike.length}"
        found.append(ShardFault("pile_up", cause, remedy, flags=flags))
    eos = encoder.spec.special.eos
    if conventions.other_eos is not None and not is_chosen_by_user(eos):
        text = encoder.backend.id_to_token(conventions.other_eos)
        cause = f"its rows end in {named(conventions.other_eos)}, but the tokenizer's EOS is {named(eos.id)}"
        remedy = f"Add --eos {text!r} to keep that ending, or --eos {eos.text!r} to have EOS after it."
        found.append(ShardFault("other_eos", cause, remedy))
    return found


def _doubt_run(run: FillerRun, name: str) -> ShardFault:
    ids = f"a run of {run.length:,} times {name}" if run.length > 1 else f"{name} before it, as others have"
    if run.inside:
        cause = f"document {run.row:,} has {ids} in the middle of its text, so part of it seems to be overwritten"
        remedy = (
            "Restore the file, or tokenize the text again. To go on without that, add --input-pad-id none, "
            "and --noncanonical drop to reject what cannot be text."
        )
        return ShardFault("filler", cause, remedy, run.row)
    cause = f"document {run.row:,} has {ids}, which seems to be padding or filler, and no mask hides it"
    flags = f"--input-pad-id {run.id}"
    remedy = f"If that is padding, add {flags}; if it is text, add --input-pad-id none."
    return ShardFault("padding_suspected", cause, remedy, run.row, flags)
