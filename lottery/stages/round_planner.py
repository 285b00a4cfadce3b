"""The decisions before a round trains: how many weights it keeps, and which channels."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

from lottery.metrics.cost_counter import CostCounter
from lottery.metrics.limits import Limits
from lottery.metrics.network_costs import NetworkCosts
from lottery.models.weights import Weights
from lottery.pruning.channel_groups import CHANNEL_MULTIPLE, ChannelSelection, select_channels
from lottery.pruning.channel_selection import (
    compute_channel_costs,
    score_channels,
    select_top_channels,
)
from lottery.pruning.head import prune_head
from lottery.pruning.rounds import Gradients, prune_weights
from lottery.pruning.settings import Settings
from lottery.stages.cache import Stage
from lottery.stages.keys import RoundPlanKey, hash_inputs
from lottery.stages.stage_trainer import RoundStages, StageTrainer
from lottery.tickets.card import Figures

_TARGET_RATIO = 0.99
"""A round aims at this fraction of the limits, as recovery changes the costs slightly."""
_BISECTION_STEPS = 6


@dataclass(frozen=True)
class RoundPlan:
    kept_count: int
    """The number of weights to keep. Removing channels may leave fewer."""
    channels: ChannelSelection | None = None
    """The channels to keep, if the round removes channels."""
    meets_limits: bool = True
    """Whether the pruned network meets the limits before it recovers."""

    @property
    def channels_digest(self) -> str | None:
        return hash_inputs({"channels": [*self.channels.values()]}) if self.channels else None

    def select_channels(self, stage: Stage) -> Stage:
        """Return the earlier `stage` with only the channels that the round keeps."""
        if not self.channels:
            return stage
        digest = hash_inputs({"of": stage.digest, "channels": self.channels_digest})
        return Stage("", digest, select_channels(stage.weights, self.channels), ())


@dataclass(frozen=True)
class RoundPlanner:
    """Plans the rounds of the chains that `trainer` trains."""

    trainer: StageTrainer
    limits: Limits
    target_costs: NetworkCosts

    def plan_round(
        self, previous: RoundStages, plan: RoundPlan | None, figures: Figures, settings: Settings
    ) -> RoundPlan | None:
        """Plan the round after the one with `plan` and `figures`, or return None after the last.

        Until the chain meets the limits, a round keeps more than its count if that meets them too.
        """
        trainer, latest = self.trainer, previous.latest
        groups = trainer.find_channel_groups() if settings.prunes_channels else ()
        fits = (not plan or plan.meets_limits) and self.limits.compute_max_ratio(vars(figures)) <= 1
        kept_counts = trainer.network.compute_kept_counts(
            settings, plan.kept_count if plan else None
        )
        kept_count = next((n for n in kept_counts if n < latest.weights.kept_count), None)
        widths = [group.count_channels(latest.weights) for group in groups]
        if kept_count is None or (groups and max(widths) <= CHANNEL_MULTIPLE):
            return None
        if fits and not groups:
            return RoundPlan(kept_count)
        key = RoundPlanKey(
            task=trainer.pruner_key,
            settings=settings.select_methods(),
            granularity=settings.granularity,
            initial_digest=previous.initial.digest,
            parent_digest=latest.digest,
            kept_count=kept_count,
            head_counts=trainer.compute_head_counts(kept_count, settings),
            limits={} if fits else self.limits.by_cost,
            target_digest="" if fits else hash_inputs(trainer.target_key.get_seed_inputs()),
        )
        count, indices, meets_limits = trainer.stages.get_or_compute(
            key.name,
            tuple[int, list[list[int]], bool],
            partial(self._compute_plan, previous, settings, key),
        )
        return RoundPlan(count, dict(zip(groups, indices, strict=True)) or None, meets_limits)

    def _compute_plan(
        self, previous: RoundStages, settings: Settings, key: RoundPlanKey
    ) -> tuple[int, list[list[int]], bool]:
        """Return the fields of a `RoundPlan`, with its channels in the order of their groups."""
        initial, weights = previous.initial.weights, previous.latest.weights
        gradients = self.trainer.compute_gradients(previous.latest, settings, key.seed)
        select: Callable[[int], ChannelSelection] | None = None
        if settings.prunes_channels:
            select = self._create_selector(initial, weights, settings, key, gradients)

        def compute_max_ratio(kept_count: int) -> float:
            if select:
                pruned = select_channels(weights, select(kept_count))
            else:
                pruned = prune_head(
                    prune_weights(initial, weights, kept_count, settings, key.seed, gradients),
                    self.trainer.compute_head_counts(kept_count, settings),
                )
            return self.limits.compute_max_ratio(self._count_target_costs(pruned))

        low, high = key.kept_count, weights.kept_count - 1
        meets_limits = not key.limits or compute_max_ratio(low) <= 1
        for _ in range(_BISECTION_STEPS if key.limits and meets_limits else 0):
            middle = math.isqrt(low * high)
            is_within = compute_max_ratio(middle) <= _TARGET_RATIO
            low, high = (middle, high) if is_within else (low, middle)
        channels = select(low).values() if select else ()
        return low, [list(indices) for indices in channels], meets_limits

    def _count_target_costs(self, weights: Weights) -> Mapping[str, int | None]:
        """Return the costs that the pruner's `weights` will have on the target."""
        if self.trainer.source:
            weights = self.trainer.convert_to_target(weights, 0)
        return self.target_costs.count_costs(weights)

    def _create_selector(
        self,
        initial: Weights,
        final: Weights,
        settings: Settings,
        key: RoundPlanKey,
        gradients: Gradients | None,
    ) -> Callable[[int], ChannelSelection]:
        """Score the channels, and return a function from a count of weights to those to keep."""
        trainer, groups = self.trainer.pruner, self.trainer.find_channel_groups()
        effects = trainer.measure_channel_effects(final, groups, key.seed)
        scores = score_channels(initial, final, effects, settings, gradients)
        model = trainer.architecture.with_channels_of(final).build_model(2)
        uses = CostCounter(model, trainer.task.data.size).use_counts
        ratios = self.limits.compute_ratios(self._count_target_costs(final)) if key.limits else {}
        costs = compute_channel_costs(
            final, groups, uses, includes_memory=ratios.get("ram_bytes", 0) > 1
        )
        return cache(
            lambda count: select_top_channels(final, scores, costs, count, settings, key.seed)
        )
