"""A mixture in words, for the summary of `pack`."""

from shardsmith.core.results import Mixture


def describe_mixture(mixture: Mixture, has_val: bool) -> list[tuple[str, str]]:
    """Return the lines of a table with each source's target and tokens, and of another for each named phase."""
    whole = sum(source.tokens for source in mixture.sources)
    rows = [["source", "available", "target", "tokens", "share", "epochs", *(["val"] if has_val else [])]]
    for source in mixture.sources:
        numbers = _cells(source.target_tokens, source.tokens, whole, source.epochs)
        val = [f"{source.val_tokens:,}"] if has_val else []
        rows.append([source.name, f"{source.available_tokens:,}", *numbers, *val])
    labels = {0: "mixture"}
    for phase in mixture.phases:
        if phase.name is not None:
            labels[len(rows)] = "phase"
            rows.append([phase.name])
            for source, share in zip(mixture.sources, phase.shares, strict=True):
                if share.weight:
                    numbers = _cells(share.target_tokens, share.tokens, phase.tokens, share.epochs)
                    rows.append([f"  {source.name}", "", *numbers])
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    lines = []
    for number, (name, *numbers) in enumerate(rows):
        cells = [name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]
        lines.append((labels.get(number, ""), "  ".join(cells).rstrip()))
    return lines


def describe_left_out(mixture: Mixture) -> list[tuple[str, str]]:
    causes = {"excluded": mixture.excluded, "by a condition": mixture.unmatched, "over budget": mixture.unsampled}
    listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
    return [("filtered", f"{mixture.left_out:,} documents: {listed}")] if mixture.left_out else []


def only_excludes(mixture: Mixture, origins: list[str]) -> bool:
    """Whether each input gave every document once, apart from those of `--exclude`. A table would then say nothing."""
    return (
        mixture.left_out == mixture.excluded > 0
        and [source.name for source in mixture.sources] == origins
        and all(source.tokens == source.available_tokens for source in mixture.sources)
        and all(phase.name is None for phase in mixture.phases)
    )


def _cells(target: int, tokens: int, whole: int, epochs: float) -> list[str]:
    return [f"{target:,}", f"{tokens:,}", f"{tokens / whole:.2%}", f"{epochs:.3f}"]
