"""Events for `logging`, and their form as JSON lines on stderr.

The library logs under the name `shardsmith`, and prints nothing unless the caller configures logging.
"""

import json
import logging
import sys
from collections.abc import Mapping
from datetime import UTC, datetime

LOG = logging.getLogger("shardsmith")
LOG.addHandler(logging.NullHandler())


class _JsonLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "event": vars(record)["event"]}
        # The line is ASCII and one write, so that no user's text steers a terminal and no two lines interleave.
        sys.stderr.write(json.dumps(line | vars(record)["fields"]) + "\n")
        sys.stderr.flush()


JSON_LOG = logging.Logger("shardsmith.json", logging.INFO)
"""The logger of `--log-format json`. It stands outside the caller's tree of loggers, so it is always on."""
JSON_LOG.addHandler(_JsonLines())


def log_event(logger: logging.Logger, event: str, fields: Mapping[str, object], level: int = logging.INFO) -> None:
    """Log an event. A handler finds its name and its fields in the record's `event` and `fields`."""
    logger.log(level, "%s: %s", event, fields, extra={"event": event, "fields": fields})
