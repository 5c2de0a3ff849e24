"""An output beside a new tokenizer: the settings of a fresh run, and the verdict."""

import math
import os
from dataclasses import replace
from typing import Any

import attrs
import msgspec
import numpy as np

from shardsmith.build.text_pipeline import encoding_steps, text_pipeline
from shardsmith.chat.setup import find_chat
from shardsmith.config.commands import MigrateConfig, RunConfig, VerifyConfig
from shardsmith.config.groups import Config
from shardsmith.core.batch import Batch
from shardsmith.core.errors import ConfigError
from shardsmith.core.ledger import Ledger
from shardsmith.core.results import Comparison, Example
from shardsmith.core.tokenizer_files import TEMPLATE_FILES
from shardsmith.dataset.reader import DatasetReader
from shardsmith.dataset.schema import ManifestHeader
from shardsmith.dataset.shard_reader import BLOCK_TOKENS, ShardReader
from shardsmith.migration.decoding import decode_documents, strip_bos_eos
from shardsmith.migration.rewriting import MigrationSource, as_written
from shardsmith.migration.verdict import Setup, judge_change
from shardsmith.steps import apply_steps
from shardsmith.tokenizer.encoder import Encoder
from shardsmith.tokenizer.special import NoSuchToken, UndecidedToken

_SAMPLED_SHARDS = 12
_EXAMPLES = 3
_SHOWN = 5


def original_config(manifest: ManifestHeader, config: Config) -> RunConfig:
    """Rebuild the config of the run that made an output. `config` gives the tokenizer, the places and the executor."""
    recipe = manifest.recipe
    stored = msgspec.structs.asdict(recipe) | (recipe.filters or {}) | msgspec.structs.asdict(manifest.asked)
    del stored["inputs"], stored["tokenizer"]
    if chat := manifest.chat:
        stored |= {"train_on": chat.train_on, "chat_date": chat.date, "drop_reasoning": chat.drop_reasoning}
    return RunConfig.take_from(config, **stored, chat_template=None)


class MigrationPlan:
    """Options that were given to the old run still count, unless they are given anew."""

    def __init__(self, output: DatasetReader, old: Encoder, config: MigrateConfig | VerifyConfig) -> None:
        self.output, manifest = output, output.head
        earlier = original_config(manifest, config)
        tokens = {"bos": config.bos, "eos": config.eos, "pad": config.pad}
        given: dict[str, Any] = {name: value for name, value in tokens.items() if value is not None}
        given["chat_template_kwargs"] = earlier.chat_template_kwargs | config.chat_template_kwargs
        frozen = old.spec.files.get(TEMPLATE_FILES["default"], b"").decode() if manifest.asked.own_template else None
        given["chat_template"] = config.chat_template or frozen or None
        self.config = attrs.evolve(earlier, **given)
        try:
            fresh = text_pipeline(self.config, manifest.recipe.metadata, may_widen=True)
        except (NoSuchToken, UndecidedToken) as error:
            if error.option and error.option not in given:
                raise ConfigError(f"The old run was given --{error.option}, so give it anew. {error}") from None
            raise
        # 16 bits were a wish about the old vocabulary.
        if manifest.asked.dtype == "uint16" and fresh.recipe.dtype != "uint16":
            self.config = attrs.evolve(self.config, dtype=None)

        chats = [find_chat(*side) if manifest.chat else None for side in ((old, earlier), (fresh.encoder, self.config))]
        if manifest.chat and not chats[1]:
            raise ConfigError(
                f"{output.folder} holds conversations, but {fresh.encoder.spec.name} has no chat template. "
                "Give one with --chat-template."
            )
        sides = Setup(old, manifest.recipe, chats[0]), Setup(fresh.encoder, fresh.recipe, chats[1])
        judgement = judge_change(manifest, *sides, will_write=bool(self.config.output))
        accept_decoded = isinstance(config, MigrateConfig) and config.accept_decoded
        self.source = MigrationSource(fresh.source.options, *sides, judgement, accept_decoded)
        self.pipeline = replace(fresh, source=self.source)

    def comparison(self, with_estimate: bool = False) -> Comparison:
        manifest, judgement = self.output.head, self.source.judgement
        result = Comparison(
            verdict=judgement.verdict,
            holds=judgement.holds,
            path=str(self.output.folder),
            old_tokenizer=manifest.tokenizer,
            tokenizer=self.pipeline.encoder.spec.name,
            changes=judgement.reasons,
            documents=manifest.counts.kept,
        )
        if with_estimate and judgement.verdict == "partial":
            self._estimate(result)
        return result

    def _estimate(self, result: Comparison) -> None:
        """Estimate from the first batch of some shards, each of which stands for the shards up to the next."""
        shards, changed = self.output.manifest.shards, 0.0
        step = math.ceil(len(shards) / _SAMPLED_SHARDS)
        for start in range(0, len(shards), step):
            self.output.require(shards[start].files)
            documents = next(ShardReader.checked(self.output.input(shards[start]), self.output.head.recipe).documents())
            batch = as_written(next(documents.portions(BLOCK_TOKENS)), shards[start].chat)
            count, examples = self._changed(batch, shards[start].chat)
            changed += count / len(batch) * sum(shard.documents for shard in shards[start : start + step])
            result.sampled += len(batch)
            result.examples += examples[: _EXAMPLES - len(result.examples)]
        result.changed_documents = round(changed)

    def _changed(self, batch: Batch, is_chat: bool) -> tuple[int, list[Example]]:
        source, old, new = self.source, self.source.old.text_encoder, self.source.new
        affected = batch.filter(source.affected(batch, is_chat))
        # Without the source, only these can be tried. The others count as changed.
        known = affected.filter(affected.flags("exact", default=True) & (not is_chat))
        if not len(known):
            return len(affected), []
        # A shard may hold several files, whose rows have the same numbers.
        places, known = known.rows, known.with_column("row", np.arange(len(known)))
        before, after = (
            strip_bos_eos(known, old),
            apply_steps(encoding_steps(new.text_encoder, new.recipe), decode_documents(known, old), Ledger()),
        )
        same = 0
        examples: list[Example] = []
        for at, place in enumerate(after.keys.tolist()):
            was, now = before.sequence(place), after.sequence(at)
            if np.array_equal(mapped := source.judgement.change.id_map.take(was), now):
                same += 1
            elif len(examples) < _EXAMPLES:
                first = max(len(os.path.commonprefix([mapped.tolist(), now.tolist()])) - 1, 0)  # noqa: RUF071
                sides = [
                    _pieces(encoder, ids[first : first + _SHOWN])
                    for encoder, ids in ((source.old.encoder, was), (new.encoder, now))
                ]
                examples.append(Example(*(places[name][place].as_py() for name in ("source", "row")), *sides))
        return len(affected) - same, examples


def _pieces(encoder: Encoder, ids: np.ndarray) -> list[str]:
    spelled = encoder.vocabulary.decode_bytes(ids, np.arange(len(ids) + 1)).to_pylist()
    return [piece.decode(errors="replace") for piece in spelled]
