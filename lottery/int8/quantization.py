"""Post-training quantization, with a scale for each channel of the weights and of the maps.

Each layer is calibrated on the integer outputs of the layers before it. No result depends on the
order of a floating-point sum over images, so every machine derives the same network from a ticket.
"""

import zlib
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lottery.int8.activations import ACCUMULATOR_BITS, GATE_BITS, GATE_SPANS, MIN_OUTPUTS
from lottery.int8.lowering import Int8Graph, lower_model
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
    Quantization,
    split_batches,
    sum_by_channel,
)
from lottery.int8.rounding import MAX_WEIGHT, round_weights
from lottery.layer_graph.layers import Average, FloatArray, Image, Layer, MaxPool, Sum

CALIBRATION_IMAGE_COUNT = 128
MAX_ACCUMULATOR = 2_000_000_000
_MIN_IMAGE_COUNT, _MAX_CALIBRATION_PIXELS = 16, 2**22
_RANGE_MARGIN = 0.6
_MAX_MULTIPLIER = 255
"""A weight times its channel's multiplier fits in 16 bits."""
_MAX_SLOPE, _MAX_GAIN = 2**15 - 1, 2**14 - 1
_EPSILON = 1e-12

Batches = list[list[Tensor]]
"""The input maps of one layer, for each batch of calibration images."""


def quantize_model(model: nn.Module, train_images: Pixels) -> Int8Network:
    """Quantize `model`, which is in eval mode. The order of `train_images` has no effect."""
    graph = lower_model(model, (train_images.shape[1], train_images.shape[2]))
    images = _select_calibration_images(train_images)
    caches = [MapCache(graph, batch) for batch in split_batches(images, graph)]
    layers: dict[Layer, Int8Layer] = {}
    for layer in graph.layers:
        batches = [cache.get_inputs(layer) for cache in caches]
        inputs = [layers[source].output for source in layer.sources]
        layers[layer] = _quantize_layer(graph, layer, inputs, batches)
        for cache, batch in zip(caches, batches, strict=True):
            cache.store_output(layer, layers[layer].compute_output(batch))
    logit_scales = layers[layer].output.scale / 2**ACCUMULATOR_BITS
    return Int8Network(graph, layers, logit_scales.astype(np.float32))


