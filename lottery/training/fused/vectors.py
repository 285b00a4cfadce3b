"""A SIMD vector of `LANE_COUNT` floats for Numba, whose loops cannot keep one in registers.

LLVM maps it to the registers that the processor has. These functions work only in compiled code.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANE_COUNT = 16
"""A vector fills one cache line."""
PARTIAL_COUNT = 4
"""The lanes of a partial sum. Folding a vector further would cost more than the memory does."""

_define_intrinsic: Callable[[Any], Callable[..., Any]] = intrinsic
"""The result lacks the first parameter of the decorated function."""
_IR_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)


class _VectorType(types.Type):
    """Numba finds a data model by the class of a type."""


_VECTOR = _VectorType("FloatVector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _IR_VECTOR)  # type: ignore[no-untyped-call]


def _define_operator(function: Any, instruction: str) -> None:
    @type_callable(function)
    def infer_type(context: Any) -> Any:
        return lambda left, right: _VECTOR if left == right == _VECTOR else None

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return getattr(builder, instruction)(*operands, flags=["contract"])

    lower_builtin(function, _VectorType, _VectorType)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.mul, "fmul")


def _get_pointer(
    context: Any, builder: Any, signature: Any, arguments: Any, item_type: Any = _IR_VECTOR
) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, item_type.as_pointer()), [arguments[1]])


@_define_intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Return the vector `index` of a contiguous float32 array, without a bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature, arguments), align=4)

    return _VECTOR(array, types.int64), generate


@_define_intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.int64, _VECTOR), generate


@_define_intrinsic
def fill_vector(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zeros, index_type = _IR_VECTOR(None), ir.IntType(32)
        first = builder.insert_element(zeros, arguments[0], index_type(0))
        return builder.shuffle_vector(first, zeros, ir.VectorType(index_type, LANE_COUNT)(None))

    return _VECTOR(types.float32), generate


@_define_intrinsic
def select_if_greater(typing_context: Any, left: Any, right: Any, then: Any, other: Any) -> Any:
    """Return `then` in the lanes where `left > right`, and `other` in the rest."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:])

    return _VECTOR(*[_VECTOR] * 4), generate


@_define_intrinsic
def add_partial_sums(typing_context: Any, sums: Any, index: Any, vector: Any) -> Any:
    """Fold `vector` to `PARTIAL_COUNT` lanes, and add them to the row `index` of `sums`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        folded = arguments[2]
        while (half := folded.type.count // 2) >= PARTIAL_COUNT:
            mask_type = ir.VectorType(ir.IntType(32), half)
            masks = (mask_type(list(range(start, start + half))) for start in (0, half))
            folded = builder.fadd(*(builder.shuffle_vector(folded, folded, m) for m in masks))
        pointer = _get_pointer(context, builder, signature, arguments, folded.type)
        builder.store(builder.fadd(builder.load(pointer, align=4), folded), pointer, align=4)

    return types.void(sums, types.int64, _VECTOR), generate


@_define_intrinsic
def prefetch_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Start to load the vector `index` into the cache. It may be out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, integer = _get_pointer(context, builder, signature, arguments), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, *[integer] * 3])
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(prefetch, [pointer, integer(0), integer(2), integer(1)])  # Read, L2, data.

    return types.void(array, types.int64), generate
