"""JSON lines on stderr, for a log collector."""

import json
import logging
import sys
from datetime import UTC, datetime

# Without a handler, Python would print warnings as plain text, even among JSON lines.
logging.getLogger("shardsmith").addHandler(logging.NullHandler())


def log_event(event: str, level: str = "info", /, **fields: object) -> None:
    line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "event": event} | fields
    # ASCII only and in one write, so that no user's text steers a terminal and no two lines interleave.
    sys.stderr.write(json.dumps(line) + "\n")
    sys.stderr.flush()
