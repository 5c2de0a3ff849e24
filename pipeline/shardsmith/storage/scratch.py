"""The names of scratch files, and the end of those that a killed process left."""

import re
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

_ABANDONED_SECONDS = 2 * 24 * 3600


def scratch_name() -> str:
    return f".shardsmith-{uuid.uuid4().hex}.tmp"


@cache
def sweep(folder: Path) -> None:
    """Killed workers leave their scratch files behind, and a machine that runs every night would fill up."""
    for path in folder.glob(".shardsmith-*"):
        with suppress(OSError):
            if is_scratch(path.name) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def is_scratch(name: str) -> bool:
    return re.fullmatch(r"(.*/)?\.shardsmith-[0-9a-f]{32}\.tmp", name) is not None
