"""Updating a ticket for new images or classes, with its mask fixed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from lottery.metrics.limits import Limits
from lottery.metrics.mirror_symmetry import is_mirror_symmetric
from lottery.metrics.scores import Score
from lottery.models.layers import get_head_keys
from lottery.models.weights import Weights
from lottery.network import Network
from lottery.pruning.settings import Settings
from lottery.stages.cache import StageCache
from lottery.stages.evaluation import StageEvaluator, TrainedRound
from lottery.stages.keys import FineTuneKey, HeadExtensionKey, TaskKey
from lottery.storage.disk_cache import Cache
from lottery.training.head_extension import fit_new_rows, select_head_rows
from lottery.training.head_fitting import select_fit_indices
from lottery.training.trainer import Task, Trainer, TrainingResult
from lottery.training.work import TrainingWork

EPOCH_FACTORS = (1, 2, 4, 8)
"""The length of each round, in multiples of the recipe's epochs. The first gives a result soon."""


class UpdateChain:
    """A chain that prunes nothing. Round 0 extends the head, and each later round fine-tunes."""

    def __init__(
        self,
        network: Network,
        task: Task,
        *,
        cache: Cache | None = None,
        device: str | torch.device | None = None,
        on_step: Callable[[], None] = lambda: None,
        limits: Limits | None = None,
    ) -> None:
        """Extend the head. `network.body` holds all the weights of `network.start_card`."""
        assert network.body and network.start_card, "only a ticket can be updated"
        self._stages = StageCache(cache)
        self._trainer = Trainer(network.architecture, task, device, on_step)
        known_rows = {name: row for row, name in enumerate(network.start_card.classes)}
        self._rows = [known_rows.get(name) for name in task.data.classes]
        key = HeadExtensionKey(
            task=TaskKey.from_task(network.architecture, Task(task.data)),
            ticket_fingerprint=network.fingerprint,
            rows=self._rows,
        )
        self._extended = self._stages.get_or_train(key, partial(self._extend_head, network.body))
        test_score, self._previous_counts = self._score_test_split()
        self._extended = replace(self._extended, scores={"test": test_score})
        if task.recipe.flip and not self._detect_mirror_symmetry():
            task = replace(task, recipe=task.recipe.model_copy(update={"flip": False}))
            self._trainer = Trainer(network.architecture, task, device, on_step)
        self._task_key = TaskKey.from_task(network.architecture, task)
        self._evaluator = StageEvaluator(network, self._stages, limits or Limits(), self._trainer)

    @property
    def work(self) -> TrainingWork:
        return self._trainer.work

    def run(self, settings: Settings, seed: int = 0) -> Iterator[TrainedRound]:
        """Yield the ticket with the extended head, and then the result of each round."""
        latest, trainer = self._extended, self._trainer
        for index, factor in enumerate((0, *EPOCH_FACTORS)):
            if epochs := factor * trainer.task.recipe.epochs:
                key = FineTuneKey(
                    task=self._task_key,
                    settings=settings,
                    parent_digest=latest.digest,
                    chain_seed=seed,
                    epochs=epochs,
                )
                train = partial(
                    trainer.train_stage, latest.weights, lr=settings.retrain_lr, epochs=epochs
                )
                latest = self._stages.get_or_train(key, train)
            result = self._evaluator.evaluate_stage(
                settings, seed, index, None, latest, epochs=epochs
            )
            yield replace(result, previous_counts=self._previous_counts)

    def _extend_head(self, start: Weights, seed: int) -> TrainingResult:
        architecture, train = self._trainer.architecture, self._trainer.task.data.splits["train"]
        weights = select_head_rows(start, get_head_keys(architecture.shape_model), self._rows)
        if None in self._rows and (head_name := architecture.linear_head_name):
            indices = select_fit_indices(train.labels)
            features = self._trainer.extract_head_inputs(weights, train.images[indices]).cpu()
            if len(features) == len(indices):  # A head may also be applied at every position.
                labels = torch.tensor(train.labels[indices])
                weights = fit_new_rows(weights, head_name, self._rows, features, labels)
        return TrainingResult(weights, (), {})

    def _score_test_split(self) -> tuple[Score, dict[str, int | None]]:
        """Score round 0, and count the images of each class that the old ticket labels correctly.

        The old ticket's logits are those of the known classes, so one pass gives both.
        """
        data, stage = self._trainer.task.data, self._extended
        test, is_new = data.splits["test"], torch.tensor([row is None for row in self._rows])

        def compute_scores() -> list[Score]:
            logits = self._trainer.compute_logits(stage.weights, test.images)
            known_logits = logits.masked_fill(is_new, -torch.inf)
            return [Score.from_logits(each, test.labels) for each in (logits, known_logits)]

        name = stage.get_result_name("update scores", test.fingerprint)
        score, previous = self._stages.get_or_compute(name, list[Score], compute_scores)
        counts = {true: count for true, predicted, count in previous.confusion if true == predicted}
        return score, {
            name: None if is_new[index] else counts.get(index, 0)
            for index, name in enumerate(data.classes)
        }

    def _detect_mirror_symmetry(self) -> bool:
        val, stage = self._trainer.task.data.splits["val"], self._extended

        def compute_scores() -> list[Score]:
            return [
                Score.from_logits(self._trainer.compute_logits(stage.weights, images), val.labels)
                for images in (val.images, val.images[:, :, ::-1].copy())
            ]

        name = stage.get_result_name("mirror scores", val.fingerprint)
        return is_mirror_symmetric(*self._stages.get_or_compute(name, list[Score], compute_scores))
