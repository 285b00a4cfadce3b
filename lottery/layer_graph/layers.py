"""The intermediate representation of the C export: five layer types, for one image."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

IntArray = NDArray[np.intp]
FloatArray = NDArray[np.float64]
Shape = tuple[int, int, int]
"""The channel count, height and width of a feature map."""

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda values: values,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "hardsigmoid": functional.hardsigmoid,
    "hardswish": functional.hardswish,
    "sigmoid": functional.sigmoid,
    "silu": functional.silu,
}
"""The activations by PyTorch name. `enum activation` in `kernels.c` has them in upper case."""


@dataclass(eq=False)
class Layer:
    shape: Shape

    @property
    def sources(self) -> list[Layer]:
        return []

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[1:]


@dataclass(eq=False)
class Image(Layer):
    scale: FloatArray
    shift: FloatArray


@dataclass(frozen=True, eq=False)
class Terms:
    """The non-zero weights that read one source layer, as parallel arrays.

    Each term adds `weight` × source[`channel`, y × stride + `dy`, x × stride + `dx`] to the
    output channel `out`.
    """

    source: Layer
    stride: tuple[int, int]
    out: IntArray
    channel: IntArray
    dy: IntArray
    dx: IntArray
    weight: FloatArray

    @classmethod
    def create_identity(cls, source: Layer) -> Self:
        channels = np.arange(source.shape[0])
        return cls(
            source, (1, 1), channels, channels, 0 * channels, 0 * channels, np.ones(len(channels))
        )

    def select_terms(self, mask: NDArray[np.bool_]) -> Self:
        if mask.all():
            return self
        arrays = ("out", "channel", "dy", "dx", "weight")
        return replace(self, **{name: getattr(self, name)[mask] for name in arrays})

    def compute_padding(self, size: tuple[int, int]) -> IntArray:
        """Return the padding in pixels that each term reads, for an output of `size`."""
        sides = zip((self.dy, self.dx), size, self.stride, self.source.size, strict=True)
        distances = [np.maximum(-d, d + (n - 1) * step - (side - 1)) for d, n, step, side in sides]
        padding: IntArray = np.maximum(*distances).clip(0)
        return padding

    def is_reading_pixels(self, size: tuple[int, int]) -> NDArray[np.bool_]:
        """Return a mask that is false for the terms that read only padding, as on a small map."""
        sides = zip((self.dy, self.dx), size, self.stride, self.source.size, strict=True)
        in_rows, in_columns = ((d < side) & (d >= (1 - n) * step) for d, n, step, side in sides)
        return in_rows & in_columns


@dataclass(eq=False)
class Sum(Layer):
    """A convolution or linear layer, fused with the batch norms and additions that follow it."""

    terms: list[Terms]
    bias: FloatArray
    activation: str = "linear"

    @property
    def sources(self) -> list[Layer]:
        return [terms.source for terms in self.terms]


@dataclass(eq=False)
class Channelwise(Layer):
    """A layer in which each output channel reads only the same channel of its sources."""

    source: Layer

    @property
    def sources(self) -> list[Layer]:
        return [self.source]


@dataclass(frozen=True)
class Window:
    size: int
    stride: int
    padding: int


@dataclass(eq=False)
class MaxPool(Channelwise):
    rows: Window
    columns: Window


@dataclass(eq=False)
class Average(Channelwise):
    rows: list[tuple[int, int]]
    """The start and end index of each window's rows. `columns` has the same form."""
    columns: list[tuple[int, int]]


@dataclass(eq=False)
class Product(Channelwise):
    gate: Layer
    """The second factor, which has the size of `source` or one pixel per channel."""

    @property
    def sources(self) -> list[Layer]:
        return [self.source, self.gate]


def sort_layers(output: Layer) -> list[Layer]:
    """Return `output` and the layers that it depends on, in topological order."""
    graph: dict[Layer, list[Layer]] = {}
    pending = [output]
    while pending:
        if (layer := pending.pop()) not in graph:
            graph[layer] = layer.sources
            pending += layer.sources
    return list(TopologicalSorter(graph).static_order())
