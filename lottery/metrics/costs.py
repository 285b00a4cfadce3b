"""The registry of costs: the measures of a network's size. Reading it does not import torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lottery.int8.footprint import Footprint


@dataclass(frozen=True, kw_only=True)
class ParameterCounts:
    """The counts of one network from which every cost is computed."""

    nonzero: Mapping[str, int]
    """The number of non-zero values in each parameter, by state dict key."""
    uses: Mapping[str, int]
    """The number of multiply-adds for one image that each weight of a layer takes part in."""
    total: int
    frozen: int
    footprint: Footprint | None
    """The memory of the int8 C export, or None if the network has no such export."""


@dataclass(frozen=True)
class Cost:
    """One measure of size, by which a search can rank its points."""

    label: str
    """The plural noun that tables and plots show."""
    compute: Callable[[ParameterCounts], int | None]


def count_macs(counts: ParameterCounts) -> int:
    return sum(counts.nonzero[name] * uses for name, uses in counts.uses.items())


COSTS = {
    "nonzero": Cost("non-zero parameters", lambda counts: sum(counts.nonzero.values())),
    "trainable": Cost("trainable parameters", lambda counts: counts.total - counts.frozen),
    "macs": Cost("multiply-adds", count_macs),
    "ram_bytes": Cost("bytes of RAM", lambda c: c.footprint.ram_bytes if c.footprint else None),
    "flash_bytes": Cost(
        "bytes of flash", lambda c: c.footprint.flash_bytes if c.footprint else None
    ),
}
"""Each key is the name of the field of `Figures` that stores the value."""
