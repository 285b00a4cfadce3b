"""The integer activation functions. `apply_activation` in the C kernels has the same arithmetic."""

import numpy as np
import torch
from torch import Tensor

ACCUMULATOR_BITS = 12
"""The fractional bits of an accumulator, whose integer part counts steps of the output."""
GATE_BITS = 11
"""A gate is a sigmoid or a hard sigmoid of the accumulator, from 0 to 2 ** GATE_BITS - 1."""
GATE_SPANS = {"hardsigmoid": 6, "hardswish": 6, "sigmoid": 16, "silu": 16}
"""For each activation that has a gate, the width of the input range over which the gate rises."""
MIN_OUTPUTS = {"linear": -np.inf, "hardswish": -0.375, "silu": -0.28}
"""The minimum of each activation that can be negative."""
SIGMOID_TABLE = np.round((2**GATE_BITS - 1) / (1 + np.exp(-np.linspace(-8, 8, 65)))).astype(int)
_TABLE_STEP_BITS = GATE_BITS - 6


def has_parameters(activation: str) -> bool:
    """Return whether each channel stores a parameter and a zero point for `activation`."""
    return activation not in ("linear", "relu")


def apply_activation(
    activation: str, accumulators: Tensor, parameters: Tensor, zero_points: Tensor
) -> Tensor:
    """Return the uint8 outputs. `accumulators` are int32, and are overwritten.

    `parameters` are the maximum outputs of a ReLU6, or the slopes of a gate in units of 2 ** -16.
    Without a gate, the zero point and the rounding offset are part of the bias.
    """
    if activation not in GATE_SPANS:
        outputs = accumulators.bitwise_right_shift_(ACCUMULATOR_BITS).clamp_(0, 255)
        return (outputs.minimum(parameters) if activation == "relu6" else outputs).byte()
    accumulators, half = accumulators.long(), 2 ** (GATE_BITS - 1)
    gates = (accumulators * parameters).bitwise_right_shift_(16).add_(half).clamp_(0, 2 * half - 1)
    if activation in ("sigmoid", "silu"):
        table, indices = torch.from_numpy(SIGMOID_TABLE), gates >> _TABLE_STEP_BITS
        fractions = gates - (indices << _TABLE_STEP_BITS)
        gates = table[indices] + (table.diff()[indices] * fractions >> _TABLE_STEP_BITS)
    if activation in ("sigmoid", "hardsigmoid"):
        return gates.mul_(255).add_(half).bitwise_right_shift_(GATE_BITS).byte()
    shift = ACCUMULATOR_BITS + GATE_BITS
    offsets = (2 * zero_points.long() + 1) << (shift - 1)
    return gates.mul_(accumulators).add_(offsets).bitwise_right_shift_(shift).clamp_(0, 255).byte()
