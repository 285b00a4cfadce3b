"""Upper limits on a network's costs. Reading them does not import torch."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, Field

from lottery.records import Record

_UNIT_BYTES = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_MAX_CONSTRAINT = 1e9


def parse_bytes(size: object) -> int:
    """Return the bytes in a size such as 4096, "128kB" or "1.5 MiB"."""
    match = re.fullmatch(r"(\d{1,19}(?:\.\d+)?|\.\d+)\s*([kmg]i?|)b?", str(size).strip().lower())
    if not match or (count := int(Decimal(match[1]) * _UNIT_BYTES[match[2]])) < 1:
        raise ValueError(
            f'should be a number of bytes, or a size such as "128kB" or "1MiB", not {size!r}.'
        )
    return count


def _convert_whole_float(count: object) -> object:
    """Convert a count such as 7.5e6, which TOML reads as a float."""
    return int(count) if isinstance(count, float) and count.is_integer() else count


ByteLimit = Annotated[int, BeforeValidator(parse_bytes)]
CountLimit = Annotated[int, BeforeValidator(_convert_whole_float), Field(ge=1)]

LIMITED_COSTS = {"nonzero": "nonzero", "macs": "macs", "ram": "ram_bytes", "flash": "flash_bytes"}
"""The key in `COSTS` of each field of `Limits`."""


class Limits(Record):
    """The `[limits]` table of a spec. A network must meet all of them."""

    nonzero: CountLimit | None = None
    macs: CountLimit | None = None
    ram: ByteLimit | None = None
    flash: ByteLimit | None = None

    def __bool__(self) -> bool:
        return bool(self.by_cost)

    @property
    def by_cost(self) -> dict[str, int]:
        """The limits that are set, by their keys in `COSTS`."""
        return {cost: n for name, cost in LIMITED_COSTS.items() if (n := getattr(self, name))}

    @property
    def requires_int8(self) -> bool:
        """Whether a limit applies to the int8 C export."""
        return bool(self.ram or self.flash)

    def compute_ratios(self, costs: Mapping[str, int | None]) -> dict[str, float]:
        """Return each limited cost divided by its limit. A cost that is None exceeds any limit."""
        return {
            cost: math.inf if (value := costs[cost]) is None else value / limit
            for cost, limit in self.by_cost.items()
        }

    def compute_constraints(self, costs: Mapping[str, int | None]) -> dict[str, float]:
        """Return a finite value for each limit that is positive if it is exceeded, as in Optuna."""
        ratios = self.compute_ratios(costs)
        return {cost: min(ratio - 1, _MAX_CONSTRAINT) for cost, ratio in ratios.items()}

    def compute_max_ratio(self, costs: Mapping[str, int | None]) -> float:
        """Return the highest of `compute_ratios`, which is at most 1 if all limits are met."""
        return max(self.compute_ratios(costs).values(), default=0)
