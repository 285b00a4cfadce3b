"""The trials that precede sampling in a search under limits."""

import math
from collections.abc import Collection, Iterator, Sequence

from search.analysis.points import Point
from search.sampling.warm_start import WarmStart
from search.spec.params import EPOCHS_KEY, Backbone, Params, get_backbone

_HALVINGS = {
    "weight": {"nonzero": 1.1, "flash_bytes": 1.1, "macs": 2.1, "ram_bytes": 16},
    "channel": {"nonzero": 2, "flash_bytes": 2, "macs": 2.5, "ram_bytes": 5},
}
"""By granularity, the halvings of the weights that lose as much score as halving each cost.

Pruning single weights spares the early layers, which have most multiply-adds and set the RAM.
"""
_LOSS_PER_CUBED_HALVING = 0.0006
"""The score's relative loss is negligible for two halvings, 4% for four and 12% for six."""
_MAX_HALVINGS = 12
_SELECTED_COUNT = 4
_CHAIN = {"recovery": "both", "prune_rate": 0.6, "keep_ratio": 0}


class LimitedStart:
    """Runs short chains down to the limits, then trains the best of them there for longest.

    If the best screened network meets the limits as it is, `WarmStart` orders the trials.
    """

    def __init__(self, warm_start: WarmStart, pruned: Sequence[Point]) -> None:
        """`pruned` is a live view of the run's pruned points."""
        self._warm_start, self._pruned = warm_start, pruned
        self._space, self._objective = warm_start.space, warm_start.objective

    def iter_trials(self, screened: Collection[Point]) -> Iterator[Params]:
        """Yield trials in order of priority. The caller skips those that it has started."""
        if self._are_limits_loose(screened):
            yield from self._warm_start.iter_trials(self._filter_within_limits(screened))
            return
        first, *others = self._warm_start.iter_screenings()
        yield first
        if self._space.dimensions["recovery"].contains_value("reconstruct"):
            results = self._warm_start.filter_first_screening(screened)
            for params in self._rank_chains(results)[:1]:
                yield params | {"recovery": "reconstruct"}
        yield from others
        chains = self._rank_chains(screened)
        yield from chains[:2]
        yield from self._promote_chains(1)
        yield from chains[2:_SELECTED_COUNT]
        # The estimate is too rough to exclude a granularity without one chain.
        yield from {params.get("granularity"): params for params in reversed(chains)}.values()
        yield from self._promote_chains(3)

    def select_backbones(self, screened: Collection[Point]) -> Sequence[Backbone]:
        """Return the backbones with the best estimated scores within the limits."""
        if self._are_limits_loose(screened):
            return self._warm_start.select_backbones(self._filter_within_limits(screened))
        return list(dict.fromkeys(map(get_backbone, self._rank_chains(screened))))[:_SELECTED_COUNT]

    def ends_at_limits(self, params: Params, screened: Collection[Point]) -> bool:
        """Return whether a trial of `iter_trials` ends at its first round within the limits."""
        within_limits = (get_backbone(p.params) for p in self._filter_within_limits(screened))
        is_short = self._get_epochs(0).items() <= params.items()
        continues = is_short and get_backbone(params) in within_limits
        return not (continues or self._are_limits_loose(screened))

    def can_reach_limits(self, dense: Point, params: Params) -> bool:
        """Return whether a chain with `params` may prune `dense` to the limits, and still work."""
        return self._estimate_halvings(dense, params) <= _MAX_HALVINGS

    def _are_limits_loose(self, screened: Collection[Point]) -> bool:
        best = max(screened, key=self._objective.get_score, default=None)
        return best is not None and self._objective.meets_limits(best)

    def _filter_within_limits(self, points: Collection[Point]) -> list[Point]:
        return list(filter(self._objective.meets_limits, points))

    def _rank_chains(self, screened: Collection[Point]) -> list[Params]:
        """Return a short chain for each backbone and granularity, by its estimated final score."""
        preferred = self._warm_start.best_known | _CHAIN | self._get_epochs(0)
        estimates = []
        for point in screened:
            for granularity in self._space.list_values("granularity"):
                params = self._space.get_nearest_params(
                    preferred | get_backbone(point.params).params | {"granularity": granularity}
                )
                loss = _LOSS_PER_CUBED_HALVING * self._estimate_halvings(point, params) ** 3
                estimates.append((self._objective.get_score(point) / (1 + loss), point, params))
        estimates.sort(key=lambda estimate: (-estimate[0], estimate[1].macs))
        reachable = [
            params for _, dense, params in estimates if self.can_reach_limits(dense, params)
        ]
        return reachable or [params for *_, params in estimates[:1]]

    def _estimate_halvings(self, dense: Point, params: Params) -> float:
        halvings = _HALVINGS[str(params.get("granularity", "weight"))]
        ratios = self._objective.limits.compute_ratios(vars(dense))
        return max(halvings[cost] * math.log2(max(1, ratio)) for cost, ratio in ratios.items())

    def _promote_chains(self, count: int) -> Iterator[Params]:
        """Yield the best `count` short chains with the most epochs. The cache has their start."""
        shortest, objective = self._get_epochs(0), self._objective
        points = (
            point
            for point in self._pruned
            if shortest.items() <= point.params.items()
            and point.params.get("recovery") != "reconstruct"
            and objective.meets_limits(point)
            and self._space.contains_params(point.chain_params)
        )
        best: dict[int, Point] = {}
        for point in sorted(points, key=objective.get_score, reverse=True):
            best.setdefault(point.trial, point)
        for point in list(best.values())[:count]:
            lowest = {"keep_ratio": self._warm_start.best_known["keep_ratio"]}
            yield point.params | lowest | self._get_epochs(-1)

    def _get_epochs(self, rank: int) -> Params:
        """Return the fewest epochs for the `rank` 0 and the most for -1, if they are searched."""
        dimension = self._space.dimensions.get(EPOCHS_KEY)
        return {EPOCHS_KEY: sorted(dimension.extremes)[rank]} if dimension else {}
