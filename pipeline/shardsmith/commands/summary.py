"""Each command's result in words."""

import textwrap
from collections import Counter

from humanize import naturalsize

from shardsmith.commands.mixture_table import describe_left_out, describe_mixture, only_excludes
from shardsmith.core.errors import printable, some_of, tally
from shardsmith.core.results import (
    Comparison,
    Decontamination,
    Deduplication,
    Diagnosis,
    Leak,
    Migration,
    Packing,
    Result,
    SpecialTokens,
    Token,
    Verification,
)

_MOST_FINDINGS = 20
_MOST_BENCHMARKS = 20
_WIDTH = 118
_PROMPT_CHARACTERS = 40
# The manifest counts these among the repairs, but they happen to healthy text.
_PART_OF_TOKENIZING = ("bos_added", "eos_appended", "split", "padded")
_VERDICTS = {
    "identical": "The tokenizers behave alike.",
    "metadata": "The stored ids still hold.",
    "remap": "Text is divided as before, but ids or framing differ.",
    "partial": "Some documents may be divided differently.",
    "retokenize": "No document can be proven to hold.",
}

_Lines = list[tuple[str, str]]


def _join(heading: str, lines: _Lines) -> str:
    # A line break in a file name must not pass for a line of the summary.
    return "\n".join([heading, *(f"  {name:<10} {text}".replace("\n", "\\n") for name, text in lines)])


def summarize_run(result: Result) -> str:
    repairs = {name: count for name, count in result.repairs.items() if name not in _PART_OF_TOKENIZING}
    return _summarize_output(result, repairs)


def summarize_repair(result: Result) -> str:
    return _summarize_output(result, result.repairs)


def summarize_migration(result: Comparison | Migration) -> str:
    return summarize_run(result) if isinstance(result, Migration) else _summarize_comparison(result)


def display_diagnosis(result: Diagnosis) -> None:
    print(printable(summarize_diagnosis(result)))


def _tokenizer(name: str, special: SpecialTokens) -> _Lines:
    return [
        ("tokenizer", name),
        ("BOS", _token(special.bos)),
        ("EOS", _token(special.eos)),
        ("pad", _token(special.pad)),
    ]


def _summarize_output(result: Result, repairs: dict[str, int]) -> str:
    text = f"; text column {some_of(map(repr, result.text_columns))}" if result.text_columns else ""
    lines = _tokenizer(result.tokenizer, result.special_tokens)
    lines.append(("input", f"{result.files:,} file(s), {some_of(result.input_formats)}{text}"))
    if isinstance(result, Migration):
        lines += [
            ("verdict", f"{result.verdict}, from {result.parent}"),
            *(("change", each) for each in result.changes),
        ]
    if result.chat_template:
        lines.append(("template", f"from {result.chat_template}"))
    if result.ignored_files:
        lines.append(("not data", some_of(result.ignored_files, 3)))
    if estimate := result.estimate:
        heading = f"Dry run for {result.output}; nothing was written"
        lines += [
            ("finished", f"{result.shards_skipped:,} shard(s), {result.tokens:,} tokens"),
            (
                "to do",
                f"{estimate.units:,} unit(s), {naturalsize(estimate.input_bytes)} of input, on {result.executor}",
            ),
            (
                "estimate",
                f"{estimate.rows:,} rows, {estimate.tokens:,} tokens, {naturalsize(estimate.shard_bytes)} of shards",
            ),
            ("rejects", f"about {tally(estimate.rejects)}" if estimate.rejects else "none in the sample"),
        ]
    else:
        heading = f"{'Complete' if result.complete else 'Not complete'}: {result.output}"
        lines += _work(result, repairs)
    return _join(heading, lines + [("note", note) for note in result.notes])


def _work(result: Result, repairs: dict[str, int]) -> _Lines:
    kept = f"{result.kept:,} of {result.rows:,} rows"
    if result.normalized:
        kept += f"; {result.normalized:,} came back only as the tokenizer normalizes them"
    if result.retokenized or isinstance(result, Migration):
        kept += f"; {result.retokenized:,} were encoded again"
    if result.eos_inside:
        kept += f"; {result.eos_inside:,} hold an EOS before their end"
    lines = [("kept", kept), ("rejected", tally(result.rejects))]
    if result.filtered:
        lines.append(("filtered", f"{result.filtered:,} rows"))
    for name in "split", "padded":
        if name in result.repairs and name not in repairs:
            lines.append((name, f"{result.repairs[name]:,} documents"))
    if repairs:
        lines.append(("repairs", tally(repairs)))
    return lines + _shards(result)


def _shards(result: Result) -> _Lines:
    tokens = f"{result.tokens:,}" + (f", of which {result.unknown_tokens:,} unknown" if result.unknown_tokens else "")
    if result.trained_tokens < result.tokens:
        tokens += f"; {result.trained_tokens:,} are trained"
    time = f"{result.seconds:.1f} s"
    if result.tokens_written:
        time += f" on {result.executor}, {result.tokens_written / result.seconds:,.0f} tokens/s"
    return [
        ("tokens", tokens),
        (
            "shards",
            f"{result.shards_written:,} written, {result.shards_skipped:,} skipped; {result.format}, {result.dtype}",
        ),
        ("time", time),
    ]


