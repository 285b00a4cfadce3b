"""The method: a dense training followed by rounds of pruning, each of which yields a ticket."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import count

import torch

from lottery.data.ticket_data.separation import separate_datasets
from lottery.errors import InputError
from lottery.metrics.limits import Limits
from lottery.network import Network
from lottery.pruning.channel_groups import get_kept_outputs, select_channels
from lottery.pruning.controls import get_round_controls, validate_controls
from lottery.pruning.head import prune_head
from lottery.pruning.reconstruction import PruningStep
from lottery.pruning.rounds import prune_weights
from lottery.pruning.settings import Settings
from lottery.stages.cache import Stage, StageCache
from lottery.stages.controls import train_round_control, train_scratch_control
from lottery.stages.evaluation import StageEvaluator, TrainedRound
from lottery.stages.keys import ReconstructionKey, RoundKey
from lottery.stages.round_planner import RoundPlan, RoundPlanner
from lottery.stages.stage_trainer import RoundStages, StageTrainer
from lottery.storage.disk_cache import Cache
from lottery.training.trainer import Task
from lottery.training.work import TrainingWork


class Chain:
    """Keeps the data and the model on the device, and runs any number of chains with them."""

    def __init__(
        self,
        network: Network,
        target: Task,
        source: Task | None = None,
        *,
        cache: Cache | None = None,
        rewinds: Collection[int | str] = (),
        device: str | torch.device | None = None,
        on_step: Callable[[], None] = lambda: None,
        compile: bool = False,
        initial: Stage | None = None,
        limits: Limits | None = None,
    ) -> None:
        """Prepare to prune `network` on `source` if there is one, and otherwise on `target`.

        The dense training saves a checkpoint in `cache` for each of `rewinds`, for later chains.
        `on_step` is called after every batch, and may raise an exception to end the chain.
        `compile` applies `torch.compile` to the step on a GPU, which takes about half a minute.
        `initial` gives θi a fitted head, from `Screener.fit_head`. By default the head is random.
        The round that first meets `limits` prunes no more than that takes.
        """
        target_data, source_data = separate_datasets(
            target.data, source.data if source else None, network.start_card
        )
        self._trainer = trainer = StageTrainer(
            network,
            replace(target, data=target_data),
            replace(source, data=source_data) if source and source_data else None,
            StageCache(cache),
            fitted=initial,
            rewinds=rewinds,
            device=device,
            on_step=on_step,
            compile=compile,
        )
        limits = limits or Limits()
        self._evaluator = StageEvaluator(
            network, trainer.stages, limits, trainer.target, trainer.source
        )
        self._planner = RoundPlanner(trainer, limits, self._evaluator.costs)

    @property
    def work(self) -> TrainingWork:
        """The images and seconds of all training steps so far."""
        source = self._trainer.source
        return self._trainer.target.work + (source.work if source else TrainingWork())

    def run(
        self,
        settings: Settings,
        seed: int = 0,
        controls: Collection[str] = (),
        epochs_within_limits: float | None = None,
    ) -> Iterator[TrainedRound]:
        """Yield the dense baseline and then each round, each followed by its `controls`.

        `epochs_within_limits` replaces the recipe's epochs in the rounds that meet the limits.
        """
        trainer, rewind_step = self._trainer, self._validate_settings(settings, controls)
        evaluate = partial(self._evaluator.evaluate_stage, settings, seed)

        if trainer.fitted and not settings.retrains:
            initial = dense = trainer.fitted
        else:
            initial, dense = trainer.train_dense(rewind_step, seed)  # Step 1 goes from θi to θn.
        yield (result := evaluate(0, dense, trainer.transfer_stage(dense, None, Settings())))
        for control in get_round_controls(0, controls):
            yield evaluate(0, None, train_scratch_control(trainer, seed), control)

        early = trainer.get_rewind_stage(initial, dense, rewind_step, seed)  # θj
        start = current = RoundStages(initial, early, dense)
        plan: RoundPlan | None = None
        for index in count(1):
            plan = self._planner.plan_round(current, plan, result.ticket.card.figures, settings)
            if not plan:
                return
            epochs = epochs_within_limits if plan.meets_limits and settings.retrains else None
            current = self._train_round(current, plan, settings, seed, epochs)  # Steps 2 to 5.
            transferred = trainer.transfer_stage(current.latest, current.early, settings)  # Step 6.
            yield (result := evaluate(index, current.latest, transferred, epochs=epochs))
            for control in get_round_controls(index, controls):
                stages = train_round_control(trainer, control, start, current, settings)
                yield evaluate(index, *stages, control, epochs=epochs)

    def _validate_settings(self, settings: Settings, controls: Collection[str]) -> int | None:
        """Raise `InputError` if the chain is impossible. Otherwise return the rewind step j."""
        trainer = self._trainer
        if settings.finetune != "kept" and not trainer.source:
            raise InputError(
                f'finetune: "{settings.finetune}" applies only to a transfer from source data, '
                'and the chain has no source. Use "kept".'
            )
        trainer.network.compute_kept_counts(settings)
        validate_controls(controls)
        if settings.prunes_channels:
            trainer.find_channel_groups()
        step_count = trainer.pruner.task.step_count
        return settings.get_rewind_step(step_count) if settings.retrains else None

    def _train_round(
        self,
        previous: RoundStages,
        plan: RoundPlan,
        settings: Settings,
        chain_seed: int,
        epochs: float | None,
    ) -> RoundStages:
        """Prune the latest stage by `plan`, and then reconstruct it, retrain it or do both."""
        trainer, latest = self._trainer, previous.latest
        initial = plan.select_channels(previous.initial)
        early = previous.early and plan.select_channels(previous.early)
        key = RoundKey(
            task=trainer.pruner_key,
            settings=settings,
            initial_digest=initial.digest,
            parent_digest=latest.digest,
            rewind_digest=early.digest if early else None,
            kept_count=plan.kept_count,
            head_counts=trainer.compute_head_counts(plan.kept_count, settings),
            epochs=epochs,
            channels_digest=plan.channels_digest,
        )

        def prune(seed: int) -> PruningStep:
            gradients = outputs = None
            if plan.channels:
                pruned = select_channels(latest.weights, plan.channels)
                outputs = get_kept_outputs(plan.channels)
            else:
                gradients = trainer.compute_gradients(latest, settings, seed)
                pruned = prune_weights(
                    initial.weights, latest.weights, plan.kept_count, settings, seed, gradients
                )
            return PruningStep(
                initial=initial.weights,
                unpruned=latest.weights,
                pruned=prune_head(pruned, key.head_counts),
                settings=settings,
                gradients=gradients,
                kept_outputs=outputs,
            )

        # Reconstruction chooses no channels, so rewinding would undo all of it.
        if not settings.reconstructs or (plan.channels and early):
            stage = trainer.retrain_stage(key, lambda seed: prune(seed).pruned, early)
            return RoundStages(initial, early, stage, epochs)
        stage = reconstructed = trainer.stages.get_or_train(
            ReconstructionKey.from_round(key, chain_seed),
            lambda seed: trainer.pruner.reconstruct_stage(prune(seed), seed),
        )
        if settings.retrains:
            retrain_key = replace(key, parent_digest=reconstructed.digest)
            stage = trainer.retrain_stage(retrain_key, lambda _: reconstructed.weights, early)
        return RoundStages(initial, early, stage, epochs)
