"""Quantization-aware fine-tuning: the int8 network learns to reproduce the float model's outputs.

The scales stay as they were calibrated. Gradients pass straight through every rounding.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lottery.int8.activations import ACCUMULATOR_BITS, GATE_BITS, GATE_SPANS
from lottery.int8.convolution import Convolution, select_channels
from lottery.int8.network import (
    MEAN_BITS,
    RESCALING_BITS,
    Int8Layer,
    Int8MaxPool,
    Int8Network,
    Int8Rescaling,
    Int8Sum,
    MapCache,
    Pixels,
    sum_by_channel,
    to_channel_tensor,
    to_image_map,
)
from lottery.int8.rounding import MAX_WEIGHT
from lottery.layer_graph.conversion import omits_logit_offset
from lottery.layer_graph.layers import ACTIVATIONS, Average, FloatArray, IntArray
from lottery.models.inputs import to_inputs
from lottery.models.tracing import trace_model

STEP_COUNT = 100
_BATCH_SIZE = 16
_WEIGHT_RATE, _BIAS_RATE = 0.02, 0.02
"""Adam's learning rates, in steps of a weight and of an output."""


def fine_tune_network(
    network: Int8Network, model: nn.Module, train_images: Pixels, step_count: int = STEP_COUNT
) -> Int8Network:
    """Return `network` after training on the logits of `model`, from which it was quantized."""
    sums = {k: _TrainableSum(v) for k, v in network.layers.items() if isinstance(v, Int8Sum)}
    optimizer = torch.optim.Adam(
        [
            {"params": [w for layer in sums.values() for w in layer.weights], "lr": _WEIGHT_RATE},
            {"params": [layer.bias_change for layer in sums.values()], "lr": _BIAS_RATE},
        ]
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    *hidden_layers, head = network.graph.layers
    ignores_offset = omits_logit_offset(
        trace_model(model, torch.zeros(1, 3, *train_images.shape[1:3]))
    )
    rng = np.random.default_rng(0)
    for _ in range(step_count):
        images = train_images[rng.integers(len(train_images), size=_BATCH_SIZE)]
        with torch.no_grad():
            targets = model(to_inputs(torch.from_numpy(images)))
        maps = MapCache(network.graph, to_image_map(images, network.graph).float())
        for layer in hidden_layers:
            inputs = maps.get_inputs(layer)
            if layer in sums:
                values = sums[layer].compute_output(inputs)
            else:
                values = _compute_fixed_layer(network.layers[layer], inputs)
            maps.store_output(layer, _round_values(values.clamp(0, 255)))
        accumulators = sums[head].compute_accumulators(maps.get_inputs(head)).flatten(1)
        logits = accumulators * torch.from_numpy(network.logit_scales)
        if ignores_offset:
            targets = targets + (logits.detach() - targets).mean(1, keepdim=True)
        loss = functional.mse_loss(logits, targets)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
    tuned = {layer: trainable.to_int8() for layer, trainable in sums.items()}
    return replace(network, layers=network.layers | tuned)


class _TrainableSum:
    def __init__(self, start: Int8Sum) -> None:
        self._start = start
        self._convolutions = [Convolution(terms, start.layer.shape) for terms in start.layer.terms]
        self.weights = [torch.tensor(weights).float().requires_grad_() for weights in start.weights]
        self.bias_change = torch.zeros(start.layer.shape[0], 1, 1, requires_grad=True)

    def compute_accumulators(self, inputs: Sequence[Tensor]) -> Tensor:
        start = self._start
        total: Tensor = _to_floats(start.biases) + self.bias_change * 2**ACCUMULATOR_BITS
        for index, convolution in enumerate(self._convolutions):
            weights = _round_values(self.weights[index].clamp(-MAX_WEIGHT, MAX_WEIGHT))
            kernel = (
                convolution.create_kernel(weights) * _to_floats(start.multipliers[index])[:, None]
            )
            values = inputs[index] - _to_floats(start.inputs[index].zero_points)
            total = total + convolution.convolve(values, kernel)
        return total.expand(len(inputs[0]), *start.layer.shape)

    def compute_output(self, inputs: Sequence[Tensor]) -> Tensor:
        start, accumulators = self._start, self.compute_accumulators(inputs)
        activation, output = start.layer.activation, start.output
        if activation in GATE_SPANS:
            units = start.parameters * GATE_SPANS[activation] / 2 ** (16 + GATE_BITS)
            values = ACTIVATIONS[activation](accumulators * _to_floats(units))
            return values / _to_floats(output.scale) + _to_floats(output.zero)
        values = accumulators.div(2**ACCUMULATOR_BITS).sub(0.5)
        return values.minimum(_to_floats(start.parameters)) if activation == "relu6" else values

    def to_int8(self) -> Int8Sum:
        """Return the trained layer, or the initial one if an accumulator could now overflow."""
        start = self._start
        weights = [
            w.detach().clamp(-MAX_WEIGHT, MAX_WEIGHT).round().long().numpy() for w in self.weights
        ]
        change = (self.bias_change.detach().flatten() * 2**ACCUMULATOR_BITS).round().long().numpy()
        tuned = replace(start, weights=weights, biases=start.biases + change)
        parts = zip(start.layer.terms, weights, start.multipliers, strict=True)
        total = sum_by_channel(start.layer, [abs(w) * m[terms.out] for terms, w, m in parts])
        return tuned if (abs(tuned.biases) + 2 * 255 * total < 2**31 - 256).all() else start


def _compute_fixed_layer(layer: Int8Layer, inputs: Sequence[Tensor]) -> Tensor:
    """Return the differentiable output of a layer without weights, before it is rounded."""
    if isinstance(layer, Int8MaxPool):
        return layer.pool_values(inputs[0])
    if not isinstance(layer, Int8Rescaling):
        return inputs[0]
    factors = [
        select_channels(values - _to_floats(source.zero_points), channels)
        for values, source, channels in zip(inputs, layer.inputs, layer.channels, strict=True)
    ]
    if isinstance(layer.layer, Average):
        unscaled = factors[0].mean((2, 3), keepdim=True) * 2**MEAN_BITS
    else:
        unscaled = factors[0] * factors[1]
    gains = _to_floats(layer.gains / 2**RESCALING_BITS)
    return torch.addcmul(_to_floats(layer.output.zero), unscaled, gains)


def _round_values(values: Tensor) -> Tensor:
    return values + (values.round() - values).detach()


def _to_floats(values: IntArray | FloatArray) -> Tensor:
    return to_channel_tensor(values, torch.float32)
