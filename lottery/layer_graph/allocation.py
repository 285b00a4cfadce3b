"""Allocation of buffers in one scratch memory, which those with disjoint lifetimes share."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(eq=False)
class Buffer:
    size: int
    first_use: int
    last_use: int
    offset: int = 0


def allocate_buffers(buffers: Collection[Buffer]) -> int:
    """Set each buffer's offset, first-fit and largest first. Return the total size."""
    allocated: list[Buffer] = []
    for current in sorted(buffers, key=lambda buffer: -buffer.size):
        current.offset = 0
        for other in sorted(allocated, key=lambda buffer: buffer.offset):
            if other.first_use <= current.last_use and current.first_use <= other.last_use:
                if current.offset + current.size <= other.offset:
                    break
                current.offset = max(current.offset, other.offset + other.size)
        allocated.append(current)
    return max(buffer.offset + buffer.size for buffer in allocated)
