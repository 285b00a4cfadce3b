"""The trainings that a chain and its controls consist of, each cached under its key."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from lottery.models.weights import Weights
from lottery.network import Network
from lottery.pruning.channel_groups import ChannelGroup, find_channel_groups
from lottery.pruning.dead_channels import reinitialize_dead_channels
from lottery.pruning.head import FITTED_HEAD_FACTOR, compute_head_counts, prune_head
from lottery.pruning.rounds import Gradients, rewind_weights
from lottery.pruning.settings import Settings
from lottery.stages.cache import Stage, StageCache, create_untrained_stage
from lottery.stages.keys import DenseKey, HeadRefitKey, RetrainKey, TaskKey, TransferKey
from lottery.training.gradients import compute_gradients
from lottery.training.rescaling import rescale_for_fine_tuning
from lottery.training.trainer import Task, Trainer, TrainingResult


@dataclass(frozen=True)
class RoundStages:
    """The stages that a chain has after one round: θi, θj and θn. All have the same channels."""

    initial: Stage
    early: Stage | None
    latest: Stage
    epochs: float | None = None
    """The length of `latest`, if it is not that of the recipe."""


class StageTrainer:
    def __init__(
        self,
        network: Network,
        target: Task,
        source: Task | None,
        stages: StageCache,
        *,
        fitted: Stage | None,
        rewinds: Collection[int | str],
        device: str | torch.device | None,
        on_step: Callable[[], None],
        compile: bool,
    ) -> None:
        """`fitted` is the screened network. `Chain` describes the other keywords."""
        self.network, self.stages, self.fitted = network, stages, fitted
        architecture = network.architecture
        if architecture.module is not None:
            for task in filter(None, (target, source)):
                architecture.validate_input_size(task.data.size)
        self.target = Trainer(architecture, target, device, on_step, compile)
        self.source = Trainer(architecture, source, device, on_step, compile) if source else None
        self.pruner = self.source or self.target
        """The trainer of the dense stage and the rounds."""
        self.target_key = TaskKey.from_task(architecture, target)
        self.pruner_key = TaskKey.from_task(architecture, source) if source else self.target_key
        # A head that is pruned on the source would disconnect features that the target needs.
        self._head_widths = architecture.head_widths if network.prune_head and not source else {}
        self._device, self._on_step = device, on_step
        step_count = self.pruner.task.step_count
        self._rewind_steps = {Settings(rewind=j).get_rewind_step(step_count) for j in rewinds}
        self._dense_stages: dict[int, tuple[Stage, Stage]] = {}
        """θi and the dense stage of the latest seed, which are slow to fetch for every chain."""

    def train_dense(self, rewind_step: int | None, seed: int) -> tuple[Stage, Stage]:
        """Return θi and the dense stage that is trained from it."""
        if seed not in self._dense_stages:
            trainer = self.pruner
            steps = {step for step in (rewind_step, *self._rewind_steps) if step}
            initial = create_untrained_stage(self._create_initial_weights(seed))
            dense = self.stages.get_or_train(
                self._create_dense_key(initial, seed),
                partial(trainer.train_stage, initial.weights, checkpoint_steps=steps),
            )
            self._dense_stages = {seed: (initial, dense)}
        return self._dense_stages[seed]

    def get_rewind_stage(
        self, initial: Stage, dense: Stage, step: int | None, seed: int
    ) -> Stage | None:
        """Return θj, the weights after `step` steps of the dense training."""
        if not step:
            return None if step is None else initial

        def replay_training() -> Weights:
            dense_seed = self._create_dense_key(initial, seed).seed
            return self.pruner.train_stage(initial.weights, dense_seed, stop_step=step).weights

        return self.stages.get_checkpoint(dense, step, replay_training)

    def retrain_stage(
        self, key: RetrainKey, prune: Callable[[int], Weights], early: Stage | None
    ) -> Stage:
        """Prune, rewind and train. `key` must cover all that `prune` reads, except its seed."""

        def train_stage(seed: int) -> TrainingResult:
            start = prune_head(prune(seed), key.head_counts)
            start = rewind_weights(start, early.weights) if early else start
            return self.pruner.train_stage(
                start, seed, lr=key.settings.retrain_lr, epochs=key.epochs
            )

        return self.stages.get_or_train(key, train_stage)

    def transfer_stage(self, latest: Stage, early: Stage | None, settings: Settings) -> Stage:
        """Train `latest` on the target with a new head.

        Without a source, a fitted head is fitted again, and any other stage is already the result.
        """
        if self.fitted and latest is not self.fitted:
            methods = settings.select_methods()
            return self.stages.get_or_train(
                HeadRefitKey(task=self.target_key, settings=methods, parent_digest=latest.digest),
                lambda _: TrainingResult(self.target.refit_head(latest.weights), latest.curve, {}),
            )
        if not self.source:
            return latest

        def train_stage(seed: int) -> TrainingResult:
            # A channel that is dead at the source's image size may be live at the target's.
            body = (
                rewind_weights(latest.weights, early.weights)
                if early
                else reinitialize_dead_channels(latest.weights)
            )
            start = self.convert_to_target(body, seed)
            return self.target.train_stage(start, seed, head_only=settings.finetune == "head")

        key = TransferKey(
            task=self.target_key,
            settings=settings,
            parent_digest=latest.digest,
            rewind_digest=early.digest if early else None,
        )
        return self.stages.get_or_train(key, train_stage)

    def convert_to_target(self, weights: Weights, seed: int) -> Weights:
        """Return the source's `weights` at the target's image size, with a random head."""
        body = self.pruner.architecture.resize_weights(weights, self.target.task.data.size)
        return self.target.create_initial_weights(seed, body)

    def compute_head_counts(self, kept_count: int, settings: Settings) -> Mapping[str, int]:
        """Return the weights per class of each pruned head. Removing channels shrinks it anyway."""
        return compute_head_counts(
            {} if settings.prunes_channels else self._head_widths,
            len(self.target.task.data.classes),
            (FITTED_HEAD_FACTOR if self.fitted else 1) * kept_count,
            self.network.layer_count,
        )

    def compute_gradients(self, latest: Stage, settings: Settings, seed: int) -> Gradients | None:
        """Return the gradients at `latest`, if the criterion reads them."""
        if not settings.needs_gradients:
            return None
        weights, data = latest.weights, self.pruner.task.data
        architecture = self.pruner.architecture.with_channels_of(weights)
        return compute_gradients(
            architecture, weights, data, seed, device=self._device, on_step=self._on_step
        )

    def find_channel_groups(self) -> tuple[ChannelGroup, ...]:
        return find_channel_groups(self.pruner.architecture, self.pruner.task.data.size)

    def _create_initial_weights(self, seed: int) -> Weights:
        trainer, task = self.pruner, self.pruner.task
        if self.fitted:
            return rescale_for_fine_tuning(trainer.architecture, self.fitted.weights, task.recipe)
        return trainer.create_initial_weights(seed, self.network.resize_body(task.data.size))

    def _create_dense_key(self, initial: Stage, seed: int) -> DenseKey:
        return DenseKey(task=self.pruner_key, initial_digest=initial.digest, chain_seed=seed)
