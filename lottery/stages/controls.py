"""Training the controls, which show whether a round's mask and starting weights matter."""

from functools import partial
from typing import Any

from lottery.pruning.channel_groups import select_channels
from lottery.pruning.channel_selection import select_random_channels
from lottery.pruning.rounds import prune_at_random, reinitialize_weights
from lottery.pruning.settings import Settings
from lottery.stages.cache import Stage, create_untrained_stage
from lottery.stages.keys import RandomMaskControlKey, ReinitControlKey, ScratchControlKey
from lottery.stages.round_planner import RoundPlan
from lottery.stages.stage_trainer import RoundStages, StageTrainer


def train_scratch_control(trainer: StageTrainer, chain_seed: int) -> Stage:
    """Train the dense network on the target from random weights."""
    target = trainer.target
    return trainer.stages.get_or_train(
        ScratchControlKey(task=trainer.target_key, chain_seed=chain_seed),
        lambda seed: target.train_stage(target.create_initial_weights(seed), seed),
    )


def train_round_control(
    trainer: StageTrainer,
    control: str,
    start: RoundStages,
    current: RoundStages,
    settings: Settings,
) -> tuple[Stage, Stage]:
    """Train the `control` of the round `current`, and return that stage and its transfer."""
    kept_count = current.latest.weights.kept_count
    inputs = {
        "task": trainer.pruner_key,
        "settings": settings,
        "parent_digest": current.latest.digest,
        "kept_count": kept_count,
        "head_counts": trainer.compute_head_counts(kept_count, settings),
        "epochs": current.epochs,
    }
    if control == "reinit":
        stage, early = _train_reinitialized(trainer, current, inputs)
    else:
        stage, early = _train_random_mask(trainer, start, current.latest, inputs)
    return stage, trainer.transfer_stage(stage, early, settings)


def _train_reinitialized(
    trainer: StageTrainer, current: RoundStages, inputs: dict[str, Any]
) -> tuple[Stage, Stage | None]:
    """Train the round's mask from random weights. Return that stage and its θj."""
    latest, class_count = current.latest, len(trainer.pruner.task.data.classes)
    architecture = trainer.pruner.architecture.with_channels_of(latest.weights)
    weight_seed = ReinitControlKey.derive_weight_seed(latest.digest)
    random = create_untrained_stage(architecture.create_initial_weights(class_count, weight_seed))
    stage = trainer.retrain_stage(
        ReinitControlKey(**inputs, rewind_digest=random.digest),
        lambda _: reinitialize_weights(latest.weights, random.weights),
        random,
    )
    return stage, random if current.early else None


def _train_random_mask(
    trainer: StageTrainer, start: RoundStages, latest: Stage, inputs: dict[str, Any]
) -> tuple[Stage, Stage | None]:
    """Train a random mask with the counts of `latest`. Return that stage and its θj."""
    initial, early, dense = start.initial, start.early, start.latest
    key = RandomMaskControlKey(
        **inputs,
        initial_digest=initial.digest,
        dense_digest=dense.digest,
        rewind_digest=early.digest if early else None,
    )
    if not key.settings.prunes_channels:
        freeze = key.settings.get_freezing_policy()
        prune = partial(prune_at_random, initial.weights, dense.weights, latest.weights, freeze)
        return trainer.retrain_stage(key, prune, early), early
    groups = trainer.find_channel_groups()
    channels = select_random_channels(dense.weights, latest.weights, groups, key.seed)
    early = early and RoundPlan(key.kept_count, channels).select_channels(early)
    stage = trainer.retrain_stage(key, lambda _: select_channels(dense.weights, channels), early)
    return stage, early
