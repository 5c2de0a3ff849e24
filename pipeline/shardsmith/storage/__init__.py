"""The one door to storage, local or remote. Failures leave it as errors that hold no credentials."""

from shardsmith.storage.listing import Stat
from shardsmith.storage.location import Location, is_remote
from shardsmith.storage.requests import for_each, together
from shardsmith.storage.scratch import SCRATCH_PREFIX, Scratch, is_scratch, scratch_name
from shardsmith.storage.stalls import Meter, Stalled, stall_seconds

__all__ = [
    "SCRATCH_PREFIX",
    "Location",
    "Meter",
    "Scratch",
    "Stalled",
    "Stat",
    "for_each",
    "is_remote",
    "is_scratch",
    "scratch_name",
    "stall_seconds",
    "together",
]
