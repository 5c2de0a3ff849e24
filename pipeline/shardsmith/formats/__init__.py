"""The shard formats. Each is one module here, which defines a `Format` named `FORMAT`.

To add a format that can be written, add its module, and add the module's name to `FormatName`.
"""

from importlib import import_module
from typing import get_args

from shardsmith.config.options import FormatName
from shardsmith.formats.base import Files, Format

_READ_ONLY = ("litgpt", "litdata", "nanogpt")
FORMATS: dict[str, Format] = {
    name: import_module(f"{__name__}.{name}").FORMAT for name in (*get_args(FormatName), *_READ_ONLY)
}


def format_of(files: Files) -> Format:
    """Find the format of a shard. Where several share its suffix, the first that detects it wins."""
    return next(each for each in FORMATS.values() if files["data"].name.endswith(each.suffix) and each.detect(files))
