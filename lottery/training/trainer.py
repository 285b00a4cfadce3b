"""Training and scoring the stages of one task, with its images on the device if they fit."""

import gc
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lottery.data.dataset import Dataset, Split
from lottery.errors import Diverged, InputError
from lottery.metrics.calibration import Calibration, fit_calibration
from lottery.metrics.distribution import select_fit_images
from lottery.metrics.scores import Score
from lottery.models.architecture import Architecture
from lottery.models.inputs import to_inputs
from lottery.models.pooled_inputs import FeatureNetwork, select_feature_layers
from lottery.models.weights import Weights
from lottery.pruning.channel_effects import measure_channel_effects
from lottery.pruning.channel_groups import ChannelGroup
from lottery.pruning.channel_selection import ChannelValues
from lottery.pruning.dead_channels import DeadChannelTracer
from lottery.pruning.reconstruction import PruningStep, reconstruct_weights
from lottery.training.batches import draw_batches
from lottery.training.compilation import BackgroundCompilation
from lottery.training.device_model import DeviceModel, supports_fusion
from lottery.training.hardware import (
    fits_on_device,
    fork_seeded_rng,
    select_device,
    use_device,
)
from lottery.training.head_fitting import fit_linear_head, select_fit_indices
from lottery.training.recipe import Recipe
from lottery.training.step import TrainingStep
from lottery.training.work import TrainingWork

Curve = Sequence[tuple[int, float, float]]
"""Rows of the step count, the mean loss since the previous row, and the learning rate."""

MAX_CALIBRATION_IMAGES, MAX_CALIBRATION_PIXELS = 256, 7 * 10**6
"""The limits on the one batch that a reconstruction is fitted to."""
_EFFECT_BATCH_SIZE = 16
"""A backward pass keeps its activations, so it takes few images at once."""
MAX_CURVE_ROWS = 100
LOSS_CHECK_INTERVAL = 50
"""The steps between checks for divergence. Each check synchronizes the host with a GPU."""
MAX_MICRO_BATCHES = 16
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Task:
    data: Dataset
    recipe: Recipe = field(default_factory=Recipe)

    def __post_init__(self) -> None:
        height, width = self.data.size
        if self.recipe.turns and height != width:
            raise InputError(
                f"turns: quarter turns need square images, not {height}×{width}. "
                "Set size to a single number."
            )

    @property
    def batch_size(self) -> int:
        return self.recipe.get_batch_size(len(self.data.splits["train"].labels))

    @property
    def step_count(self) -> int:
        """The number of training steps in each stage."""
        return self.recipe.get_step_count(len(self.data.splits["train"].labels))


@dataclass(frozen=True)
class TrainingResult:
    weights: Weights
    curve: Curve
    checkpoints: dict[int, Weights]
    """The weights after each of the `checkpoint_steps`."""


class _ModelState:
    """The model that has the channels of `architecture`, and all that depends on its shapes."""

    def __init__(self, architecture: Architecture, task: Task, device: torch.device) -> None:
        data = task.data
        self.architecture, self._data = architecture, data
        self.model = architecture.build_model(len(data.classes))
        self.feature_layers = select_feature_layers(self.model, data.size)
        fuse = task.recipe.freeze_norm and supports_fusion(architecture, data.size, device)
        self.device_model = DeviceModel(self.model, data.size, task.batch_size, device, fuse=fuse)
        self.training_steps: dict[bool, TrainingStep] = {}
        """By the value of `head_only`."""

    @cached_property
    def channel_tracer(self) -> DeadChannelTracer:
        return DeadChannelTracer(self.architecture, self._data)

    def read_weights(self, start: Weights) -> Weights:
        sums = torch.stack([value.sum().float() for value in self.model.state_dict().values()])
        _validate_finite(sums, "a weight")
        return self.device_model.read_weights(start)


