"""For `verify`: find the documents that an output still holds, though its origin has since lost or changed them.

The manifests come first. Shards are read only for the source files whose entries have changed in the origin. Documents
are then compared by content, so rows that were added, reordered or moved to another file make no difference.
"""

from dataclasses import dataclass, field
from typing import Any

from shardsmith.audit.lost_documents import find_losses
from shardsmith.core.errors import ShardsmithError
from shardsmith.core.results import Finding
from shardsmith.dataset.lineage import Lineage, inputs_digest, lineages, url_of
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import Input
from shardsmith.storage import Location

_REMEDIES = {
    "pack": "Pack the inputs again, into a new output folder.",
    "repair": "Repeat the command that made this output, with --prune, or with a new output folder.",
    "migrate": "Continue this output with `shardsmith run`, or migrate again into a new output folder.",
}


@dataclass
class OriginCheck:
    """Walks from an output to its origins, and collects the findings and notes."""

    storage_options: dict[str, Any]
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _visited: set[str] = field(default_factory=set)

    def check(self, output: DatasetReader, sources: set[str] | None = None) -> None:
        """Check the origins of an output, and then theirs. `sources` limits the check to these of its input files."""
        self._visited.add(output.folder.real_path())
        found = lineages(output.manifest)
        origins = [self._open(lineage.path) for lineage in found]
        manifests = [origin.manifest for origin in origins if origin]
        packing = output.head.recipe.packing
        has_same_shards = packing is not None and packing.inputs == inputs_digest(manifests)
        for lineage, origin in zip(found, origins, strict=True):
            if origin is None:
                continue
            suspects: set[str] = set()
            unchanged = {file.source for file in lineage.inputs}
            if not has_same_shards and lineage.checksum != origin.checksum:
                suspects, unchanged = self._suspects(output, lineage, origin)
            if sources is not None:
                suspects &= sources
            if suspects and (finding := self._compare(output, origin, lineage, suspects, unchanged)):
                self.findings.append(finding if sources is None else _inherited(finding, output))
            if unchanged and origin.folder.real_path() not in self._visited:
                self.check(origin, unchanged)

    def _open(self, path: str) -> DatasetReader | None:
        try:
            origin = DatasetReader(Location.of(path, self.storage_options))
            _ = origin.manifest
        except ShardsmithError:
            self.notes.append(f"The origin {path} cannot be reached, so its documents were not compared with these.")
            return None
        return origin

    def _suspects(self, output: DatasetReader, lineage: Lineage, origin: DatasetReader) -> tuple[set[str], set[str]]:
        """Return the output's sources that the origin no longer has as they were, and the origin's that it does."""
        files = [file for file in lineage.inputs if file.kept]
        if lineage.command == "repair":
            paths = [shard.path for shard in origin.manifest.shards]
            listed, read = set(paths), set(lineage.shards.values())
            suspects = {file.source for file in files if lineage.shards[file.source] not in listed}
            by_source = {} if origin.head.recipe.packing else origin.find_shards()
            return suspects, {name for name, numbers in by_source.items() if all(paths[n] in read for n in numbers)}
        with_counts = lineage.command == "pack" and output.head.recipe.tokenizer == origin.head.recipe.tokenizer
        versions = {_version(file, with_counts) for file in origin.manifest.inputs}
        unchanged = {file.source for file in files if _version(file, with_counts) in versions}
        changed = [file for file in files if file.source not in unchanged]
        if lineage.command == "migrate":
            # `run` continues a migrated output, which can therefore be newer than its origin.
            changed = [file for file in changed if not self._is_up_to_date(file, output)]
        return {file.source for file in changed}, unchanged

    def _is_up_to_date(self, file: Input, output: DatasetReader) -> bool:
        url = url_of(file, output.manifest)
        try:
            return url is not None and Location.of(url, self.storage_options).stat().fingerprint == file.fingerprint
        except ShardsmithError:
            return False

    def _compare(
        self, output: DatasetReader, origin: DatasetReader, lineage: Lineage, suspects: set[str], unchanged: set[str]
    ) -> Finding | None:
        if origin.head.recipe.packing:
            self.notes.append(f"The origin {origin.folder} has been packed anew, so its documents were not compared.")
            return None
        try:
            losses = find_losses(output, origin, lineage, suspects, unchanged)
        except ShardsmithError as error:
            self.notes.append(f"The origin {origin.folder} has changed, but cannot be compared: {error}")
            return None
        if not losses.count:
            if losses.uncompared:
                self.notes.append(
                    f"The origin {origin.folder} has changed. {losses.uncompared:,} document(s) were only counted and "
                    "not compared, because it has another tokenizer or chat template."
                )
            return None
        cause = f"{losses.count:,} document(s) have since been removed or changed in {origin.folder}"
        finding = Finding(kind="origin_changed", count=losses.count, cause=cause, remedy=_REMEDIES[lineage.command])
        if first := losses.first:
            finding.shard, finding.document = first["shard"], first["sequence"]
            finding.cause += f", such as {first['source']}, row {first['row']:,}"
        return finding


def _version(file: Input, with_counts: bool) -> tuple[object, ...]:
    version = file.source, file.fingerprint, file.tail
    return (*version, file.kept, file.tokens) if with_counts else version


def _inherited(finding: Finding, origin: DatasetReader) -> Finding:
    """Turn a finding about an origin into one about the output that was made from that origin."""
    cause = f"it has the documents of {origin.folder}, of which {finding.cause}"
    remedy = f"Bring {origin.folder} up to date, then make this output again."
    return Finding(kind=finding.kind, count=finding.count, cause=cause, remedy=remedy)
