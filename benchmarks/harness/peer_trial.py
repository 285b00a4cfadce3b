"""The peer's trial: one chain, with torch.nn.utils.prune and a DataLoader."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset
from torchvision.transforms import v2

import lottery
from lottery.data import Dataset, Split
from lottery.models.layers import get_prunable_weights
from lottery.models.weights import Weights
from lottery.network import Network
from lottery.training import TrainingWork
from lottery.training.hardware import get_inference_batch_size, has_native_bf16
from lottery.training.head_fitting import fit_linear_head
from lottery.training.rescaling import rescale_for_fine_tuning


class AugmentedImages(TorchDataset[tuple[Tensor, int]]):
    def __init__(self, split: Split, recipe: lottery.Recipe) -> None:
        self.images = torch.tensor(split.images).permute(0, 3, 1, 2)
        self.labels = split.labels.tolist()
        crop = v2.RandomResizedCrop(self.images.shape[2:], (recipe.crop, 1), (1, 1))
        self.transform = v2.Compose([crop, v2.RandomHorizontalFlip(0.5 * recipe.flip)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.images[index]), self.labels[index]


class PeerTrial:
    def __init__(self, network: Network, data: Dataset, recipe: lottery.Recipe, seed: int) -> None:
        torch.manual_seed(seed)
        self.network, self.recipe, self.data = network, recipe, data
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        model: Any = network.architecture.build_model(len(data.classes), seed)
        self.model = model.to(self.device, memory_format=torch.channels_last)
        if network.body:
            self.model.load_state_dict(network.body.tensors, strict=False)
        names = (key.removesuffix(".weight") for key in get_prunable_weights(self.model))
        self.convs = {name: self.model.get_submodule(name) for name in names}
        self.steps = recipe.get_step_count(len(data.splits["train"].labels))
        # On a CPU, loader processes would compete with training.
        loader_workers = 2 if self.device.type == "cuda" else 0
        self.loader = DataLoader(
            AugmentedImages(data.splits["train"], recipe),
            recipe.batch,
            shuffle=True,
            drop_last=True,
            num_workers=loader_workers,
            multiprocessing_context="fork" if loader_workers else None,
            persistent_workers=bool(loader_workers),
            pin_memory=bool(loader_workers),
        )
        self.frozen: dict[str, Tensor] = {}
        self.work = TrainingWork()
        """The work since the previous result."""

    def run_chain(self, settings: lottery.Settings) -> Iterator[dict[str, float]]:
        """Yield the results of the linear probe, the dense training and each round."""
        self.fit_head()
        yield self.measure_network()
        fitted = Weights({}, {key: value.cpu() for key, value in self.copy_state().items()})
        rescaled = rescale_for_fine_tuning(self.network.architecture, fitted, self.recipe)
        self.model.load_state_dict(rescaled.tensors)
        initial, rewind_step = self.copy_state(), settings.get_rewind_step(self.steps)
        rewind_state = self.train_stage(self.recipe.lr, rewind_step) or initial
        yield self.measure_with_refitted_head()
        for conv in self.convs.values():
            prune.identity(conv, "weight")
        for kept in self.network.compute_kept_counts(settings):
            self.prune_weights(kept, initial, settings.freeze)
            if rewind_step is not None:
                self.model.load_state_dict(
                    {self.get_pruned_key(key): value for key, value in rewind_state.items()},
                    strict=False,
                )
            self.train_stage(settings.retrain_lr)
            yield self.measure_with_refitted_head()

    def fit_head(self) -> None:
        """Fit the head to the features of unaugmented images, as lottery-search does."""
        head, features = self.model.get_classifier(), []
        with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            self.predict_labels("train")
        labels = torch.tensor(self.data.splits["train"].labels, device=self.device)
        weight, bias = fit_linear_head(torch.cat(features), labels, len(self.data.classes))
        head.load_state_dict({"weight": weight, "bias": bias})

    def measure_with_refitted_head(self) -> dict[str, float]:
        """Refitting gains several points after a short stage. The chain keeps the trained head."""
        head = self.model.get_classifier()
        trained_state = copy.deepcopy(head.state_dict())
        self.fit_head()
        result = self.measure_network()
        head.load_state_dict(trained_state)
        return result

    def measure_network(self) -> dict[str, float]:
        result = {
            f"{name}_accuracy": float(
                (self.predict_labels(name).numpy() == self.data.splits[name].labels).mean()
            )
            for name in ("val", "test")
        }
        # A pruned layer's `weight` is no parameter, and the forward pass has just updated it.
        tensors = [p for name, p in self.model.named_parameters() if not name.endswith("_orig")]
        tensors += [conv.weight for conv in self.convs.values() if prune.is_pruned(conv)]
        work, self.work = self.work, TrainingWork()
        return result | {
            "nonzero": sum(int(tensor.count_nonzero()) for tensor in tensors),
            "images": work.images,
            "training_seconds": work.seconds,
        }

    def train_stage(
        self, lr: float, checkpoint_step: int | None = None
    ) -> dict[str, Tensor] | None:
        recipe, start_time, checkpoint, step = self.recipe, time.perf_counter(), None, 0
        optimizer = torch.optim.AdamW(
            self.model.parameters(),
            lr,
            (recipe.momentum, 0.999),
            weight_decay=recipe.weight_decay,
            fused=True,
        )
        self.model.train()
        for module in self.model.modules() if recipe.freeze_norm else ():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        while step < self.steps:
            for images, labels in self.loader:
                optimizer.param_groups[0]["lr"] = lr * recipe.get_lr_factor(step, self.steps)
                with torch.autocast(self.device.type, torch.bfloat16, has_native_bf16(self.device)):
                    logits = self.model(self.prepare_inputs(images))
                labels = labels.to(self.device, non_blocking=True)
                loss = F.cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing)
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip, foreach=True)
                optimizer.step()
                step += 1
                checkpoint = self.copy_state() if step == checkpoint_step else checkpoint
                if step == self.steps:
                    break
        loss.item()  # Synchronises with the GPU.
        self.work += TrainingWork(step * recipe.batch, time.perf_counter() - start_time)
        return checkpoint

    @torch.no_grad()
    def prune_weights(self, kept: int, initial: dict[str, Tensor], freeze: str) -> None:
        """Prune to `kept` weights by magnitude, with the LAMP allocation."""
        scores = {}
        for name, conv in self.convs.items():
            squares = (conv.weight_orig * conv.weight_mask).flatten().square()
            kept_indices = conv.weight_mask.flatten().nonzero().flatten()
            ranked, order = squares[kept_indices].sort(descending=True)
            scores[name] = kept_indices[order], ranked / ranked.cumsum(0)
        all_scores = torch.cat([lamp for _, lamp in scores.values()])
        threshold = all_scores.kthvalue(len(all_scores) - kept + 1).values
        for name, conv in self.convs.items():
            indices, lamp = scores[name]
            mask = torch.zeros(conv.weight_mask.numel(), device=self.device)
            mask = mask.index_fill(0, indices[lamp >= threshold], 1).view(conv.weight_mask.shape)
            if freeze == "trend":
                if name not in self.frozen:
                    self.frozen[name] = torch.zeros_like(conv.weight_orig)
                    conv.register_forward_pre_hook(self.create_freezing_hook(name))
                before = initial[f"{name}.weight"]
                grew = conv.weight_orig.abs() >= before.abs()
                self.frozen[name] += (conv.weight_mask - mask) * grew * before
            conv.weight_mask.copy_(mask)

    def create_freezing_hook(self, name: str) -> Callable[[Any, object], None]:
        def add_frozen_values(conv: Any, inputs: object) -> None:
            conv.weight = conv.weight + self.frozen[name]

        return add_frozen_values

    @torch.no_grad()
    def predict_labels(self, split: str) -> Tensor:
        self.model.eval()
        images = torch.tensor(self.data.splits[split].images).permute(0, 3, 1, 2)
        batches = images.split(get_inference_batch_size(self.device, self.data.size))
        return torch.cat([self.model(self.prepare_inputs(b)).argmax(1) for b in batches]).cpu()

    def prepare_inputs(self, images: Tensor) -> Tensor:
        on_device = images.to(self.device, memory_format=torch.channels_last, non_blocking=True)
        return on_device / 255

    def copy_state(self) -> dict[str, Tensor]:
        return {key: value.clone() for key, value in self.model.state_dict().items()}

    def get_pruned_key(self, key: str) -> str:
        return f"{key}_orig" if key.removesuffix(".weight") in self.convs else key
