"""Upper bounds on the RAM and flash that an int8 C export takes on a 32-bit Cortex-M."""

from dataclasses import dataclass
from typing import Self

from torch import nn

from lottery.errors import InputError
from lottery.int8.activations import MIN_OUTPUTS, has_parameters
from lottery.int8.feature_maps import FeatureMap
from lottery.int8.lowering import lower_model
from lottery.int8.memory_plan import MemoryPlan
from lottery.layer_graph.layers import Average, Layer, MaxPool, Product, Sum

# Upper bounds for gcc 12 at -Os, -O2 and -O3, from a Cortex-M0+ to a Cortex-M7.
_STACK_BYTES, _STACK_BYTES_PER_SOURCE = 512, 20
_BASE_CODE_BYTES = 4000
_CODE_BYTES = {MaxPool: 1200, Average: 500, Product: 700}
_SUM_KERNEL_BYTES = {"sigmoid": 900, "silu": 900}
_DEFAULT_SUM_KERNEL_BYTES = 420

# The sizes of the C structures, and of each channel's record.
_LAYER_BYTES, _SOURCE_BYTES, _STEP_BYTES = 64, 12, 8
_CHANNEL_BYTES = {Sum: 4, MaxPool: 2, Average: 6, Product: 9}
_PARAMETER_BYTES = 3


@dataclass(frozen=True)
class Footprint:
    ram_bytes: int
    """The input image, the logits, the scratch memory and the stack of `model_predict_rgb`."""
    flash_bytes: int
    """The code and the tables that `model_predict_rgb` reaches."""

    @classmethod
    def from_plan(cls, plan: MemoryPlan, size: tuple[int, int]) -> Self:
        layers = list(plan.maps)
        logit_bytes = 4 * layers[-1].shape[0]
        stack_bytes = 2 * len(layers) + _STACK_BYTES_PER_SOURCE * count_max_sources(layers)
        code_bytes = _BASE_CODE_BYTES
        code_bytes += sum(_CODE_BYTES.get(kind, 0) for kind in set(map(type, layers)))
        code_bytes += sum(
            _SUM_KERNEL_BYTES.get(activation, _DEFAULT_SUM_KERNEL_BYTES)
            for activation, _ in set(list_sum_kernels(layers).values())
        )
        table_bytes = _STEP_BYTES * len(plan.steps) + sum(map(_count_bytes, plan.maps.values()))
        return cls(
            get_min_ram_bytes(size) + stack_bytes + logit_bytes + plan.scratch_bytes,
            code_bytes + table_bytes + logit_bytes,
        )


def compute_footprint(model: nn.Module, size: tuple[int, int]) -> Footprint | None:
    """Return the footprint of `model`, which is in eval mode, or None if it has no int8 export."""
    try:
        graph = lower_model(model, size)
    except InputError:
        return None
    return Footprint.from_plan(MemoryPlan(graph.layers), size)


def get_min_ram_bytes(size: tuple[int, int]) -> int:
    """Return a lower bound on `ram_bytes` for any network, however far it is pruned."""
    return 3 * size[0] * size[1] + _STACK_BYTES


def list_sum_kernels(layers: list[Layer]) -> dict[Layer, tuple[str, int]]:
    """Return each `Sum`'s variant of the kernel: its activation, and its column stride."""
    return {
        layer: (
            "logit" if layer is layers[-1] else layer.activation.replace("linear", "relu"),
            layer.terms[0].stride[1] if layer.terms else 1,
        )
        for layer in layers
        if isinstance(layer, Sum)
    }


def count_max_sources(layers: list[Layer]) -> int:
    return max(1, *(len(layer.sources) for layer in layers))


def _count_bytes(feature_map: FeatureMap) -> int:
    layer = feature_map.layer
    channel_bytes = _CHANNEL_BYTES.get(type(layer), 0)
    channel_bytes += len(feature_map.term_tables[1:])  # The multipliers.
    if isinstance(layer, Sum) and has_parameters(layer.activation):
        channel_bytes += _PARAMETER_BYTES
    if feature_map.is_padded and (not isinstance(layer, Sum) or layer.activation in MIN_OUTPUTS):
        channel_bytes += 1  # The zero point.
    term_bytes = sum(t.byte_count + 4 * len(t.tap_dy) for t in feature_map.term_tables)
    struct_bytes = _LAYER_BYTES + _SOURCE_BYTES * len(layer.sources)
    return struct_bytes + channel_bytes * layer.shape[0] + term_bytes
