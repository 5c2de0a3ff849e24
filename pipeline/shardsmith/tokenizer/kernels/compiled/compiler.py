"""Compile the loops with Numba into one object file that needs nothing but the C library."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, get_args

import llvmlite.binding as llvm
import numba
import numpy as np

from shardsmith.tokenizer.kernels.code_cache import MachineCode, target_machine
from shardsmith.tokenizer.kernels.compiled import lookup, misses, spelling, table

LOOPS = (
    lookup.look_up,
    lookup.splice,
    misses.find_distinct,
    misses.join_words,
    misses.prove_words,
    table.insert,
    spelling.measure_pieces,
    spelling.join_pieces,
)
_C_FUNCTIONS = ("memcpy", "memmove", "memset")


def _item_type(annotation: Any) -> str | None:
    """Return the dtype of a parameter that is an array, or None for an integer."""
    if annotation is int:
        return None
    return str(np.dtype(get_args(get_args(annotation)[-1])[0]))


def compile_loops(loops: Iterable[Callable[..., int]]) -> MachineCode:
    parameters = {}
    linked = llvm.parse_assembly("")
    for loop in loops:
        dtypes = [_item_type(each.annotation) for each in inspect.signature(loop).parameters.values()]
        types = [numba.types.CPointer(numba.from_dtype(np.dtype(each))) if each else numba.int64 for each in dtypes]
        function = numba.cfunc(numba.int64(*types), error_model="numpy")(loop)
        module = llvm.parse_assembly(function.inspect_llvm())
        for defined in module.functions:
            if defined.name == function.native_name:
                defined.name = loop.__name__
            elif not defined.is_declaration:
                defined.linkage = "internal"
        linked.link_in(module)
        parameters[loop.__name__] = dtypes
    # Numba's wrappers call into Python to report an exception. The loops raise none, so optimizing removes that.
    machine = target_machine()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(linked, passes)
    needed = [each.name for each in (*linked.functions, *linked.global_variables) if each.is_declaration]
    if missing := [name for name in needed if not name.startswith("llvm.") and name not in _C_FUNCTIONS]:
        raise RuntimeError(f"The code from Numba {numba.__version__} needs {', '.join(missing)}.")
    return MachineCode(parameters, machine.emit_object(linked))
