"""The one place that sets numba's options, and the pointers and BLAS that kernels use."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils, event, types
from numba.extending import get_cython_function_address, intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_REORDER_SUMS = {"reassoc", "contract", "nsz"}


def kernel(function: Function) -> Function:
    """Compile on first use, and keep the machine code wherever a folder is writable."""
    compiled = numba.njit(fastmath=_REORDER_SUMS, **_OPTIONS)(function)
    try:
        compiled.enable_caching()
    except RuntimeError:  # no writable folder: each process compiles for itself
        logging.getLogger("sparsemme").debug("cannot cache %s", function.__name__)
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """A routine that only kernels in its own file call. It cannot allocate, so counts nothing.

    It is inlined, since a call would copy every field of its arrays.
    """
    inner = {"no_cpython_wrapper": True, "_nrt": False, "forceinline": True}
    return cast(Function, numba.njit(fastmath=_REORDER_SUMS, **inner, **_OPTIONS)(function))


def _at(_: Any, array: Any, offset: Any) -> Any:
    """A pointer into a contiguous array, or past another pointer.

    Indexing it has no test for negative indices and no reference count. It does not keep the
    array alive, so take it only from a kernel's arguments.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base = values[0]
        if isinstance(array, types.Array):
            base = context.make_array(array)(context, builder, base).data
        return builder.gep(base, [context.cast(builder, values[1], offset, types.intp)])

    if isinstance(array, types.Array) and array.layout == "A":
        return None
    return types.CPointer(array.dtype)(array, offset), lower


at: Callable[[Any, Any], Any] = intrinsic(_at)


def _prefetch(_: Any, pointer: Any) -> Any:
    """Start fetching a place from memory without waiting for it. Any address is harmless."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word, place = ir.IntType(32), builder.bitcast(values[0], cgutils.voidptr_t)
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(function, [place, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(pointer), lower


prefetch: Callable[[Any], None] = intrinsic(_prefetch)


def _short_loops(_: Any) -> Any:
    """Leave the caller's loops plain: vectorising one of a few turns costs more than it saves."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.function.attributes.add("optsize")
        return context.get_dummy_value()

    return types.void(), lower


short_loops: Callable[[], None] = intrinsic(_short_loops)


def _word_at(_: Any, pointer: Any) -> Any:
    """The eight bytes at a pointer, however it is aligned."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], ir.IntType(64).as_pointer()), align=1)

    return types.uint64(pointer), lower


word_at: Callable[[Any], Any] = intrinsic(_word_at)


def _bit_count(_: Any, word: Any) -> Any:
    """The number of ones in an integer."""
    return word(word), lambda context, builder, signature, values: builder.ctpop(values[0])


bit_count: Callable[[Any], int] = intrinsic(_bit_count)


def _scaled(adding: bool) -> Callable[[Any, Any, Any, tuple[int, ...]], None]:
    """target = factor * source, or target += that, over len(lanes) doubles in one operation.

    The compiler leaves such a loop scalar, since the two pointers might overlap.
    """

    def scaled(_: Any, target: Any, factor: Any, source: Any, lanes: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind, word = ir.VectorType(ir.DoubleType(), len(lanes)), ir.IntType(32)
            to, of = (builder.bitcast(values[i], kind.as_pointer()) for i in (0, 2))
            spread = ir.Constant(kind, ir.Undefined)
            for lane in range(len(lanes)):
                spread = builder.insert_element(spread, values[1], word(lane))
            result = builder.fmul(spread, builder.load(of, align=8), flags=["contract"])
            if adding:
                result = builder.fadd(builder.load(to, align=8), result, flags=["contract"])
            builder.store(result, to, align=8)
            return context.get_dummy_value()

        return types.void(target, factor, source, lanes), lower

    return cast(Callable[[Any, Any, Any, tuple[int, ...]], None], intrinsic(scaled))


set_scaled, add_scaled = _scaled(adding=False), _scaled(adding=True)


def fortran(library: str, name: str) -> Callable[[tuple[Any, ...]], None]:
    """SciPy's BLAS or LAPACK routine, called from a kernel with a tuple of its arguments.

    Linking by symbol, unlike a ctypes pointer, lets the calling kernel be cached.
    """
    symbol = f"sparsemme_{name}"
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    llvmlite.binding.add_symbol(symbol, address)

    def call(_: Any, arguments: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointers = []
            for index, kind in enumerate(arguments):
                item = builder.extract_value(values[0], index)
                if isinstance(kind, types.Integer):
                    item = context.cast(builder, item, kind, types.int32)
                if not isinstance(kind, types.CPointer):
                    item = cgutils.alloca_once_value(builder, item)
                pointers.append(builder.bitcast(item, cgutils.voidptr_t))
            prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
            builder.call(
                cgutils.get_or_insert_function(builder.module, prototype, symbol), pointers
            )
            return context.get_dummy_value()

        return types.void(arguments), lower

    return cast(Callable[[tuple[Any, ...]], None], intrinsic(call))


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Says once why a call is slow."""

    said = False

    def on_start(self, started: Any) -> None:
        if not self.said and started.data["dispatcher"].__module__.startswith("sparsemme"):
            self.said = True
            logging.getLogger("sparsemme").warning(
                "sparsemme: compiling numerical kernels for this machine; later runs reuse them"
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