def _select_calibration_images(images: Pixels) -> Pixels:
    """Select calibration images by their checksums, which are independent of order and class."""
    count = max(_MIN_IMAGE_COUNT, _MAX_CALIBRATION_PIXELS // images[0, ..., 0].size)
    checksums = [zlib.crc32(image.tobytes()) for image in images]
    return images[np.argsort(checksums)[: min(count, CALIBRATION_IMAGE_COUNT)]]


def _quantize_layer(
    graph: Int8Graph, layer: Layer, inputs: list[Quantization], batches: Batches
) -> Int8Layer:
    if isinstance(layer, Image):
        scale = layer.scale / 255
        return Int8Layer(output=Quantization(scale, -layer.shift / scale))
    if isinstance(layer, Sum):
        return _SumQuantizer(layer, inputs, batches).quantize(is_head=layer is graph.layers[-1])
    channels = graph.source_channels[layer]
    first = Quantization(inputs[0].scale[channels[0]], inputs[0].zero[channels[0]])
    if isinstance(layer, MaxPool):
        return Int8MaxPool(output=first, layer=layer, channels=channels[0])
    is_average = isinstance(layer, Average)
    unit = first.scale * (2.0**-MEAN_BITS if is_average else inputs[1].scale[channels[1]])
    draft = Int8Rescaling(
        output=first, layer=layer, inputs=inputs, channels=channels, gains=channels[0]
    )
    low, high = _find_range([_find_extremes(draft.compute_unscaled(batch)) for batch in batches])
    low, high = _get_margin(layer) * low.clip(max=0), _get_margin(layer) * high.clip(0)
    gains = np.floor(255 * 2**RESCALING_BITS / (high - low).clip(1)).clip(1, _MAX_GAIN)
    step = 2**RESCALING_BITS / gains
    output = Quantization(unit * step, np.round(-low / step).clip(0, 255))
    return replace(draft, output=output, gains=gains.astype(np.intp))


class _SumQuantizer:
    def __init__(self, layer: Sum, inputs: list[Quantization], batches: Batches) -> None:
        self._layer, self._inputs, self._batches = layer, inputs, batches
        # With the sources' scales folded in, a weight multiplies a byte.
        self._weights = [
            terms.weight * source.scale[terms.channel]
            for terms, source in zip(layer.terms, inputs, strict=True)
        ]
        self._max_weights = np.zeros((len(inputs), layer.shape[0]))
        for maxima, terms, weights in zip(
            self._max_weights, layer.terms, self._weights, strict=True
        ):
            np.maximum.at(maxima, terms.out, abs(weights))
        self._min_units = self._max_weights.max(0, initial=_EPSILON) / (
            MAX_WEIGHT * _MAX_MULTIPLIER
        )
        # The factor 5 covers rounded weights, and the zero points in the bias.
        max_totals = 5 * 255 * sum_by_channel(layer, [abs(weights) for weights in self._weights])
        self._min_units = self._min_units.clip((max_totals + abs(layer.bias)) / MAX_ACCUMULATOR)
        self._image_means = [
            _compute_image_means([batch[index] for batch in batches])
            for index in range(len(inputs))
        ]

    def quantize(self, *, is_head: bool) -> Int8Sum:
        activation, one = self._layer.activation, 2**ACCUMULATOR_BITS
        scale = one * self._min_units
        low = np.zeros_like(scale)
        if not is_head and activation not in ("sigmoid", "hardsigmoid"):
            low, high = self._find_output_range()
            scale = np.maximum(scale, (high - low).clip(_EPSILON) / 255)
        parameters = np.round(6 / scale).clip(0, 255)
        if activation in GATE_SPANS:
            slope_per_scale = 2 ** (16 + GATE_BITS) / (one * GATE_SPANS[activation])
            slopes = np.ceil(scale * slope_per_scale)
            scale, parameters = slopes / slope_per_scale, slopes.clip(max=_MAX_SLOPE)
        zero = np.round(-low / scale).clip(0, 255)
        quantized = self._round_weights(scale / one, is_draft=False)
        offsets = (
            0 if is_head or activation in GATE_SPANS else one * zero.astype(np.intp) + one // 2
        )
        if activation in ("sigmoid", "hardsigmoid"):
            scale = np.full_like(scale, 1 / 255)
        return replace(
            quantized,
            output=Quantization(scale, zero),
            biases=quantized.biases + offsets,
            parameters=parameters.astype(np.intp),
        )

    def _find_output_range(self) -> tuple[FloatArray, FloatArray]:
        draft, activation = (
            self._round_weights(self._min_units, is_draft=True),
            self._layer.activation,
        )
        extremes = [_find_extremes(draft.compute_accumulators(batch)) for batch in self._batches]
        low, high = np.array(_find_range(extremes)) * self._min_units * _get_margin(self._layer)
        max_output = 6 if activation == "relu6" else np.inf
        return low.clip(MIN_OUTPUTS.get(activation, 0), 0), high.clip(0, max_output)

    def _round_weights(self, units: FloatArray, *, is_draft: bool) -> Int8Sum:
        """Return the layer whose accumulators count in the real `units`, without its activation."""
        # The offset keeps a quotient that is a whole number but for rounding error from rising.
        multipliers = np.ceil(self._max_weights / (MAX_WEIGHT * units) - 1e-6).clip(1)
        all_weights, mean_errors = [], []
        for index, terms in enumerate(self._layer.terms):
            source, image_means = self._inputs[index], self._image_means[index]
            exact = self._weights[index] / (units * multipliers[index])[terms.out]
            weights = exact.round() if is_draft else round_weights(terms, exact, image_means)
            all_weights.append(weights.astype(np.intp))
            # The bias makes up for the mean error of the weights, and of the image's zero point.
            means = image_means.mean(1)
            errors = exact * (means - source.zero)[terms.channel]
            errors -= weights * (means - source.zero_points)[terms.channel]
            mean_errors.append(errors * multipliers[index, terms.out])
        biases = self._layer.bias / units + sum_by_channel(self._layer, mean_errors)
        return Int8Sum(
            output=Quantization(units, 0 * units),
            layer=self._layer,
            inputs=self._inputs,
            weights=all_weights,
            multipliers=multipliers.astype(np.intp),
            biases=biases.round().astype(np.intp),
            parameters=np.zeros(len(units), np.intp),
        )


def _get_margin(layer: Layer) -> float:
    """Return the factor on a calibrated range. Other images exceed it most in a small map."""
    return float(1 + _RANGE_MARGIN / np.sqrt(np.sqrt(layer.size[0] * layer.size[1])))


def _compute_image_means(batches: list[Tensor]) -> FloatArray:
    sums = torch.cat([batch.sum((2, 3), dtype=torch.int32) for batch in batches])
    means: FloatArray = np.ascontiguousarray(sums.numpy().T) / batches[0][0, 0].numel()
    return means


def _find_extremes(values: Tensor) -> Tensor:
    return torch.stack([values.amin((0, 2, 3)), values.amax((0, 2, 3))])


def _find_range(extremes: list[Tensor]) -> tuple[FloatArray, FloatArray]:
    values = torch.cat(extremes).double().numpy()
    return values.min(0), values.max(0)
