"""Shard formats, one module each."""
