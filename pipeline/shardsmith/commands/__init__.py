"""One module for each command. The heavy libraries load when one is called, not when the package is imported."""

from importlib import import_module
from typing import Any

from shardsmith.config.options import Settings

_MODULES = {
    "verify": "audit.verify",
    "doctor": "audit.diagnosis",
    "migrate": "migration.migrate",
    "pack": "packing.pack",
    "show": "viewing.show",
    "report": "viewing.report",
}


def perform(command: str, settings: Settings, show_progress: bool = False) -> Any:
    if command in ("run", "repair"):
        from shardsmith.build.job import write

        return write(settings, command == "repair", show_progress)
    function = getattr(import_module(f"shardsmith.{_MODULES[command]}"), command)
    return function(settings) if command in ("doctor", "show", "report") else function(settings, show_progress)
