"""Shard formats, one module each."""

from shardsmith.formats import datatrove, flat, llmc, megatron, olmo, parquet
from shardsmith.formats.base import Format

FORMATS: dict[str, Format] = {
    each.name: each
    for each in (parquet.FORMAT, megatron.FORMAT, datatrove.FORMAT, olmo.FORMAT, llmc.FORMAT, flat.FORMAT)
}
