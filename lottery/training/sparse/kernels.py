"""The loops of a sparse convolution on a CPU, which Numba compiles once and caches on disk.

A feature map is height × channels × (width × images), so a weight multiplies one row of every image
as one vector. The weights are sorted by output channel and then by tap of the kernel:

    starts[channel * taps + tap]   the first weight of that output channel and tap
    channels[weight]               the input channel that a weight reads
    sources[row, tap]              the input row that a tap reads, or -1 in the padding
    runs[tap]                      a tap's start in the output row and in the input row, and length

Each sum belongs to one thread, so results do not depend on the number of threads.
"""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from lottery.training.numba_kernels import compile_kernel

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

# NaN and infinity must propagate, because they signal divergence.
_compile_kernel = compile_kernel(parallel=True, fastmath={"reassoc", "contract"})
_to_index = np.uint64  # The wraparound check on a signed index prevents vectorization.


@_compile_kernel
def convolve(
    outputs: Floats,
    inputs: Floats,
    values: Floats,
    starts: Indices,
    channels: Indices,
    sources: Indices,
    runs: Indices,
) -> None:
    (height, out_channels, out_length), (_, in_channels, in_length), tap_count = (
        outputs.shape,
        inputs.shape,
        len(runs),
    )
    x, y = inputs.ravel(), outputs.ravel()
    for index in prange(height * out_channels):
        row, out_channel = divmod(np.int64(index), out_channels)
        for i in range(out_length):
            y[_to_index(index * out_length) + _to_index(i)] = 0
        for tap in range(tap_count):
            if sources[row, tap] < 0:
                continue
            offset, length = _to_index(index * out_length + runs[tap, 0]), runs[tap, 2]
            base = sources[row, tap] * in_channels * in_length + runs[tap, 1]
            first, end = (
                starts[out_channel * tap_count + tap],
                starts[out_channel * tap_count + tap + 1],
            )
            unrolled_end = end - (end - first) % 4
            for k in range(
                first, unrolled_end, 4
            ):  # Unrolled: one load and store for four weights.
                a, b = (
                    _to_index(base + channels[k] * in_length),
                    _to_index(base + channels[k + 1] * in_length),
                )
                c, d = (
                    _to_index(base + channels[k + 2] * in_length),
                    _to_index(base + channels[k + 3] * in_length),
                )
                wa, wb, wc, wd = values[k], values[k + 1], values[k + 2], values[k + 3]
                for i in range(length):
                    u = _to_index(i)
                    y[offset + u] += wa * x[a + u] + wb * x[b + u] + wc * x[c + u] + wd * x[d + u]
            for k in range(unrolled_end, end):
                a, wa = _to_index(base + channels[k] * in_length), values[k]
                for i in range(length):
                    y[offset + _to_index(i)] += wa * x[a + _to_index(i)]


@_compile_kernel
def correlate(
    outputs: Floats,
    inputs: Floats,
    gradient: Floats,
    starts: Indices,
    channels: Indices,
    sources: Indices,
    runs: Indices,
) -> None:
    """Add to each weight's `gradient`, where `outputs` is the gradient of the output."""
    (height, out_channels, out_length), (_, in_channels, in_length), tap_count = (
        outputs.shape,
        inputs.shape,
        len(runs),
    )
    x, y = inputs.ravel(), outputs.ravel()
    for row in range(height):
        for out_channel in prange(out_channels):
            for tap in range(tap_count):
                if sources[row, tap] < 0:
                    continue
                offset, length = (
                    _to_index((row * out_channels + out_channel) * out_length + runs[tap, 0]),
                    runs[tap, 2],
                )
                base = sources[row, tap] * in_channels * in_length + runs[tap, 1]
                for k in range(
                    starts[out_channel * tap_count + tap], starts[out_channel * tap_count + tap + 1]
                ):
                    a, total = _to_index(base + channels[k] * in_length), np.float32(0)
                    for i in range(length):
                        total += y[offset + _to_index(i)] * x[a + _to_index(i)]
                    gradient[k] += total
