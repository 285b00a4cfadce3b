"""The loops of the fused layers, which Numba compiles once and caches on disk.

A feature map is an array of vectors, each of which holds one value of every image. An *address* is
the index of a pixel's first vector, and its channels follow. Weights are sorted by output channel:

    starts[channel]    the first weight of that output channel
    offsets[weight]    the vector that a weight reads, relative to the input's address

The backward pass replaces a map with its gradient before its activation, and adds each channel of
that to `bias_sums`.

Each sum is computed within one of `part_count` parts, so no result depends on `part_count`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from lottery.training.fused.vectors import (
    PARTIAL_COUNT,
    add_partial_sums,
    fill_vector,
    load_vector,
    prefetch_vector,
    select_if_greater,
    store_vector,
)
from lottery.training.numba_kernels import compile_kernel

type Floats = NDArray[np.float32]
type Indices = NDArray[np.int32]

IDENTITY, RELU, HARD_SWISH, HARD_SIGMOID = range(4)
"""The activations. A negated one multiplies by the derivative instead."""

_compile_kernel = compile_kernel(Path(__file__).with_name("vectors.py"), parallel=True)
_compile_helper: Callable[[Any], Callable[..., Any]] = njit(forceinline=True, _nrt=False)  # type: ignore[call-overload]
"""Without `_nrt=False`, every call counts references to its arrays, which doubles the time."""
_to_index = np.uint64  # A signed index is checked for wraparound.


@_compile_helper
def _get_part_range(part: int, part_count: int, count: int) -> tuple[int, int]:
    index = np.int64(part)  # The index of `prange` is unsigned.
    return int(index * count // part_count), int((index + 1) * count // part_count)


@_compile_helper
def _prefetch_pixel(
    targets: Floats, saved: Floats, sources: Floats, addresses: Indices, pixel: int, channel: int
) -> None:
    row = _to_index(min(pixel, len(addresses) - 1))
    prefetch_vector(targets, addresses[row, 0] + channel)
    prefetch_vector(saved, addresses[row, 0] + channel)
    prefetch_vector(sources, addresses[row, 1] + channel)


@_compile_helper
def _store_activated(outputs: Floats, saved: Floats, index: int, x: Any, activation: int) -> Any:
    """Store and return the activation of `x`. If its derivative needs `x`, put that in `saved`."""
    zero, one, half = fill_vector(0), fill_vector(1), fill_vector(0.5)
    if activation == RELU:
        x = select_if_greater(zero, x, zero, x)
    elif activation == -RELU:
        x = select_if_greater(load_vector(outputs, index), zero, x, zero)
    elif activation > 0:
        store_vector(saved, index, x)
        gate = x * fill_vector(1 / 6) + half
        gate = select_if_greater(zero, gate, zero, select_if_greater(gate, one, one, gate))
        x = x * gate if activation == HARD_SWISH else gate
    elif activation < 0:
        z = load_vector(saved, index)
        if activation == -HARD_SWISH:
            slope = select_if_greater(fill_vector(3), z, z * fill_vector(1 / 3) + half, one)
        else:
            slope = select_if_greater(fill_vector(3), z, fill_vector(1 / 6), zero)
        x = select_if_greater(z, fill_vector(-3), x * slope, zero)
    store_vector(outputs, index, x)
    return x


@_compile_helper
def _store_tile(
    arrays: tuple[Floats, ...],
    addresses: Indices,
    first_pixel: int,
    tile_size: int,
    channel: int,
    sums: Any,
    activation: int,
) -> None:
    """Complete a convolution's `sums` for one channel of up to four pixels."""
    (outputs, saved, inputs, addends, scales, biases), (a, b, c, d) = arrays, sums
    scale, bias = fill_vector(scales[_to_index(channel)]), fill_vector(biases[_to_index(channel)])
    for pixel in range(first_pixel, min(first_pixel + tile_size, len(addresses))):
        x = a * scale + bias
        if len(addends):
            x += load_vector(addends, addresses[_to_index(pixel), 2] + channel)
        _store_activated(outputs, saved, addresses[_to_index(pixel), 0] + channel, x, activation)
        _prefetch_pixel(outputs, saved, inputs, addresses, pixel + tile_size, channel)
        a, b, c = b, c, d


