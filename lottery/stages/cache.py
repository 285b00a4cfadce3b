"""Trained stages, and their lookup in a cache by key."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import safetensors.torch
import timm
import torch
from pydantic import TypeAdapter

from lottery.metrics.calibration import Calibration
from lottery.metrics.scores import Score
from lottery.models.weights import Weights
from lottery.stages.code_version import get_code_version
from lottery.stages.keys import StageKey, hash_inputs
from lottery.storage.disk_cache import Cache
from lottery.training.trainer import Curve, TrainingResult


@dataclass(frozen=True)
class Stage:
    """The result of the dense training, a round, a control or a transfer."""

    name: str
    digest: str
    """The hash of the content, by which the keys of later stages refer to this one."""
    weights: Weights
    curve: Curve
    checkpoints: dict[int, Weights] = field(default_factory=dict)
    """The weights after some steps. A stage that was read from the cache has none."""
    scores: Mapping[str, Score] = field(default_factory=dict)
    """The scores by split that are known without running the network again."""
    calibration: Calibration | None = None
    """The calibration, if it is known without running the network again."""

    def get_result_name(self, kind: str, *fingerprints: str) -> str:
        """Return the cache name of the measurement `kind` on the images of `fingerprints`."""
        return hash_inputs({kind: self.name, "of": self.digest, "on": fingerprints})


class StageCache:
    """Computes a result only if `cache` lacks it. With no `cache`, it computes every result."""

    def __init__(self, cache: Cache | None) -> None:
        self._cache = cache

    def get_or_train(self, key: StageKey, train: Callable[[int], TrainingResult]) -> Stage:
        """Return the stage of `key`. On a cache miss, `train` is called with the key's seed."""
        name = key.name
        if (content := self._read_entry(name)) is not None:
            return _decode_stage(name, content)
        result = train(key.seed)
        content = _encode_stage(result.weights, result.curve)
        digest = _hash_content(content)
        for step, weights in result.checkpoints.items():
            self._write_entry(_get_checkpoint_name(digest, step), _encode_stage(weights))
        if (existing := self._write_entry(name, content)) is not None:
            return _decode_stage(name, existing)
        return Stage(name, digest, result.weights, result.curve, result.checkpoints)

    def get_checkpoint(self, stage: Stage, step: int, replay: Callable[[], Weights]) -> Stage:
        """Return the weights after `step` steps of `stage`, from `replay` if none were saved."""
        name = _get_checkpoint_name(stage.digest, step)
        content = self._get_or_encode(
            name, lambda: _encode_stage(stage.checkpoints.get(step) or replay())
        )
        return _decode_stage(name, content)

    def get_or_compute[T](self, name: str, result_type: type[T], compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which is stored as JSON under `name`."""
        adapter = _get_adapter(result_type)  # type: ignore[arg-type]
        content = self._get_or_encode(name, lambda: adapter.dump_json(compute()))
        result: T = adapter.validate_json(content)
        return result

    def _get_or_encode(self, name: str, compute: Callable[[], bytes]) -> bytes:
        if (content := self._read_entry(name)) is None:
            content = compute()
            content = self._write_entry(name, content) or content
        return content

    def _read_entry(self, name: str) -> bytes | None:
        return None if self._cache is None else self._cache.get(_get_cache_key(name))

    def _write_entry(self, name: str, content: bytes) -> bytes | None:
        """Store `content`, or return the existing entry if another writer was first."""
        return None if self._cache is None else self._cache.put(_get_cache_key(name), content)


def create_untrained_stage(weights: Weights) -> Stage:
    return Stage("", _hash_content(_encode_stage(weights)), weights, ())


@cache
def _get_adapter(result_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(result_type)


def _get_checkpoint_name(stage_digest: str, step: int) -> str:
    return hash_inputs({"of": stage_digest, "step": step})


def _get_cache_key(name: str) -> str:
    # The versions are not part of the name, so that a refactoring renames no ticket.
    versions = [get_code_version(), torch.__version__, timm.__version__]
    return hash_inputs({"name": name, "code": versions})


def _encode_stage(weights: Weights, curve: Curve = ()) -> bytes:
    rows = torch.tensor(curve, dtype=torch.float64)
    return safetensors.torch.save(weights.packed | {"/curve": rows})


def _decode_stage(name: str, content: bytes) -> Stage:
    packed = safetensors.torch.load(content)
    curve = [(int(step), loss, lr) for step, loss, lr in packed.pop("/curve").tolist()]
    return Stage(name, _hash_content(content), Weights.unpack(packed), curve)


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
