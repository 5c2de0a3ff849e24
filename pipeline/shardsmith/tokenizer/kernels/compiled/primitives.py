"""The machine operations that Numba has no syntax for. Each takes a pointer, or an array whose bounds it checks."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_Function = TypeVar("_Function", bound=Callable[..., Any])
_I16, _I32, _I64 = map(ir.IntType, (16, 32, 64))


def inlined(function: _Function) -> _Function:
    """Compile a function into each of its callers."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, numba.njit(forceinline=True, **options)(function))


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, count: Any) -> Any:
    """Return the address of `array[index]`, from where `count` items will be used."""
    if isinstance(array_type, types.Array):
        fields = context.make_array(array_type)(context, builder, array)
        cgutils.do_boundscheck(context, builder, count, builder.add(fields.nitems, _I64(1)))
        cgutils.do_boundscheck(context, builder, index, builder.add(builder.sub(fields.nitems, count), _I64(1)))
        array = fields.data
    return builder.gep(array, [index])


def _lower_access(value_type: Any, generate: Callable[..., Any]) -> Callable[..., Any]:
    """Return the code generator of an operation on one value at `array[index]`, whatever the array's own type is."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array_type, (array, index, *values) = signature.args[0], arguments
        address = _address(
            context, builder, array_type, array, index, _I64(value_type.width // array_type.dtype.bitwidth)
        )
        return generate(builder, builder.bitcast(address, value_type.as_pointer()), *values)

    return lower


def _reader(value_type: Any, generate: Callable[[Any, Any], Any]) -> Callable[[Any, int], int]:
    def read(typing_context: Any, array: Any, index: Any) -> Any:
        return types.int64(array, types.int64), _lower_access(value_type, generate)

    return cast(Callable[[Any, int], int], intrinsic(read))


def _writer(value_type: Any, generate: Callable[[Any, Any, Any], Any]) -> Callable[[Any, int, int], None]:
    def write(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
        return types.none(array, types.int64, types.int64), _lower_access(value_type, generate)

    return cast(Callable[[Any, int, int], None], intrinsic(write))


def _generate_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, address, align=1)


def _generate_release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(builder.trunc(value, _I32), address, "release", 4)


def _generate_prefetch(builder: Any, address: Any) -> Any:
    signature = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for_reading, keep_close, is_data = _I32(0), _I32(3), _I32(1)
    builder.call(function, [address, for_reading, keep_close, is_data])
    return _I64(0)


def _copy(typing_context: Any, target: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        items = arguments[4]
        to = _address(context, builder, target, arguments[0], arguments[1], items)
        origin = _address(context, builder, source, arguments[2], arguments[3], items)
        cgutils.raw_memcpy(builder, to, origin, items, target.dtype.bitwidth // 8)

    return types.none(target, types.int64, source, types.int64, types.int64), lower


load16 = _reader(_I16, lambda builder, address: builder.zext(builder.load(address, align=1), _I64))
load64 = _reader(_I64, lambda builder, address: builder.load(address, align=1))
store64 = _writer(_I64, _generate_store)
"""These three read or write 2 or 8 bytes from `array[index]` on, which need not be aligned."""
load_acquire = _reader(_I32, lambda builder, address: builder.zext(builder.load_atomic(address, "acquire", 4), _I64))
store_release = _writer(_I32, _generate_release)
"""A thread that reads these 4 bytes with `load_acquire` also sees all that was written before them."""
prefetch = _reader(_I32, _generate_prefetch)
"""Start to load `array[index]` into the processor's cache."""
copy: Callable[[Any, int, Any, int, int], None] = intrinsic(_copy)
"""`copy(target, at, source, start, count)` copies items between two arrays of the same type."""
