"""The tests' S3 server, for as long as a benchmark needs it."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from tests.support.s3 import Proxy, S3Server, keep_off_real_clouds

__all__ = ["Proxy", "seaweedfs"]


@contextmanager
def seaweedfs() -> Iterator[S3Server]:
    """Run SeaweedFS during the block, and set the AWS variables so that child processes find it."""
    keep_off_real_clouds()
    with tempfile.TemporaryDirectory() as folder, S3Server(folder) as server, mock.patch.dict(os.environ, server.env):
        if not server.checks_keys:
            sys.exit("SeaweedFS's `weed` must be on the PATH.")
        yield server