def summarize_packing(result: Packing) -> str:
    lines = _tokenizer(result.tokenizer, result.special_tokens)
    lines.append(("input", f"{result.files:,} shard(s), {some_of(result.input_formats)}; {some_of(result.origins, 3)}"))
    if result.mixture:
        if result.dry_run or not only_excludes(result.mixture, result.origins):
            lines += describe_mixture(result.mixture, "val" in result.splits)
        lines += describe_left_out(result.mixture)
    notes = [("note", note) for note in result.notes]
    if result.dry_run:
        lines += [(name, f"{s.documents:,} documents, {s.tokens:,} tokens") for name, s in result.splits.items()]
        return _join(f"Dry run{' for ' if result.output else ''}{result.output}; nothing was written", lines + notes)
    lines.append(("shuffled", f"{result.kept:,} documents, with seed {result.seed}"))
    if result.seq_len:
        how = f"rows of {result.seq_len:,} tokens, by {result.strategy}; {result.cut_documents:,} documents are cut"
        lines += [("packed", how), ("padding", f"{result.padding_tokens:,} ids, {result.padding_share:.2%}")]
    for name, split in result.splits.items():
        rows = f"{split.sequences:,} rows, " if result.seq_len else ""
        lines.append((name, f"{split.documents:,} documents, {split.tokens:,} tokens, {rows}{split.shards:,} shard(s)"))
    return _join(f"Complete: {result.output}", [*lines, *_shards(result), *notes])


def summarize_deduplication(result: Deduplication) -> str:
    near = "not looked for; add --similarity 0.8"
    if result.similarity is not None:
        near = f"{result.near_duplicates:,} document(s), at a similarity of {result.similarity} or more"
    by_input = []
    if len(result.inputs) > 1:
        for each in result.inputs:
            dropped = each.exact_duplicates + each.near_duplicates
            by_input.append(("", f"{dropped:,} of the {each.documents:,} in {each.path}"))
    return _summarize_scan(result, [("exact", f"{result.exact_duplicates:,} document(s)"), ("near", near)], by_input)


def _summarize_scan(result: Deduplication | Decontamination, found: _Lines, remarks: _Lines) -> str:
    share = result.dropped_tokens / max(result.tokens, 1)
    lines = [
        ("input", f"{result.documents:,} documents, {result.tokens:,} tokens"),
        *found,
        ("to drop", f"{result.dropped:,} document(s), {result.dropped_tokens:,} tokens ({share:.1%})"),
        *remarks,
    ]
    resumed = f"; an earlier run had finished {result.resumed_units:,} unit(s)" if result.resumed_units else ""
    lines.append(("time", f"{result.seconds:.1f} s on {result.executor}{resumed}"))
    if result.dropped:
        lines.append(
            ("next", "Look at the list with `shardsmith show`, and apply it with `shardsmith pack --exclude`.")
        )
    return _join(f"Wrote the drop list {result.output}", lines)


def summarize_decontamination(result: Decontamination) -> str:
    leaks = sorted(result.benchmarks, key=lambda leak: -leak.share)
    fields = dict.fromkeys(field for leak in result.benchmarks for field in leak.fields)
    lines = [("items", f"{sum(leak.items for leak in leaks):,}, from {some_of(map(repr, fields), 6)}")]
    lines += [("leaked", f"{leak.path}: {_leaked_rows([leak])}") for leak in leaks[:_MOST_BENCHMARKS]]
    if more := leaks[_MOST_BENCHMARKS:]:
        lines.append(("leaked", f"{len(more):,} more file(s), which --json lists: {_leaked_rows(more)}"))
    if result.ignored_files:
        lines.append(("not data", some_of(result.ignored_files, 3)))
    return _summarize_scan(result, lines, [("note", note) for note in result.notes])


def _leaked_rows(leaks: list[Leak]) -> str:
    rows, leaked = sum(leak.rows for leak in leaks), sum(leak.leaked_rows for leak in leaks)
    share = leaked / max(rows, 1)
    text = f"{leaked:,} of {rows:,} rows ({'under 0.1%' if 0 < share < 0.001 else f'{share:.1%}'})"
    if unchecked := rows - sum(leak.checked_rows for leak in leaks):
        text += f"; {unchecked:,} row(s) have no item and were not checked"
    return text


