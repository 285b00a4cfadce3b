"""Screening: a frozen pretrained network with a fitted head, which is a round 0 in seconds."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lottery.data.dataset import Dataset
from lottery.metrics.calibration import Calibration, fit_calibration
from lottery.metrics.distribution import select_fit_images
from lottery.metrics.mirror_symmetry import is_mirror_symmetric
from lottery.metrics.scores import Score
from lottery.models.pooled_inputs import select_feature_layers
from lottery.models.weights import Weights
from lottery.network import Network
from lottery.stages.cache import Stage, StageCache
from lottery.stages.keys import HeadFitKey, TaskKey
from lottery.storage.disk_cache import Cache
from lottery.training.features import FeatureExtractor
from lottery.training.hardware import select_device
from lottery.training.head_fitting import fit_linear_head, select_fit_indices
from lottery.training.trainer import Task, TrainingResult

_MIRRORED_VAL = "mirrored val"


class Screener:
    """Fits and scores a head at each of `depth_ratios`. One forward pass serves all of them."""

    def __init__(
        self,
        network: Network,
        data: Dataset,
        depth_ratios: Collection[float] = (1.0,),
        *,
        cache: Cache | None = None,
        device: str | torch.device | None = None,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        self._network, self._data, self._depth_ratios = network, data, depth_ratios
        self._stages, self._device = StageCache(cache), select_device(device)
        self._on_step = on_step
        self._features: dict[str, tuple[dict[float, Tensor], dict[str, Tensor]]] = {}

    def fit_head(self, depth_ratio: float = 1.0) -> Stage:
        """Return the frozen network with a fitted head, its scores and its calibration."""
        network = self._network.truncate_blocks(depth_ratio)
        task_key = TaskKey.from_task(network.architecture, Task(self._data))
        key = HeadFitKey(task=task_key, body_fingerprint=self._network.fingerprint)
        stage = self._stages.get_or_train(key, partial(self._train_head, network))
        scores = {split: self._score_stage(stage, depth_ratio, split) for split in ("val", "test")}
        return replace(stage, scores=scores, calibration=self._calibrate_stage(stage, depth_ratio))

    def detect_mirror_symmetry(self, stage: Stage, depth_ratio: float = 1.0) -> bool:
        """Return whether mirroring preserves labels, by how `stage` labels validation images."""
        return is_mirror_symmetric(
            *(self._score_stage(stage, depth_ratio, split) for split in ("val", _MIRRORED_VAL))
        )

    def _train_head(self, network: Network, seed: int) -> TrainingResult:
        architecture, class_count = network.architecture, len(self._data.classes)
        features = self._get_features("train")[0][architecture.depth_ratio]
        labels = torch.tensor(self._data.splits["train"].labels[self._fit_indices])
        weight, bias = fit_linear_head(features, labels.to(self._device), class_count)
        size = self._data.size
        body = network.resize_body(size)
        initial = architecture.with_input_size(size).create_initial_weights(class_count, seed, body)
        name = architecture.linear_head_name
        head = {f"{name}.weight": weight.cpu(), f"{name}.bias": bias.cpu()}
        return TrainingResult(Weights(initial.layers, initial.others | head), (), {})

    def _calibrate_stage(self, stage: Stage, depth_ratio: float) -> Calibration:
        val = self._data.splits["val"]

        def compute_calibration() -> Calibration:
            logits = self._compute_logits(stage, depth_ratio, "val").numpy()
            keys = stage.weights.layers.keys() | stage.weights.others.keys()
            layers = [name for name in self._feature_layers if f"{name}.weight" in keys]
            features, train_features = (
                torch.cat([self._get_features(split)[1][name] for name in layers], 1).cpu().numpy()
                for split in ("val", "train")
            )
            sample = train_features[select_fit_images(len(train_features))]
            return fit_calibration(val, logits, layers, features, sample)

        name = stage.get_result_name("calibration", val.fingerprint)
        return self._stages.get_or_compute(name, Calibration, compute_calibration)

    def _compute_logits(self, stage: Stage, depth_ratio: float, split: str) -> Tensor:
        name = self._network.architecture.linear_head_name
        weight, bias = (stage.weights.others[f"{name}.{part}"] for part in ("weight", "bias"))
        return F.linear(self._get_features(split)[0][depth_ratio].cpu(), weight, bias)

    def _score_stage(self, stage: Stage, depth_ratio: float, split: str) -> Score:
        data = self._data.splits["val" if split == _MIRRORED_VAL else split]
        return self._stages.get_or_compute(
            stage.get_result_name(f"{split} score", data.fingerprint),
            Score,
            lambda: Score.from_logits(self._compute_logits(stage, depth_ratio, split), data.labels),
        )

    def _get_features(self, split: str) -> tuple[dict[float, Tensor], dict[str, Tensor]]:
        """Return the head's input by depth ratio, and the pooled inputs of `_feature_layers`."""
        if split not in self._features:
            splits = self._data.splits
            if split == "train":
                images = splits["train"].images[self._fit_indices]
            elif split == _MIRRORED_VAL:
                images = splits["val"].images[:, :, ::-1]
            else:
                images = splits[split].images
            layers = self._feature_layers if split in ("train", "val") else ()
            self._features[split] = self._extractor.extract_features(images, layers)
        return self._features[split]

    @cached_property
    def _feature_layers(self) -> list[str]:
        return select_feature_layers(self._extractor.model, self._data.size)

    @cached_property
    def _fit_indices(self) -> NDArray[np.int64]:
        return select_fit_indices(self._data.splits["train"].labels)

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        architecture, size = self._network.architecture, self._data.size
        assert self._network.body, "only pretrained weights can be screened"
        return FeatureExtractor(
            architecture.with_input_size(size),
            architecture.resize_weights(self._network.body, size),
            size,
            self._depth_ratios,
            self._device,
            self._on_step,
        )
