"""Print results as Markdown tables, and keep them as JSON in benchmarks/results/.

python -m benchmarks.harness.results [NAME ...] prints the saved results again.
"""

import argparse
import json
import os
import platform
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

FOLDER = Path(__file__).parents[1] / "results"

# The tables that this process has printed so far.
_tables: list[dict[str, Any]] = []


def table(*headings: str) -> None:
    """Start a table."""
    _tables.append({"headings": headings, "rows": []})
    print()
    _print_cells(headings)
    _print_cells(("---",) * len(headings))


def row(*cells: str) -> None:
    """Add a row to the latest table. The row is printed at once, because a suite can take many minutes."""
    _tables[-1]["rows"].append(cells)
    _print_cells(cells)


def _print_cells(cells: tuple[str, ...]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def add_save_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", action="store_true", help="replace the saved tables in benchmarks/results/")


@contextmanager
def recording(name: str, save: bool) -> Iterator[None]:
    """If `save` is set and the block succeeds, write the block's tables to results/NAME.json."""
    first = len(_tables)
    yield
    if save:
        result = {
            "command": _command_without_paths(),
            "date": date.today().isoformat(),
            "version": version("shardsmith"),
            "machine": _describe_machine(),
            "tables": _tables[first:],
        }
        (FOLDER / f"{name}.json").write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n")


def _command_without_paths() -> str:
    words = [Path(word).name if Path(word).is_absolute() else word for word in sys.orig_argv[1:]]
    return shlex.join(["python", *words])


def _describe_machine() -> str:
    cores, gigabytes = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 1e9
    return f"{cores} {platform.machine()} cores, {gigabytes:.0f} GB of memory, Python {platform.python_version()}"


def print_saved(path: Path) -> None:
    result = json.loads(path.read_text())
    print(f"\n## {path.stem}\n")
    print("`{command}`: shardsmith {version}, {date}, {machine}.".format_map(result))
    for saved in result["tables"]:
        table(*saved["headings"])
        for cells in saved["rows"]:
            row(*cells)


def main() -> None:
    saved = {path.stem: path for path in sorted(FOLDER.glob("*.json"))}
    for name in sys.argv[1:] or saved:
        if name not in saved:
            sys.exit(f"No result is saved as {name}. The saved results are: {', '.join(saved) or 'none'}.")
        print_saved(saved[name])


if __name__ == "__main__":
    main()
