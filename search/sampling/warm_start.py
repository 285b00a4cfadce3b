"""The trials that precede sampling: screening, and the best known settings on what it found."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from search.analysis.points import Point
from search.spec.objective import Objective
from search.spec.params import SCREENING_KEY, Backbone, Params, get_backbone
from search.spec.space import Space

PARAMETER_LIMITS = (1_000_000, 300_000, 100_000)
"""The best backbone under each limit gets a chain, in this order. Together they span the front."""
_RECONSTRUCTION = {"recovery": "reconstruct", "prune_rate": 0.6, "keep_ratio": 0.17}
"""Two rounds without training, which give a small ticket soon if the first backbone is large."""
_FIRST_CHAIN = {"recovery": "both", "prune_rate": 0.6, "keep_ratio": 0.065}
_SHORT_CHAIN = _FIRST_CHAIN | {"keep_ratio": 0.17}
"""Three rounds on the first backbone, and two on each of the others."""
_LONG_CHAIN = {"recovery": "both", "prune_rate": 0.5, "keep_ratio": 0}


@dataclass(frozen=True, kw_only=True)
class WarmStart:
    """Orders the first trials so that the front is useful whenever the search stops."""

    space: Space
    objective: Objective
    best_known: Params
    screening_macs: Mapping[Backbone, int]
    """The cost of each network and image size that can be screened. The first is preferred."""

    def iter_trials(self, screened: Collection[Point]) -> Iterator[Params]:
        """Yield trials in order of priority. The caller skips those that it has started."""
        if not self.screening_macs:
            yield self.best_known
            return
        first, *others = self.screening_macs
        others.sort(key=self.screening_macs.__getitem__)
        cheap = [b for b in others if self.screening_macs[b] <= self.screening_macs[first]]
        backbones = self.select_backbones(screened, PARAMETER_LIMITS)
        all_backbones = self.select_backbones(screened)
        # Without a small backbone, only further rounds reach the small end of the front.
        first_chain = _FIRST_CHAIN | ({"keep_ratio": 0} if screened and not backbones else {})
        long_chain = _LONG_CHAIN | {"retrain_lr": 2 * float(self.best_known["retrain_lr"])}
        if epochs := self.space.dimensions.get("train.epochs"):
            long_chain["train.epochs"] = sorted(epochs.extremes)[:2][-1]

        yield self._create_screening(first)
        if start := self._select_start(screened):
            can_reconstruct = self.space.dimensions["recovery"].contains_value("reconstruct")
            if can_reconstruct and start.parameters > PARAMETER_LIMITS[1]:
                best = self.select_backbones(self.filter_first_screening(screened))[:1]
                yield from self._create_chains(best, _RECONSTRUCTION)
            yield from self._create_chains([get_backbone(start.params)], first_chain)
        # Until there is a result to start a chain from, other workers screen the costly ones too.
        yield from map(self._create_screening, cheap if backbones else others)
        if not all_backbones:
            depths = self.space.list_values("depth_ratio")
            all_backbones = [first._replace(depth_ratio=depth) for depth in depths[1:] or depths]
        yield from self._create_chains(all_backbones[:1], first_chain)
        yield from self._create_chains(
            self._filter_above_smallest(backbones[1:], screened), _SHORT_CHAIN
        )
        yield from self._create_chains(backbones[-1:], long_chain)
        for granularity in self.space.list_values("granularity")[1:]:
            other_chain = _FIRST_CHAIN | {"granularity": granularity}
            yield from self._create_chains(all_backbones[:1], other_chain)
        yield from map(self._create_screening, others)
        yield from self._create_chains(all_backbones[1:], _SHORT_CHAIN)
        yield from self._create_chains(all_backbones, long_chain)

    def iter_screenings(self) -> Iterator[Params]:
        return map(self._create_screening, self.screening_macs)

    def filter_first_screening(self, screened: Collection[Point]) -> list[Point]:
        """Return the points of the preferred network and image size."""
        first = next(iter(self.screening_macs))
        return [point for point in screened if get_backbone(point.params).without_depth == first]

    def select_backbones(
        self, screened: Collection[Point], limits: Sequence[float] = (*PARAMETER_LIMITS, math.inf)
    ) -> Sequence[Backbone]:
        """Return the backbone with the best validation score under each limit on parameters."""
        ranked = sorted(screened, key=lambda p: (-self.objective.get_score(p), p.macs))
        best = (next((p for p in ranked if p.parameters <= n), None) for n in limits)
        return list(dict.fromkeys(get_backbone(point.params) for point in best if point))

    def _select_start(self, screened: Collection[Point]) -> Point | None:
        """Return the first screening's cheapest point that is not clearly below its best."""
        points, objective = self.filter_first_screening(screened), self.objective
        if not (best := max(points, key=objective.get_score, default=None)):
            return None
        threshold = objective.get_score(best) - 2 * self._get_difference_error(best)
        close = (point for point in points if objective.get_score(point) >= threshold)
        return min(close, key=lambda point: point.macs)

    def _get_difference_error(self, point: Point) -> float:
        """Return the standard error of the difference between two scores like that of `point`."""
        return math.sqrt(2) * self.objective.get_standard_error(point)

    def _filter_above_smallest(
        self, backbones: Sequence[Backbone], screened: Collection[Point]
    ) -> Sequence[Backbone]:
        """Return the backbones that validation data ranks clearly above the last, smallest one."""
        if not backbones:
            return []
        points = {get_backbone(point.params): point for point in screened}
        smallest, objective = points[backbones[-1]], self.objective
        threshold = objective.get_score(smallest) + self._get_difference_error(smallest)
        return [b for b in backbones if objective.get_score(points[b]) > threshold]

    def _create_screening(self, backbone: Backbone) -> Params:
        return self.best_known | backbone.params | {"keep_ratio": 1.0, SCREENING_KEY: True}

    def _create_chains(
        self, backbones: Sequence[Backbone], preferred: Mapping[str, object]
    ) -> Iterator[Params]:
        for backbone in backbones:
            yield self.space.get_nearest_params({**self.best_known, **backbone.params, **preferred})
