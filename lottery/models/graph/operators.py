"""The operators that a stored graph may call.

Each is a function of its arguments alone. None opens a file, returns uninitialized memory, rebinds
a tensor's storage or skips a bounds check, as `from_file`, `empty`, `set_` and `_unsafe_index` do.
"""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

_ATEN_OPERATORS = {
    "layers": """
        conv1d conv2d conv3d conv_transpose2d convolution linear bilinear embedding lstm gru
        rnn_relu rnn_tanh scaled_dot_product_attention matmul mm bmm addmm baddbmm einsum
        tensordot outer""",
    "normalization": """
        batch_norm group_norm instance_norm layer_norm rms_norm norm linalg_norm linalg_vector_norm
        cosine_similarity cdist dropout feature_dropout alpha_dropout feature_alpha_dropout""",
    "pooling": """
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d avg_pool1d
        avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool2d_with_indices upsample_bicubic2d
        upsample_bilinear2d upsample_nearest2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
        _upsample_nearest_exact2d""",
    "activations": """
        celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid
        log_softmax mish prelu relu relu6 rrelu selu sigmoid silu softmax softplus softshrink tanh
        threshold""",
    "arithmetic": """
        abs add addcdiv addcmul atan2 ceil clamp clamp_max clamp_min clip cos div erf exp expm1
        floor floor_divide lerp log log1p log2 maximum minimum mul nan_to_num neg pow reciprocal
        remainder round rsqrt rsub sign sin sqrt square sub true_divide""",
    "comparisons": """
        eq ge gt le lt ne __and__ __or__ bitwise_not logical_and logical_not logical_or
        masked_fill where""",
    "reductions": """
        all amax amin any argmax cumsum logsumexp max mean min prod sort std std_mean sum topk var
        var_mean""",
    "shapes": """
        alias cat channel_shuffle chunk clone concat concatenate constant_pad_nd contiguous copy
        detach expand expand_as flatten flip gather im2col index index_select lift_fresh_copy
        meshgrid mT moveaxis movedim narrow numpy_T pad permute pixel_shuffle pixel_unshuffle
        repeat repeat_interleave reshape reshape_as roll rot90 select slice split split_with_sizes
        squeeze stack swapaxes sym_numel sym_size t tensor_split tile to transpose tril triu type_as
        unbind unflatten unfold unsqueeze view view_as""",
    "creation": """
        arange eye fill full full_like linspace new_full new_ones new_zeros ones ones_like zero
        zeros zeros_like""",
}
_ATEN_NAMES = frozenset(name for names in _ATEN_OPERATORS.values() for name in names.split())

ENUMERATIONS = {
    name: getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("bfloat16", "float16", "float32", "float64"),
        *("strided", "channels_last", "contiguous_format", "preserve_format"),
    )
}


def _apply_to_sizes(function: Callable[[Any, Any], Any], first: object, second: object) -> Any:
    for operand in (first, second):  # Neither a repeated list nor a huge product may fill memory.
        if not (
            isinstance(operand, torch.SymInt) or (type(operand) is int and abs(operand) < 2**63)
        ):
            raise ValueError(f"{function.__name__} takes int64 values")
    return function(first, second)


PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {"getitem": operator.getitem} | {
    function.__name__: partial(_apply_to_sizes, function)
    for function in (operator.add, operator.sub, operator.mul, operator.floordiv)
}
"""Selecting one of several results, and arithmetic on the batch size."""


@cache
def get_operator(name: str) -> Any:
    """Return the operator `name`. Raise `ValueError` unless a graph may call it."""
    if name in PYTHON_OPERATORS:
        return PYTHON_OPERATORS[name]
    base_name, _, overload_name = name.partition(".")
    if {base_name, base_name.removesuffix("_")} & _ATEN_NAMES:  # `relu_` is `relu` in place.
        packet = getattr(torch.ops.aten, base_name, None)
        if packet and overload_name in packet.overloads():
            overload = getattr(packet, overload_name)
            # TorchScript registers overloads for lists and strings under the same names.
            if torch._C._dispatch_has_kernel(overload.name()) or base_name == "sym_size":
                return overload
    raise ValueError(f"the operator {name[:100]!r} is not one that a ticket may hold")