def summarize_verification(report: Verification) -> str:
    lines: _Lines = []
    if report.tokenizer and report.special_tokens:
        lines += _tokenizer(report.tokenizer, report.special_tokens)[:3]
        chat = f", of which {report.conversations:,} are conversations" if report.conversations else ""
        whole = report.reencoded_tokens >= report.tokens
        sample = ("all" if whole else f"a sample of {report.reencoded_tokens:,}") if report.reencoded_tokens else "none"
        lines += [
            ("shards", f"{report.shards:,}, {some_of(report.formats)}; {report.documents:,} documents{chat}"),
            ("tokens", f"{report.tokens:,}; {sample} decoded and encoded again"),
        ]
    if report.ignored_files:
        lines.append(("not data", some_of(report.ignored_files, 3)))
    if report.drop_list:
        lines.append(("drop list", f"{report.drop_list}, with {report.repetitive_documents:,} document(s)"))
    lines += [("time", f"{report.seconds:.1f} s"), *(("note", note) for note in report.notes)]
    shown = report.findings[:_MOST_FINDINGS]
    for finding, following in zip(shown, [*shown[1:], None], strict=False):
        place = (finding.shard or "") + (f", document {finding.document:,}" if finding.document is not None else "")
        lines.append(("FAULT", f"{place}{': ' if place else ''}{finding.cause} [{finding.kind}]"))
        if not following or following.remedy != finding.remedy:
            lines.append(("  remedy", finding.remedy))
    if more := report.findings[_MOST_FINDINGS:]:
        lines.append(("", f"and {len(more):,} more, which --json lists: {tally(Counter(each.kind for each in more))}"))
    return _join(f"{'Passed' if report.ok else 'Failed'}: {report.path}", lines)


def _summarize_comparison(result: Comparison) -> str:
    lines = [("old", result.old_tokenizer), ("new", result.tokenizer), *(("change", each) for each in result.changes)]
    if result.changed_documents is not None:
        how = "" if result.sampled == result.documents else f", going by a sample of {result.sampled:,}"
        lines.append(("estimate", f"{result.changed_documents:,} of {result.documents:,} documents change{how}"))
    for example in result.examples:
        before, after = (" ".join(map(repr, pieces)) for pieces in (example.before, example.after))
        lines.append(("example", f"{example.source}, row {example.row:,}: {before} -> {after}"))
    if not result.holds:
        lines.append(("next", "Add -o NEW_OUTPUT to write the shards for the new tokenizer."))
    return _join(f"Verdict for {result.path}: {result.verdict}. {_VERDICTS[result.verdict]}", lines)


def summarize_diagnosis(result: Diagnosis) -> str:
    lines = []
    for name, token in ("BOS", result.bos), ("EOS", result.eos), ("pad", result.pad):
        declared = result.declared[name.lower()]
        agreeing = [
            other.origin for other in declared if token and other.id == token.id and other.origin != token.origin
        ]
        text = _token(token) if result.eos else "not settled"
        if name == "BOS" and result.eos and not token:
            text = "none is added" + (f"; {_token(declared[0])}, is declared" if declared else "")
        lines.append((name, text + (f"; also in {', '.join(agreeing)}" if agreeing else "")))
    size, rows = result.vocabulary_size, result.embedding_rows
    sizes = f"{result.base_vocabulary:,} base vocabulary; {result.with_added_tokens:,} with added tokens"
    embedding = "unknown (give --model-config)" if rows is None else f"{rows:,} rows"
    if rows is not None and rows >= size:
        embedding += f", {rows - size:,} more than needed, which is fine" if rows > size else ", just enough"
    if rows is None or rows < size or rows % 128:
        embedding += f"; {result.suggested_rows:,} is the next multiple of 128"
    lines += [
        ("size", f"{sizes}; highest id + 1 is {size:,}; {result.gaps or 'no'} gaps"),
        ("embedding", embedding),
        ("id width", f"{result.id_bits} bits ({'uint16' if result.id_bits == 16 else 'int32 or uint32'})"),
    ]
    if result.sample:
        lines.append(("chat", f"⟦trained⟧ by the template in {result.chat_template}: {_marked(result.sample)}"))
    for kind in "reasoning", "tools":
        if kind in result.rejected_samples and kind in result.further_samples:
            lines.append((kind, "A row with `reasoning_content` is rejected (see --drop-reasoning). Inline tags work:"))
        elif kind in result.rejected_samples:
            lines.append((kind, f"Such a row is rejected: {result.rejected_samples[kind]}."))
        if kind in result.further_samples:
            lines.append((kind, _marked(_without_opening(result.further_samples[kind]))))
    lines += [(each.severity, f"{each.fact} {each.risk} Fix: {each.fix}") for each in result.findings]
    wrapped = [
        ("" if number else name, line)
        for name, text in lines
        for number, line in enumerate(textwrap.wrap(text, _WIDTH - 13, break_on_hyphens=False))
    ]
    return _join(f"{result.tokenizer}: {result.model}", wrapped)


def _without_opening(sample: list[tuple[str, bool]]) -> list[tuple[str, bool]]:
    """Keep only the end of the first prompt, since the plain row has shown how a conversation opens."""
    (prompt, is_trained), *rest = sample
    if is_trained or len(prompt) <= _PROMPT_CHARACTERS:
        return sample
    return [(f"…{prompt[-_PROMPT_CHARACTERS:]}", False), *rest]


def _marked(sample: list[tuple[str, bool]]) -> str:
    return "".join(f"⟦{text}⟧" if trained else text for text, trained in sample).replace("\n", "↵ ")


def _token(token: Token | None) -> str:
    return f"{token.text!r} = {token.id}, from {token.origin}" if token else "none"
