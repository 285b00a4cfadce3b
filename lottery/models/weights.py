"""A network's tensors with their masks, and the packed form in which they are stored."""

import hashlib
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True, eq=False)
class MaskedTensor:
    """A prunable tensor stored without its frozen zeros, so that its cost falls with pruning."""

    shape: tuple[int, ...]
    indices: NDArray[np.intp]
    """The ascending flat indices of the weights that are kept or frozen at a non-zero value."""
    values: NDArray[np.float32]
    kept: NDArray[np.bool_]
    """Whether the weight at each of `indices` is kept, as opposed to frozen."""
    is_head: bool = False
    """A head is pruned by a separate rule, and does not count as kept or prunable weights."""

    @classmethod
    def from_tensor(cls, tensor: Tensor, mask: Tensor | None = None) -> Self:
        """Convert a dense tensor. If `mask` is None, every weight is kept."""
        values = tensor.numpy().ravel()
        kept = np.ones(values.size, np.bool_) if mask is None else mask.numpy().ravel()
        return cls.from_entries(tuple(tensor.shape), _get_all_indices(values.size), values, kept)

    @classmethod
    def from_entries(
        cls,
        shape: tuple[int, ...],
        indices: NDArray[np.intp],
        values: NDArray[np.float32],
        kept: NDArray[np.bool_],
    ) -> Self:
        indices, values, kept = select_entries(kept | (values != 0), indices, values, kept)
        return cls(shape, indices, values, kept)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kept_count(self) -> int:
        return int(np.count_nonzero(self.kept))

    @property
    def tensor(self) -> Tensor:
        return torch.from_numpy(self._scatter_to_dense(self.values)).view(self.shape)

    @property
    def mask(self) -> Tensor:
        return torch.from_numpy(self._scatter_to_dense(self.kept)).view(self.shape)

    def get_values_at(self, indices: NDArray[np.intp]) -> NDArray[np.float32]:
        return take_indices(self._scatter_to_dense(self.values), indices)

    def pack(self) -> dict[str, Tensor]:
        nonzero = self.values != 0
        return {
            "shape": torch.tensor(self.shape),
            "values": torch.from_numpy(*select_entries(nonzero, self.values)),
            "kept": _compress_bitmap(self._scatter_to_dense(self.kept)),
            "flipped": _compress_bitmap(self._scatter_to_dense(self.kept ^ nonzero)),
        } | ({"head": torch.tensor(True)} if self.is_head else {})

    @classmethod
    def unpack(
        cls, shape: Tensor, values: Tensor, kept: Tensor, flipped: Tensor, *, is_head: bool
    ) -> Self:
        size = math.prod(shape.tolist())
        is_kept, is_flipped = _decompress_bitmap(kept, size), _decompress_bitmap(flipped, size)
        is_stored = is_kept | is_flipped
        indices = _get_all_indices(size) if is_stored.all() else np.flatnonzero(is_stored)
        nonzero = take_indices(is_kept ^ is_flipped, indices)
        entries = np.zeros(len(indices), np.float32)
        entries[nonzero] = values.numpy().reshape(np.count_nonzero(nonzero))
        return cls(tuple(shape.tolist()), indices, entries, take_indices(is_kept, indices), is_head)

    def _scatter_to_dense(self, array: NDArray[Any]) -> NDArray[Any]:
        if len(array) == self.size:
            return array
        dense = np.zeros(self.size, array.dtype)
        dense[self.indices] = array
        return dense


