"""The names of scratch files, and the end of those that a killed process left."""

import re
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

SCRATCH_PREFIX = ".shardsmith-"
_ABANDONED_SECONDS = 2 * 24 * 3600


def scratch_name(hex_digest: str | None = None) -> str:
    return f"{SCRATCH_PREFIX}{hex_digest or uuid.uuid4().hex}.tmp"


@cache
def sweep(folder: Path) -> None:
    """Killed workers leave their scratch files behind, and a machine that runs every night would fill up."""
    for path in folder.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError):
            if is_scratch(path.name) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def is_scratch(name: str) -> bool:
    return re.fullmatch(r"(.*/)?\.shardsmith-[0-9a-f]{32}\.tmp", name) is not None
