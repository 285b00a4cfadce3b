"""One update of the kept weights. It is captured as a CUDA graph on a GPU, and eager on a CPU."""

import gc
import warnings
from collections.abc import Callable, Collection
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lottery.models.inputs import to_inputs
from lottery.models.layers import get_head_keys, get_weighted_layers
from lottery.models.weights import Weights
from lottery.training.batches import DRAW_COLUMNS, crop_batch, gather_batch
from lottery.training.device_model import DeviceModel
from lottery.training.hardware import select_autocast_dtype
from lottery.training.recipe import Recipe

_INITIAL_LOSS_SCALE = 2.0**10


class TrainingStep:
    """One optimizer step. Its inputs are copied into fixed buffers, as a CUDA graph requires."""

    def __init__(
        self,
        device_model: DeviceModel,
        images: Tensor,
        labels: Tensor,
        recipe: Recipe,
        *,
        head_only: bool = False,
        capture: bool = True,
        compile: bool = False,
        stream: bool = False,
        micro_batch_count: int = 1,
    ) -> None:
        """`labels` must be on the device, and so must `images` unless `stream` is set.

        The gradients of `micro_batch_count` parts of the batch are accumulated, to save memory.
        Call `begin_stage` before the first step.
        """
        device, self._device_model, self._model = labels.device, device_model, device_model.model
        self._images, self._labels, self._recipe = images, labels, recipe
        self._dtype = select_autocast_dtype(device) if device_model.allows_bf16 else None
        self._head_only, batch_size = head_only, recipe.get_batch_size(len(labels))
        self._micro_batch_count = max(
            micro_batch_count, ceil(batch_size / device_model.max_batch_size)
        )
        self._draws = torch.zeros(batch_size, DRAW_COLUMNS, dtype=torch.long, device=device)
        self._staged_images = images[:batch_size].to(device, copy=True) if stream else None
        self._lr = torch.zeros((), device=device)
        self._loss = torch.zeros((), device=device)
        self._forward: Callable[[Tensor], Tensor] = self._model
        self._graph: torch.cuda.CUDAGraph | None = None
        self._scaler = torch.amp.GradScaler(
            device.type, _INITIAL_LOSS_SCALE, enabled=self._dtype == torch.float16
        )
        self._scaler.scale(self._loss)  # The first call allocates the scale.
        self._initial_scaler_state = self._scaler.state_dict()
        if compile:
            self._compile_forward()
        if capture and device.type == "cuda":
            self._capture_graph()

    def begin_stage(self, start: Weights) -> None:
        """Start a stage from `start`, with zero momentum."""
        self._device_model.load_weights(start)
        masks = self._device_model.get_masks(start)
        if self._graph:
            for state in self._optimizer.state.values():
                for buffer in state.values():
                    buffer.zero_()
        else:  # The parameters may be new ones, and only some of them need a mask.
            self._create_optimizer(masks.keys())
        for name, mask in self._masks.items():
            mask.copy_(masks[name]) if name in masks else mask.fill_(1)
        self._scaler.update(_INITIAL_LOSS_SCALE)  # It discards the state of an aborted step.
        self._scaler.load_state_dict(self._initial_scaler_state)  # It resets the growth counter.
        self._set_training_mode()

    def __call__(self, draws: Tensor, lr: float) -> Tensor:
        """Take one step and return its loss, in a buffer that the next step overwrites."""
        self._device_model.mark_modified()
        if (
            self._staged_images is not None
        ):  # The host gathers these during the GPU's previous step.
            self._staged_images.copy_(self._images[draws[:, 0]])
        self._draws.copy_(draws)
        self._lr.fill_(lr)
        self._graph.replay() if self._graph else self._run_step()
        return self._loss

    def _gather_inputs(self) -> Tensor:
        images, draws = self._images, self._draws
        if self._staged_images is not None:
            staged_indices = torch.arange(len(draws), device=draws.device).unsqueeze(1)
            images, draws = self._staged_images, torch.cat([staged_indices, draws[:, 1:]], dim=1)
        inputs = to_inputs(gather_batch(images, draws))
        return crop_batch(inputs, draws, self._recipe.crop) if self._recipe.crop < 1 else inputs

    def _accumulate_gradients(self) -> None:
        batch = self._gather_inputs(), self._labels[self._draws[:, 0]]
        self._loss.zero_()
        micro_batches = (tensor.tensor_split(self._micro_batch_count) for tensor in batch)
        for inputs, labels in zip(*micro_batches, strict=True):
            with torch.autocast(
                inputs.device.type, self._dtype, self._dtype is not None, cache_enabled=False
            ):
                logits = self._forward(inputs)
            loss = F.cross_entropy(
                logits.float(), labels, label_smoothing=self._recipe.label_smoothing
            ) * (len(labels) / len(self._draws))
            self._scaler.scale(loss).backward()
            self._loss += loss.detach()

    def _run_step(self) -> None:
        recipe = self._recipe
        self._optimizer.zero_grad()
        self._accumulate_gradients()
        self._scaler.unscale_(self._optimizer)

        # A frozen weight gets no gradient and no decay, so no momentum: its update is exactly 0.
        masked = [
            (weight.grad, weight, mask)
            for name, mask in self._masks.items()
            if (weight := self._trainable[name]).grad is not None
        ]
        gradients, weights, masks = ([row[i] for row in masked] for i in range(3))
        with torch.no_grad():
            if masked:
                torch._foreach_mul_(gradients, masks)
            if recipe.clip:
                nn.utils.clip_grad_norm_(self._trainable.values(), recipe.clip, foreach=True)
            if masked and recipe.optimizer == "sgd":
                torch._foreach_addcmul_(gradients, weights, masks, value=recipe.weight_decay)
            elif masked:
                rates = torch._foreach_mul(masks, self._lr)
                torch._foreach_addcmul_(weights, weights, rates, value=-recipe.weight_decay)
            self._scaler.step(self._optimizer)
            self._scaler.update()

    def _create_optimizer(self, masked: Collection[str]) -> None:
        """Create an optimizer for the model's parameters, and a mask for each one in `masked`."""
        head_keys = get_head_keys(self._model)
        self._trainable = {
            name: value
            for name, value in self._model.named_parameters()
            if name in head_keys or not self._head_only
        }
        self._masks = {n: torch.ones_like(w) for n, w in self._trainable.items() if n in masked}
        groups: list[dict[str, Any]] = [
            {"params": [self._trainable[name] for name in self._masks], "weight_decay": 0},
            {
                "params": [
                    value for name, value in self._trainable.items() if name not in self._masks
                ]
            },
        ]
        recipe = self._recipe
        options: dict[str, Any] = {
            "lr": self._lr,
            "weight_decay": recipe.weight_decay,
            "fused": True,
        }
        self._optimizer = (
            torch.optim.SGD(groups, momentum=recipe.momentum, **options)
            if recipe.optimizer == "sgd"
            else torch.optim.AdamW(
                groups, betas=(recipe.momentum, 0.999), capturable=self._lr.is_cuda, **options
            )
        )
        # Fused SGD leaves its momentum uninitialized if an overflow skips its first step.
        if recipe.optimizer == "sgd" and self._scaler.is_enabled():
            for value in self._trainable.values():
                self._optimizer.state[value]["momentum_buffer"] = torch.zeros_like(value)
        self._set_training_mode()

    def _set_training_mode(self) -> None:
        self._model.train(not self._head_only)  # Eval mode freezes the batch norm statistics.
        for module in self._model.modules() if self._recipe.freeze_norm else ():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name in self._trainable)

    def _compile_forward(self) -> None:
        """Compile the forward pass, or stay eager if that fails, as it does with no C compiler."""
        self._device_model.mark_modified()
        self._create_optimizer(())
        # In a function, the model's hooks join its graph.
        self._forward = torch.compile(lambda inputs: self._model(inputs), dynamic=False)
        try:
            self._accumulate_gradients()
        except torch._dynamo.exc.TorchDynamoException as error:
            warnings.warn(f"The step is not compiled: {error}", stacklevel=1)
            self._forward = self._model

    def _capture_graph(self) -> None:
        """Capture the step. `begin_stage` undoes the warm-up's changes to weights and momentum."""
        self._device_model.mark_modified()
        self._create_optimizer(get_weighted_layers(self._model).keys())
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):
                self._run_step()
            is_capturable = self._is_capturable()
        torch.cuda.current_stream().wait_stream(stream)
        if is_capturable:
            self._optimizer.zero_grad()
            gc.collect()  # Freeing an earlier graph during the capture would invalidate it.
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph):
                    self._run_step()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                warnings.warn(f"The step is not captured: {error}", stacklevel=1)
                # A complete capture is what takes the random generator out of its capture mode.
                with torch.cuda.graph(torch.cuda.CUDAGraph()):
                    self._loss.zero_()
            else:
                self._graph = graph

    def _is_capturable(self) -> bool:
        """Run a step, and return False if it synchronizes with the host, which a graph cannot."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._run_step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            warnings.warn(f"The step is not captured: {error}", stacklevel=1)
            return False
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
        return True