@dataclass(frozen=True, eq=False)
class Weights:
    """A state dict with masks. Its tensors are on the CPU and are never modified in place."""

    layers: dict[str, MaskedTensor]
    others: dict[str, Tensor]
    """The entries of the state dict that have no mask."""

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> Self:
        return cls.from_layers(
            {n: MaskedTensor.from_tensor(tensors[n], mask) for n, mask in masks.items()}, tensors
        )

    @classmethod
    def from_layers(cls, layers: dict[str, MaskedTensor], tensors: Mapping[str, Tensor]) -> Self:
        """Combine `layers` with the remaining entries of the state dict `tensors`."""
        return cls(layers, {name: value for name, value in tensors.items() if name not in layers})

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The dense state dict, in which a frozen weight has its frozen value."""
        return self.others | {name: layer.tensor for name, layer in self.layers.items()}

    @cached_property
    def masks(self) -> dict[str, Tensor]:
        """The mask of each prunable tensor, which is True where a weight is kept."""
        return {name: layer.mask for name, layer in self.layers.items()}

    @property
    def body(self) -> dict[str, MaskedTensor]:
        """The masked layers, excluding a pruned head."""
        return {name: layer for name, layer in self.layers.items() if not layer.is_head}

    @property
    def kept_count(self) -> int:
        return sum(layer.kept_count for layer in self.body.values())

    @property
    def prunable_count(self) -> int:
        return sum(layer.size for layer in self.body.values())

    @property
    def frozen_count(self) -> int:
        """The number of frozen weights, including the head's."""
        return sum(layer.size - layer.kept_count for layer in self.layers.values())

    def get_layer(self, name: str) -> MaskedTensor:
        """Return the layer `name`. An unpruned head is returned with all its weights kept."""
        return self.layers.get(name) or MaskedTensor.from_tensor(self.others[name])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, value in [*sorted(self.tensors.items()), *sorted(self.masks.items())]:
            digest.update(name.encode() + value.numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def packed(self) -> dict[str, Tensor]:
        """The stored form: each masked layer as its non-zero values and two compressed bitmaps."""
        return self.others | {
            f"{name}/{part}": value
            for name, layer in self.layers.items()
            for part, value in layer.pack().items()
        }

    @classmethod
    def unpack(cls, packed: Mapping[str, Tensor]) -> Self:
        names = sorted(get_unpacked_shapes(packed))
        parts = ("shape", "values", "kept", "flipped")
        layers = {
            name: MaskedTensor.unpack(
                *(packed[f"{name}/{part}"] for part in parts), is_head=f"{name}/head" in packed
            )
            for name in names
            if name not in packed
        }
        return cls(layers, {name: packed[name] for name in names if name in packed})


def get_unpacked_shapes(packed: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    """Return the shapes of the state dict that `packed` unpacks to."""
    return {
        key.removesuffix("/shape"): torch.Size(value.tolist()) if "/" in key else value.shape
        for key, value in packed.items()
        if "/" not in key or key.endswith("/shape")
    }


def select_entries(mask: NDArray[np.bool_], *arrays: NDArray[Any]) -> list[NDArray[Any]]:
    """Return each array's entries where `mask` is True, without copying if all of it is."""
    if mask.all():
        return list(arrays)
    indices = np.flatnonzero(mask)  # Several times faster than indexing by a random mask.
    return [array.take(indices) for array in arrays]


def take_indices(array: NDArray[Any], indices: NDArray[np.intp]) -> NDArray[Any]:
    """Return `array[indices]` for ascending, distinct `indices`, without copying if it is all."""
    return array if len(indices) == len(array) else array.take(indices)


@lru_cache(maxsize=64)
def _get_all_indices(size: int) -> NDArray[np.intp]:
    return np.arange(size)


def _compress_bitmap(bits: NDArray[np.bool_]) -> Tensor:
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    content = compressor.compress(np.packbits(bits).tobytes()) + compressor.flush()
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _decompress_bitmap(compressed: Tensor, count: int) -> NDArray[np.bool_]:
    decompressor = zlib.decompressobj()
    content = decompressor.decompress(compressed.numpy().tobytes(), count // 8 + 2)
    if not decompressor.eof or len(content) != (count + 7) // 8:
        raise ValueError(f"a bitmap does not have the {count} bits of its tensor")
    return np.unpackbits(np.frombuffer(content, np.uint8), count=count).view(np.bool_)