class Trainer:
    """Puts the model and the images on the device at their first use: a cached chain has none."""

    def __init__(
        self,
        architecture: Architecture,
        task: Task,
        device: str | torch.device | None = None,
        on_step: Callable[[], None] = lambda: None,
        compile: bool = False,
    ) -> None:
        self.task, self._on_step = task, on_step
        self.architecture = architecture.with_input_size(task.data.size)
        self._device = select_device(device)
        self.is_on_gpu = self._device.type == "cuda"
        self.work, self.is_compiled = TrainingWork(), False
        self._state: _ModelState | None = None
        self._micro_batch_count, self._compilation = 1, None
        if compile and self.is_on_gpu:
            train, batch = task.data.splits["train"], task.batch_size
            sample = Dataset(
                task.data.classes, {"train": Split(train.images[:batch], train.labels[:batch], [])}
            )
            self._compilation = BackgroundCompilation(
                partial(_compile_step, architecture, Task(sample, task.recipe), self._device)
            )

    def create_initial_weights(self, seed: int, body: Weights | None = None) -> Weights:
        architecture = self.architecture.with_channels_of(body) if body else self.architecture
        return architecture.create_initial_weights(len(self.task.data.classes), seed, body)

    def train_stage(
        self,
        start: Weights,
        seed: int,
        *,
        lr: float | None = None,
        epochs: float | None = None,
        head_only: bool = False,
        checkpoint_steps: Collection[int] = (),
        stop_step: int | None = None,
    ) -> TrainingResult:
        """Train from `start` for the whole schedule, or only for its first `stop_step` steps."""
        recipe = self.task.recipe.model_copy(update={"epochs": epochs or self.task.recipe.epochs})
        state, images = self._get_state(start), self._images["train"]
        peak_lr, step_count = lr or recipe.lr, recipe.get_step_count(len(images))
        learning_rates = [
            peak_lr * recipe.get_lr_factor(step, step_count)
            for step in range(stop_step or step_count)
        ]
        losses = torch.zeros(len(learning_rates), device=self._device)
        batches, checkpoints = draw_batches(images, self._labels, recipe, seed), {}
        step = self._prepare_step(state, head_only)
        step.begin_stage(start)
        # Dropout draws from the global generators.
        with fork_seeded_rng(self._device, seed), use_device(self._device, exact=False):
            for completed_steps, learning_rate in enumerate(learning_rates, start=1):
                start_time, draws = time.perf_counter(), next(batches)
                losses[completed_steps - 1] = step(draws, learning_rate)
                if completed_steps % LOSS_CHECK_INTERVAL == 0 or completed_steps == len(losses):
                    _validate_finite(
                        losses[:completed_steps], f"the loss, at a learning rate of {peak_lr:g},"
                    )
                self.work += TrainingWork(len(draws), time.perf_counter() - start_time)
                if completed_steps in checkpoint_steps:
                    checkpoints[completed_steps] = state.read_weights(start)
                self._on_step()
        weights = state.read_weights(start)
        if not stop_step:
            weights = self._clear_dead_channels(weights)
        return TrainingResult(weights, _summarize_curve(losses.cpu(), learning_rates), checkpoints)

    def reconstruct_stage(self, step: PruningStep, seed: int) -> TrainingResult:
        """Recover from `step` by layer-wise reconstruction on a sample of the training images."""
        inputs, model = self._draw_calibration_inputs(seed), self._build_plain_model(step.unpruned)
        shrunk_model = self._build_plain_model(step.pruned) if step.kept_outputs else None
        with use_device(self._device, exact=True):
            weights = reconstruct_weights(model, inputs, step, seed, self._on_step, shrunk_model)
        return TrainingResult(self._clear_dead_channels(weights), (), {})

    def measure_channel_effects(
        self, weights: Weights, groups: Sequence[ChannelGroup], seed: int
    ) -> ChannelValues:
        """Return each channel's effect on the logits, on a sample of the training images."""
        inputs, model = self._draw_calibration_inputs(seed), self._build_plain_model(weights)
        model.load_state_dict(weights.tensors)
        batches = inputs.tensor_split(max(1, len(inputs) // _EFFECT_BATCH_SIZE))
        with use_device(self._device, exact=True):
            return measure_channel_effects(model, batches, groups, seed, self._on_step)

    def refit_head(self, weights: Weights) -> Weights:
        """Fit the head's kept weights to the features of unaugmented training images.

        The sample grows with the stage's length, so that refitting stays a small part of it.
        """
        task, name = self.task, self.architecture.linear_head_name
        train = task.data.splits["train"]
        indices = select_fit_indices(train.labels, task.step_count * task.recipe.batch // 3)
        features, key = self.extract_head_inputs(weights, train.images[indices]), f"{name}.weight"
        _validate_finite(features, "the network's output")
        head, labels = weights.get_layer(key), torch.tensor(train.labels[indices])
        weight, bias = fit_linear_head(
            features, labels.to(self._device), head.shape[0], head.mask.to(self._device)
        )
        layers = dict(weights.layers)
        if key in layers:
            layers[key] = replace(head, values=weight.cpu().numpy().ravel()[head.indices])
        fitted = {key: weight.cpu(), f"{name}.bias": bias.cpu()}
        return Weights.from_layers(layers, weights.others | fitted)

    def extract_head_inputs(self, weights: Weights, images: NDArray[np.uint8]) -> Tensor:
        """Return the features that the linear head reads, on the device."""
        head = self._get_state(weights).model.get_submodule(str(self.architecture.linear_head_name))
        batches: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, x: batches.append(x[0].flatten(1).clone())):
            self.compute_logits(weights, images)
        return torch.cat(batches)

    def compute_logits(self, weights: Weights, images: NDArray[np.uint8]) -> Tensor:
        """Return the float32 logits of `images`, on the CPU."""
        return self._compute_outputs(weights, _convert_to_tensor(images, _CPU), ())[0]

    def score_split(self, weights: Weights, split: str) -> Score:
        """Score `weights` on `split` in float32, the precision of a saved ticket."""
        logits, _ = self._compute_outputs(weights, self._images[split], ())
        return self._score_logits(logits, split)

    def score_and_calibrate(self, weights: Weights) -> tuple[Score, Calibration]:
        """Score `weights` on val, and calibrate them from that pass and a few training images."""
        layers, train_images = self._get_state(weights).feature_layers, self._images["train"]
        logits, features = self._compute_outputs(weights, self._images["val"], layers)
        score = self._score_logits(logits, "val")
        sample = train_images[select_fit_images(len(train_images))]
        _, train_features = self._compute_outputs(weights, sample, layers)
        val = self.task.data.splits["val"]
        return score, fit_calibration(
            val, logits.numpy(), layers, features.numpy(), train_features.numpy()
        )

    @torch.no_grad()
    def _compute_outputs(
        self, weights: Weights, images: Tensor, layers: Sequence[str]
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and the pooled inputs of `layers`, on the CPU."""
        state = self._get_state(weights)
        state.device_model.load_weights(weights)
        network = FeatureNetwork(state.model.eval(), layers)
        outputs = []
        with use_device(self._device, exact=True):
            for batch in images.split(state.device_model.inference_batch_size):
                outputs.append(network(to_inputs(batch.to(self._device))))
                self._on_step()
        logits, features = (torch.cat(batches).cpu() for batches in zip(*outputs, strict=True))
        return logits, features

    def _score_logits(self, logits: Tensor, split: str) -> Score:
        if split == "val":  # Test images must not be able to end a chain.
            _validate_finite(logits, "the network's output")
        return Score.from_logits(logits, self.task.data.splits[split].labels)

    @cached_property
    def _is_streaming(self) -> bool:
        byte_count = sum(split.images.nbytes for split in self.task.data.splits.values())
        return not fits_on_device(self._device, byte_count)

    @cached_property
    def _images(self) -> dict[str, Tensor]:
        device, splits = _CPU if self._is_streaming else self._device, self.task.data.splits
        return {name: _convert_to_tensor(split.images, device) for name, split in splits.items()}

    @cached_property
    def _labels(self) -> Tensor:
        return _convert_to_tensor(self.task.data.splits["train"].labels, self._device)

    def _get_state(self, weights: Weights) -> _ModelState:
        """Return the state for the channels of `weights`. It replaces one with other channels."""
        architecture = self.architecture.with_channels_of(weights)
        if not self._state or self._state.architecture.channels != architecture.channels:
            self._state = None  # This frees the device's memory first.
            self._state = _ModelState(architecture, self.task, self._device)
        return self._state

    def _build_plain_model(self, weights: Weights) -> nn.Module:
        """Build a model with the shapes of `weights`. The state's model may have sparse layers."""
        architecture = self.architecture.with_channels_of(weights)
        model: Any = architecture.build_model(len(self.task.data.classes))
        return cast(nn.Module, model.to(self._device, memory_format=torch.channels_last))

    def _draw_calibration_inputs(self, seed: int) -> Tensor:
        height, width = self.task.data.size
        count = min(MAX_CALIBRATION_IMAGES, max(2, MAX_CALIBRATION_PIXELS // (height * width)))
        images, recipe = self._images["train"], Recipe(batch=count)
        indices = next(draw_batches(images, self._labels, recipe, seed))[:, 0]
        return to_inputs(images[indices].to(self._device))

    def _clear_dead_channels(self, weights: Weights) -> Weights:
        if weights.kept_count == weights.prunable_count:
            return weights
        return self._get_state(weights).channel_tracer.clear_dead_channels(weights)

    def _prepare_step(self, state: _ModelState, head_only: bool) -> TrainingStep:
        if not self.is_compiled and self._compilation and self._compilation.has_succeeded:
            self.is_compiled = True
            state.training_steps.pop(False, None)
        if head_only not in state.training_steps:
            state.training_steps[head_only] = self._create_step(state, head_only)
        return state.training_steps[head_only]

    def _create_step(self, state: _ModelState, head_only: bool) -> TrainingStep:
        """Create the step. On a GPU, that runs it, and the batch is split until it fits."""
        is_shrunk = state.architecture.channels != self.architecture.channels
        micro_batch_count = self._micro_batch_count
        while True:
            try:
                # Compiling and capturing run warm-up steps, which draw random numbers.
                with fork_seeded_rng(self._device, 0), use_device(self._device, exact=False):
                    step = TrainingStep(
                        state.device_model,
                        self._images["train"],
                        self._labels,
                        self.task.recipe,
                        head_only=head_only,
                        compile=self.is_compiled and not head_only and not is_shrunk,
                        stream=self._is_streaming,
                        micro_batch_count=micro_batch_count,
                    )
            # cuBLAS and cuDNN report a failed allocation as a plain RuntimeError.
            except RuntimeError:
                if 2 * micro_batch_count > min(MAX_MICRO_BATCHES, self.task.batch_size // 2):
                    raise
            else:  # An error that splitting does not remedy must not affect later stages.
                self._micro_batch_count = micro_batch_count
                return step
            micro_batch_count *= 2
            state.model.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()


def _compile_step(architecture: Architecture, task: Task, device: torch.device) -> None:
    trainer = Trainer(architecture, task, device)
    trainer.is_compiled = True
    trainer.train_stage(trainer.create_initial_weights(0), 0, stop_step=1)


def _convert_to_tensor(array: NDArray[Any], device: torch.device) -> Tensor:
    # Arrays in shared memory are read-only, and are only read.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array).to(device).contiguous()


def _validate_finite(values: Tensor, description: str) -> None:
    if not values.isfinite().all():
        raise Diverged(f"Training diverged: {description} is not finite. Lower the learning rate.")


def _summarize_curve(losses: Tensor, learning_rates: list[float]) -> Curve:
    curve, completed_steps = [], 0
    for chunk in losses.tensor_split(min(MAX_CURVE_ROWS, len(losses))):
        completed_steps += len(chunk)
        curve.append((completed_steps, float(chunk.mean()), learning_rates[completed_steps - 1]))
    return curve