@_compile_kernel
def convolve(
    outputs: Floats,
    saved: Floats,
    inputs: Floats,
    addends: Floats,
    addresses: Indices,
    starts: Indices,
    offsets: Indices,
    values: Floats,
    scales: Floats,
    biases: Floats,
    activation: int,
    part_count: int,
) -> None:
    """Store `activation(convolution * scales + biases + addends)`. `addends` may be empty.

    A row of `addresses` has those of one pixel in `outputs`, `inputs` and `addends`.
    """
    for part in prange(part_count):
        channel_count, last_pixel = len(scales), len(addresses) - 1
        item, end = _get_part_range(part, part_count, (last_pixel // 4 + 1) * channel_count)
        while item < end:
            pixel, first_channel = item // channel_count * 4, item % channel_count
            end_channel = min(channel_count, first_channel + end - item)
            item += end_channel - first_channel
            # Four pixels share each weight. The last tile repeats its last pixel.
            pixel_b, pixel_c = min(pixel + 1, last_pixel), min(pixel + 2, last_pixel)
            pixel_d = min(pixel + 3, last_pixel)
            input_a, input_b = addresses[pixel, 1], addresses[pixel_b, 1]
            input_c, input_d = addresses[pixel_c, 1], addresses[pixel_d, 1]
            for channel in range(first_channel, end_channel):
                a = b = c = d = fill_vector(0)
                for k in range(starts[_to_index(channel)], starts[_to_index(channel + 1)]):
                    weight, offset = fill_vector(values[_to_index(k)]), offsets[_to_index(k)]
                    a += weight * load_vector(inputs, input_a + offset)
                    b += weight * load_vector(inputs, input_b + offset)
                    c += weight * load_vector(inputs, input_c + offset)
                    d += weight * load_vector(inputs, input_d + offset)
                arrays = outputs, saved, inputs, addends, scales, biases
                _store_tile(arrays, addresses, pixel, 4, channel, (a, b, c, d), activation)


@_compile_kernel
def convolve_dense(
    outputs: Floats,
    saved: Floats,
    inputs: Floats,
    addends: Floats,
    addresses: Indices,
    starts: Indices,
    offsets: Indices,
    values: Floats,
    scales: Floats,
    biases: Floats,
    activation: int,
    part_count: int,
) -> None:
    """Run `convolve` for an even number of channels that all have the same `offsets`.

    Two channels share each input that is loaded, which makes it about 1.5 times as fast.
    """
    for part in prange(part_count):
        pair_count, last_pixel, row_size = len(scales) // 2, len(addresses) - 1, starts[1]
        item, end = _get_part_range(part, part_count, (last_pixel // 3 + 1) * pair_count)
        while item < end:
            pixel, first_pair = item // pair_count * 3, item % pair_count
            end_pair = min(pair_count, first_pair + end - item)
            item += end_pair - first_pair
            pixel_b, pixel_c = min(pixel + 1, last_pixel), min(pixel + 2, last_pixel)
            input_a, input_b = addresses[pixel, 1], addresses[pixel_b, 1]
            input_c = addresses[pixel_c, 1]
            for pair in range(first_pair, end_pair):
                a = b = c = d = e = f = fill_vector(0)
                first = 2 * pair * row_size
                for k in range(row_size):
                    weight, offset = (
                        fill_vector(values[_to_index(first + k)]),
                        offsets[_to_index(k)],
                    )
                    next_weight = fill_vector(values[_to_index(first + row_size + k)])
                    x = load_vector(inputs, input_a + offset)
                    a, d = a + weight * x, d + next_weight * x
                    x = load_vector(inputs, input_b + offset)
                    b, e = b + weight * x, e + next_weight * x
                    x = load_vector(inputs, input_c + offset)
                    c, f = c + weight * x, f + next_weight * x
                for channel in range(2 * pair, 2 * pair + 2):
                    arrays = outputs, saved, inputs, addends, scales, biases
                    _store_tile(arrays, addresses, pixel, 3, channel, (a, b, c, c), activation)
                    a, b, c = d, e, f


@_compile_kernel
def propagate_gradients(
    inputs: Floats,
    saved: Floats,
    bias_sums: Floats,
    output_gradients: Floats,
    addends: Floats,
    addresses: Indices,
    starts: Indices,
    offsets: Indices,
    origins: Indices,
    values: Floats,
    scales: Floats,
    correlations: Floats,
    activation: int,
    part_count: int,
) -> None:
    """Run the backward pass of `convolve`, and add `addends` to the gradient of `inputs`.

    Here the weights are sorted by input channel. A row of `origins` has a weight's index in
    `values` and its output channel, and `correlations` gets the gradient of each scaled weight.
    A row of `addresses` has those of one pixel in `inputs`, `output_gradients` and `addends`.
    """
    for part in prange(part_count):
        first_channel, end_channel = _get_part_range(part, part_count, len(bias_sums))
        first, end = starts[first_channel], starts[end_channel]
        weights = np.empty(end - first, np.float32)
        sums = np.empty((end - first, PARTIAL_COUNT), np.float32)
        for k in range(first, end):
            value = values[_to_index(origins[_to_index(k), 0])]
            weights[_to_index(k - first)] = value * scales[_to_index(origins[_to_index(k), 1])]
            for lane in range(PARTIAL_COUNT):
                sums[_to_index(k - first), lane] = 0
        last_pixel, zero = len(addresses) - 1, fill_vector(0)
        # Three pixels share each weight, and each gradient is loaded once for both products.
        for pixel in range(0, last_pixel + 1, 3):
            pixel_b, pixel_c = min(pixel + 1, last_pixel), min(pixel + 2, last_pixel)
            output_a, output_b = addresses[pixel, 1], addresses[pixel_b, 1]
            output_c = addresses[pixel_c, 1]
            for channel in range(first_channel, end_channel):
                a = b = c = x_b = x_c = total = zero
                x_a = load_vector(inputs, addresses[_to_index(pixel), 0] + channel)
                if pixel_b > pixel:
                    x_b = load_vector(inputs, addresses[_to_index(pixel_b), 0] + channel)
                if pixel_c > pixel_b:
                    x_c = load_vector(inputs, addresses[_to_index(pixel_c), 0] + channel)
                for k in range(starts[_to_index(channel)], starts[_to_index(channel + 1)]):
                    weight = fill_vector(weights[_to_index(k - first)])
                    offset = offsets[_to_index(k)]
                    y = load_vector(output_gradients, output_a + offset)
                    a += weight * y
                    products = x_a * y
                    y = load_vector(output_gradients, output_b + offset)
                    b += weight * y
                    products += x_b * y
                    y = load_vector(output_gradients, output_c + offset)
                    c += weight * y
                    add_partial_sums(sums, k - first, products + x_c * y)
                for row in range(pixel, pixel_c + 1):
                    if len(addends):
                        a += load_vector(addends, addresses[_to_index(row), 2] + channel)
                    index = addresses[_to_index(row), 0] + channel
                    total += _store_activated(inputs, saved, index, a, -activation)
                    a, b = b, c
                    _prefetch_pixel(inputs, saved, output_gradients, addresses, row + 3, channel)
                add_partial_sums(bias_sums, channel, total)
        for k in range(first, end):
            correlation = np.float32(0)
            for lane in range(PARTIAL_COUNT):
                correlation += sums[_to_index(k - first), lane]
            correlations[_to_index(origins[_to_index(k), 0])] = correlation


@compile_kernel(fastmath={"reassoc", "contract"})
def split_correlations(
    correlations: Floats, starts: Indices, values: Floats, scales: Floats
) -> tuple[Floats, Floats]:
    """Return the gradients of `values` and `scales`, from those of their products."""
    value_gradients, scale_gradients = np.empty_like(values), np.empty_like(scales)
    for channel, scale in enumerate(scales):
        total, first = np.float32(0), _to_index(starts[channel])
        for k in range(starts[channel + 1] - starts[channel]):
            index = first + _to_index(k)
            total += correlations[index] * values[index]
            value_gradients[index] = correlations[index] * scale
        scale_gradients[channel] = total
    return value_gradients, scale_gradients


@_compile_kernel
def sum_pixels(
    outputs: Floats,
    saved: Floats,
    bias_sums: Floats,
    inputs: Floats,
    factors: Floats,
    addresses: Indices,
    activation: int,
    part_count: int,
) -> None:
    """Store the activated sum of `inputs * factors`, or the mean if `factors` is empty.

    A row of `addresses` has those of one pixel in `inputs` and `factors`.
    """
    for part in prange(part_count):
        first_channel, end_channel = _get_part_range(part, part_count, len(bias_sums))
        factor = fill_vector(1 / len(addresses))
        for channel in range(first_channel, end_channel):
            store_vector(outputs, channel, fill_vector(0))
        for pixel in range(len(addresses)):
            source, factor_source = addresses[pixel, 0], addresses[pixel, 1]
            for channel in range(first_channel, end_channel):
                if len(factors):
                    factor = load_vector(factors, factor_source + channel)
                x = load_vector(inputs, source + channel) * factor
                store_vector(outputs, channel, load_vector(outputs, channel) + x)
        for channel in range(first_channel, end_channel):
            x = _store_activated(outputs, saved, channel, load_vector(outputs, channel), activation)
            add_partial_sums(bias_sums, channel, x)


@_compile_kernel
def scale_pixels(
    outputs: Floats,
    saved: Floats,
    bias_sums: Floats,
    inputs: Floats,
    addresses: Indices,
    scales: Floats,
    totals: Floats,
    activation: int,
    part_count: int,
) -> None:
    """Store `activation(inputs * scales + totals / pixel count)`. The last two have one pixel.

    A row of `addresses` has those of one pixel in `outputs` and `inputs`.
    """
    for part in prange(part_count):
        first_channel, end_channel = _get_part_range(part, part_count, len(bias_sums))
        share = fill_vector(1 / len(addresses))
        for pixel in range(len(addresses)):
            output, source = addresses[pixel, 0], addresses[pixel, 1]
            for channel in range(first_channel, end_channel):
                x = load_vector(inputs, source + channel) * load_vector(scales, channel)
                x += load_vector(totals, channel) * share
                x = _store_activated(outputs, saved, output + channel, x, activation)
                add_partial_sums(bias_sums, channel, x)
