"""Make one function of shardsmith misbehave, in this process and in every process that it starts."""

import os

_SITE = """
import os, signal, sys
from importlib.machinery import PathFinder


def misbehaving(original):
    def function(*arguments, **options):
        if {where!r} in " ".join(sys.orig_argv):
            {statement}
        return original(*arguments, **options)

    return function


class Finder:
    def find_spec(self, name, path, target=None):
        if name != {module!r}:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            *owners, last = {name!r}.split(".")
            owner = getattr(module, owners[0]) if owners else module
            setattr(owner, last, misbehaving(getattr(owner, last)))

        spec.loader.exec_module = execute_and_change
        return spec


sys.meta_path.insert(0, Finder())
"""


def injected(folder, target, statement, where=""):
    """Return an environment in which `module:function` first runs a statement, in processes with `where` in argv."""
    module, name = target.split(":")
    site = folder / "site"
    site.mkdir(exist_ok=True)
    text = _SITE.format(module=f"shardsmith.{module}", name=name, statement=statement, where=where)
    (site / "sitecustomize.py").write_text(text)
    return os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
