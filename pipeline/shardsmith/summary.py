"""A run's result in words."""

from shardsmith.errors import some_of, tally
from shardsmith.result import Result, Token


def printable(text: str) -> str:
    """File names and tokens are users' text, and must not steer a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def summarize(result: Result) -> str:
    special = result.special_tokens
    lines = [
        ("tokenizer", result.tokenizer),
        ("BOS", _token(special.bos) if special.bos else "none"),
        ("EOS", _token(special.eos)),
        ("pad", _token(special.pad)),
        ("input", f"{result.files:,} file(s); text column {some_of(map(repr, result.text_columns))}"),
    ]
    if result.ignored_files:
        lines.append(("not data", some_of(result.ignored_files, 3)))
    if estimate := result.estimate:
        heading = f"Dry run for {result.output}; nothing was written"
        lines += [
            ("finished", f"{result.shards_skipped:,} shard(s), {result.tokens:,} tokens"),
            ("to do", f"{estimate.units:,} unit(s), {_size(estimate.input_bytes)} of input, on {result.executor}"),
            (
                "estimate",
                f"{estimate.rows:,} rows, {estimate.tokens:,} tokens, {_size(estimate.shard_bytes)} of shards",
            ),
            ("rejects", f"about {tally(estimate.rejects)}" if estimate.rejects else "none in the sample"),
        ]
    else:
        heading = f"{'Complete' if result.complete else 'Not complete'}: {result.output}"
        lines += _work(result)
    lines += [("note", note) for note in result.notes]
    return "\n".join([heading, *(f"  {name:<10} {text}" for name, text in lines)])


def _work(result: Result) -> list[tuple[str, str]]:
    kept = f"{result.kept:,} of {result.rows:,} rows"
    if result.normalized:
        kept += f"; {result.normalized:,} came back only as the tokenizer normalizes them"
    tokens = f"{result.tokens:,}" + (f", of which {result.unknown_tokens:,} unknown" if result.unknown_tokens else "")
    time = f"{result.seconds:.1f} s"
    if result.tokens_written:
        time += f" on {result.executor}, {result.tokens_written / result.seconds:,.0f} tokens/s"
    return [
        ("kept", kept),
        ("rejected", tally(result.rejects)),
        ("repairs", tally(result.repairs)),
        ("tokens", tokens),
        ("shards", f"{result.shards_written:,} written, {result.shards_skipped:,} skipped"),
        ("time", time),
    ]


def _token(token: Token) -> str:
    return f"{token.text!r} = {token.id}, from {token.origin}"


def _size(size: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
