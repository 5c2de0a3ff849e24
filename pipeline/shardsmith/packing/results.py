"""What `pack` says about its work: the manifest of the packed output, and the result of the command."""

import time
from typing import Any

import msgspec

from shardsmith.core.results import Counts, Mixture, Packing, SplitCounts, total
from shardsmith.dataset.schema import FORMAT_VERSION, Manifest, Origin, Record
from shardsmith.packing.compatibility import Packable


def build_manifest(packable: Packable, records: list[Record], mixture: Mixture | None) -> Manifest:
    lead, heads, special = packable.lead.head, [output.head for output in packable.outputs], packable.tokenizer.special
    counts, conversations = total(record.counts for record in records), sum(head.conversations for head in heads)
    if mixture:
        counts.filtered = mixture.left_out
        counts.rows += mixture.left_out
        conversations = sum(record.conversations or 0 for record in records)
    else:
        # Shards do not store these for each document, so they are known only if all documents are taken.
        given = total(head.counts for head in heads)
        counts.text_bytes, counts.unknown_tokens = given.text_bytes, given.unknown_tokens
        counts.eos_inside = given.eos_inside
    origins = [
        Origin(path=str(each.folder), manifest=each.checksum, documents=head.counts.kept, tokens=head.counts.tokens)
        for each, head in zip(packable.outputs, heads, strict=True)
    ]
    return Manifest(
        format_version=FORMAT_VERSION,
        recipe=packable.spec.recipe,
        asked=msgspec.structs.replace(
            lead.asked,
            inputs=[origin.path for origin in origins],
            pad=lead.asked.pad if special.pad == lead.special_tokens.pad else special.pad.text,
            dtype=packable.spec.recipe.dtype,
        ),
        parent=None,
        tokenizer=lead.tokenizer,
        special_tokens=special,
        vocabulary_size=lead.vocabulary_size,
        id_bits=lead.id_bits,
        masked=packable.spec.masked,
        chat=lead.chat,
        libraries=_libraries_of([record.libraries for record in records]),
        counts=counts,
        conversations=conversations,
        origins=origins,
        mixture=mixture or msgspec.UNSET,
        inputs=[
            msgspec.structs.replace(file, root=origin, rows=file.kept)
            for origin, output in enumerate(packable.outputs)
            for file in output.manifest.inputs
        ],
        shards=[shard for record in records for shard in record.shards],
        rejects=[],
        repairs=[],
    )


def _libraries_of(versions: list[dict[str, str]]) -> dict[str, str]:
    """List each library's versions. A record of an earlier release names fewer libraries."""
    names = dict.fromkeys(name for each in versions for name in each)
    return {name: ", ".join(sorted({each[name] for each in versions if name in each})) for name in names}


def describe_plan(packable: Packable, mixture: Mixture, output: str, executor: str, started: float) -> Packing:
    """Return the result of a dry run. Its counts of documents and tokens are those that the real run will have."""
    documents, sources = mixture.stored_documents, mixture.sources
    counts = Counts(
        rows=documents + mixture.left_out, kept=documents, filtered=mixture.left_out, tokens=mixture.stored_tokens
    )
    splits = {"train": SplitCounts(0, sum(s.documents for s in sources), 0, sum(s.tokens for s in sources))}
    if packable.packing.val_fraction:
        splits["val"] = SplitCounts(0, sum(s.val_documents for s in sources), 0, sum(s.val_tokens for s in sources))
    return Packing(
        **msgspec.structs.asdict(counts),
        **_common_fields(packable, output, executor, started),
        dry_run=True,
        shards_written=0,
        shards_skipped=0,
        tokens_written=0,
        notes=_notes_on_selection(packable, mixture, splits),
        splits=splits,
        padding_tokens=0,
        padding_share=0.0,
        cut_documents=0,
        mixture=mixture,
    )


def describe_output(
    packable: Packable,
    manifest: Manifest,
    records: list[Record],
    written: list[Record],
    *,
    output: str,
    executor: str,
    started: float,
) -> Packing:
    packing, splits = packable.packing, {}
    for split in ["train", "val"] if packing.val_fraction else ["train"]:
        shards = [shard for shard in manifest.shards if shard.split == split]
        sums = (sum(getattr(shard, name) for shard in shards) for name in ("documents", "sequences", "tokens"))
        splits[split] = SplitCounts(len(shards), *sums)
    padding = manifest.padding
    stored = padding + manifest.counts.tokens
    notes = []
    if manifest.has_much_padding and packing.strategy == "best-fit":
        notes.append(
            f"{padding / stored:.1%} of the ids are padding. --strategy concatenate pads only the end of a shard, "
            "but cuts documents that would fit in a row."
        )
    if cut := sum(record.cut_conversations for record in records):
        notes.append(
            f"{cut:,} conversation(s) go on in another row, where an answer does not see its prompt. To avoid that, "
            f"make the input with --max-length {packing.seq_len} and pack by best fit."
        )
    return Packing(
        **msgspec.structs.asdict(manifest.counts),
        **_common_fields(packable, output, executor, started),
        complete=True,
        shards_written=len(written),
        shards_skipped=len(records) - len(written),
        tokens_written=sum(record.counts.tokens for record in written),
        notes=notes + _notes_on_selection(packable, manifest.mixture or None, splits),
        splits=splits,
        padding_tokens=padding,
        padding_share=padding / stored,
        cut_documents=sum(record.cut_documents for record in records),
        mixture=manifest.mixture or None,
    )


def _common_fields(packable: Packable, output: str, executor: str, started: float) -> dict[str, Any]:
    return {
        "output": output,
        "format": packable.spec.recipe.format,
        "dtype": packable.spec.recipe.dtype,
        "tokenizer": packable.lead.head.tokenizer,
        "special_tokens": packable.tokenizer.special,
        "executor": executor,
        "files": len(packable.sources),
        "input_formats": sorted({source.recipe.format for source in packable.sources}),
        "text_columns": [],
        "chat_template": None,
        "ignored_files": [],
        "unreadable_files": {},
        "seconds": round(time.monotonic() - started, 3),
        "origins": [str(each.folder) for each in packable.outputs],
        "seed": packable.packing.seed,
        "seq_len": packable.packing.seq_len,
        "strategy": packable.packing.strategy,
        "missing_ids": packable.exclusions.missing_ids,
    }


def _notes_on_selection(packable: Packable, mixture: Mixture | None, splits: dict[str, SplitCounts]) -> list[str]:
    notes = list(packable.exclusions.notes)
    if "val" in splits and not splits["val"].documents:
        notes.append("No document was held out, so there is no validation shard. Raise --val-fraction.")
    if mixture is None:
        return notes
    for source in mixture.sources:
        if not source.available_documents:
            notes.append(f"The source {source.name} has no document to train on.")
        elif source.target_tokens and not source.documents:
            notes.append(f"The share of {source.name} is less than half a document, so it gives none.")
    if mixture.without_val_by:
        notes.append(
            f"{mixture.without_val_by:,} document(s) have no value in the column {packable.mixture.val_by!r}. "
            "The file and the row of each one decide its split."
        )
    return notes
