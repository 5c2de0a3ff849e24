"""JSON lines on stderr, for a log collector."""

import json
import sys
from datetime import UTC, datetime


def log_event(event: str, level: str = "info", /, **fields: object) -> None:
    line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "event": event} | fields
    # ASCII only and in one write, so that no user's text steers a terminal and no two lines interleave.
    sys.stderr.write(json.dumps(line) + "\n")
    sys.stderr.flush()
