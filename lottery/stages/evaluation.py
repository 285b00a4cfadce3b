"""Evaluating a trained stage and packaging it as a ticket."""

from dataclasses import dataclass, replace
from typing import Any

from lottery.int8.quantization import quantize_model
from lottery.metrics.calibration import Calibration, ImageError
from lottery.metrics.limits import Limits
from lottery.metrics.network_costs import NetworkCosts
from lottery.metrics.scores import Score, get_accuracy_fields
from lottery.network import Network
from lottery.pruning.settings import Settings
from lottery.stages.cache import Stage, StageCache
from lottery.tickets.card import Card, Figures
from lottery.tickets.ticket import Ticket
from lottery.training.trainer import Curve, Trainer


@dataclass(frozen=True)
class TrainedRound:
    """The ticket and the diagnostics of one round. Round 0 is the dense baseline."""

    ticket: Ticket
    curves: dict[str, Curve]
    """The training curves by task: "target", and "source" if there is one."""
    layers: dict[str, tuple[int, int]]
    """Each layer's non-zero and total weight counts, in execution order."""
    confusion: list[tuple[int, int, int]]
    """The non-zero cells of the test split's confusion matrix, as in `Score.confusion`."""
    val_errors: list[ImageError]
    """The most confident errors on validation data."""
    previous_counts: dict[str, int | None] | None = None
    """In an update, each class's test images that the old ticket got right; None if it is new."""


class StageEvaluator:
    def __init__(
        self,
        network: Network,
        stages: StageCache,
        limits: Limits,
        target: Trainer,
        source: Trainer | None = None,
    ) -> None:
        self._network, self._limits = network, limits
        self._stages, self._target, self._source = stages, target, source
        data = target.task.data
        self.costs = NetworkCosts(target.architecture, data.size, len(data.classes))
        self._graph = target.architecture.capture_graph(len(data.classes), data.size)

    def evaluate_stage(
        self,
        settings: Settings,
        seed: int,
        round_index: int,
        pruned: Stage | None,
        final: Stage,
        control: str | None = None,
        epochs: float | None = None,
    ) -> TrainedRound:
        """Evaluate `final` on the target, and `pruned`, its origin, on the source if any.

        `epochs` is the length of `final`, if it is not that of the recipe.
        """
        task, weights = self._target.task, final.weights
        architecture = self._target.architecture.with_channels_of(weights)
        val, calibration = self._validate_stage(final)
        test = self._score_stage(self._target, final, "test")
        curves, source_accuracy = {"target": final.curve}, None
        if self._source and pruned:
            curves["source"] = pruned.curve
            source_accuracy = self._score_stage(self._source, pruned, "test").accuracy
        costs = self._stages.get_or_compute(
            final.get_result_name("costs"), dict[str, Any], lambda: self.costs.count_costs(weights)
        )
        card = Card(
            ticket=final.name[:12],
            network=architecture.name,
            stem=architecture.stem,
            depth_ratio=architecture.depth_ratio,
            channels=dict(architecture.channels),
            weights_tag=self._network.weights_tag,
            weights_license=self._network.weights_license,
            **calibration.card_fields,
            mean=architecture.mean,
            std=architecture.std,
            **task.data.card_fields,
            seed=seed,
            round=round_index,
            control=control,
            params=settings.model_dump()
            | {"keep_ratio": weights.kept_count / self._network.prunable_count},
            recipe=task.recipe.model_dump() | {"epochs": epochs or task.recipe.epochs},
            figures=Figures(
                **get_accuracy_fields(val, test), source_accuracy=source_accuracy, **costs
            ),
        )
        ticket = Ticket(card, weights, architecture.module, self._graph)
        if self._limits.requires_int8 and self._limits.compute_max_ratio(costs) <= 1:
            val, test = self._score_int8(ticket, final)
            figures = card.figures.model_copy(
                update=get_accuracy_fields(val, test) | {"is_int8": True}
            )
            card = card.model_copy(update={"figures": figures, "float_figures": card.figures})
            ticket = replace(ticket, card=card)
        return TrainedRound(
            ticket,
            {role: curve for role, curve in curves.items() if curve},
            self.costs.get_counter(weights).count_by_layer(weights),
            test.confusion,
            calibration.errors,
        )

    def _score_int8(self, ticket: Ticket, stage: Stage) -> list[Score]:
        """Return the scores on val and test of the network that the int8 C export runs."""
        splits = self._target.task.data.splits
        held_out = splits["val"], splits["test"]

        def compute_scores() -> list[Score]:
            network = quantize_model(ticket.model(), splits["train"].images)
            return [Score.from_logits(network.compute_logits(s.images), s.labels) for s in held_out]

        name = stage.get_result_name("int8", *(split.fingerprint for split in held_out))
        return self._stages.get_or_compute(name, list[Score], compute_scores)

    def _validate_stage(self, stage: Stage) -> tuple[Score, Calibration]:
        if stage.calibration:
            return stage.scores["val"], stage.calibration
        return self._stages.get_or_compute(
            stage.get_result_name("validation", self._target.task.data.splits["val"].fingerprint),
            tuple[Score, Calibration],
            lambda: self._target.score_and_calibrate(stage.weights),
        )

    def _score_stage(self, trainer: Trainer, stage: Stage, split: str) -> Score:
        return stage.scores.get(split) or self._stages.get_or_compute(
            stage.get_result_name("score", trainer.task.data.splits[split].fingerprint),
            Score,
            lambda: trainer.score_split(stage.weights, split),
        )
