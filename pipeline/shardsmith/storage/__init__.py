"""All access to storage, local or remote. A failure is raised as one of our errors, without credentials."""

from shardsmith.storage.concurrency import for_each
from shardsmith.storage.failures import NoConditionalWrites
from shardsmith.storage.listing import Stat
from shardsmith.storage.location import Location
from shardsmith.storage.scratch import SCRATCH_PREFIX, ScratchFile, is_scratch, scratch_name
from shardsmith.storage.stalls import Meter, Stalled, stall_seconds
from shardsmith.storage.urls import is_remote

__all__ = [
    "SCRATCH_PREFIX",
    "Location",
    "Meter",
    "NoConditionalWrites",
    "ScratchFile",
    "Stalled",
    "Stat",
    "for_each",
    "is_remote",
    "is_scratch",
    "scratch_name",
    "stall_seconds",
]
