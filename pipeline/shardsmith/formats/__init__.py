"""Shard formats, one module each."""

from shardsmith.formats import datatrove, flat, litdata, litgpt, llmc, megatron, olmo, parquet
from shardsmith.formats.base import Format

FORMATS: dict[str, Format] = {
    module.FORMAT.name: module.FORMAT for module in (parquet, megatron, datatrove, olmo, llmc, flat, litgpt, litdata)
}
