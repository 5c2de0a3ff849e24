"""Imports point one way, by the table in docs/architecture.md."""

import ast
import graphlib
import re

from tests.support import ROOT

PACKAGE = ROOT / "pipeline" / "shardsmith"
MODULES = {path.relative_to(PACKAGE).with_suffix("").as_posix(): path for path in PACKAGE.rglob("*.py")}


def read_table():
    """Each name in the first column, with its row from the top."""
    section = (ROOT / "docs" / "architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall("`(.*?)`", cell)}


def imports_of(module):
    """Those in functions and for type checkers too."""
    names = []
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {module_of(name.split(".")[1:]) for name in names if name.split(".")[0] == "shardsmith"}


def module_of(parts):
    """The module that a dotted name is, or is defined in."""
    candidates = parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]
    return next(name for name in map("/".join, candidates) if name in MODULES)


ROWS = read_table()
IMPORTS = {module: imports_of(module) for module in MODULES}


def entry_of(module):
    return module if module in ROWS or "/" not in module else module.partition("/")[0] + "/"


def test_the_table_names_every_module_and_no_other():
    assert set(map(entry_of, MODULES)) == set(ROWS)


def test_no_module_imports_from_a_row_above():
    upward = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others
        if ROWS[entry_of(other)] < ROWS[entry_of(module)]
    ]
    assert upward == []


def test_no_imports_form_a_circle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def folders_imported_by(folder):
    return {entry_of(other) for module in MODULES if module.startswith(folder) for other in IMPORTS[module]} - {folder}


def test_executors_know_nothing_of_tokens():
    assert folders_imported_by("executors/") <= {"core/", "config/", "storage/"}
    assert not [module for module in MODULES if module.startswith("executors/") and "core/batch" in IMPORTS[module]]


def test_features_do_not_import_each_other():
    features = {"migration/", "packing/", "viewing/"}
    assert {folder: folders_imported_by(folder) & features for folder in features} == {each: set() for each in features}
