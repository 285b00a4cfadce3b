"""The peer: the search as an experienced user would write it with standard tools.

Ray Tune and OptunaSearch run one chain for each trial, pruned by torch.nn.utils.prune and fed by a
DataLoader. It has the speed-ups that such a user knows of: images decoded once, channels-last, bf16
where it helps, a fused optimizer, reused actors, a trial on each core or several on a GPU, the best
known settings first, a head fitted before and after training, and a result after every round.

Of lottery-search it takes what must be the same: the space, recipe, networks and pixels, and a
private Ray. It has no `recovery` dimension, as retraining is the one way that it knows.

    python -m benchmarks.harness.peer SPEC DATASETS RECORD
"""

import json
import os
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import optuna
import psutil
import torch

from benchmarks.harness.peer_trial import PeerTrial
from lottery.training.hardware import use_device
from search.cluster.connection import open_connection
from search.preparation.backbones import open_networks
from search.spec.backbone_space import create_recipe
from search.spec.params import get_settings
from search.spec.parsing import read_spec
from search.spec.schema import Spec
from search.spec.space import Space

TRIALS_PER_GPU = 4
_RECORDED_KEYS = (
    *("nonzero", "val_accuracy", "test_accuracy"),
    *("images", "training_seconds", "timestamp", "config"),
)


def validate_spec(spec: Spec, networks: dict[Any, Any]) -> None:
    methods = (spec.space["criterion"], spec.space["allocation"])
    recipes = [create_recipe(spec.train, network, {}) for network in networks.values()]
    if (
        methods != ("magnitude", "lamp")
        or "initial" in spec.space["freeze"]
        or spec.source
        or any(r.optimizer != "adamw" or r.turns or r.shift or r.balance for r in recipes)
    ):
        sys.exit(
            "The peer needs criterion magnitude, allocation lamp, freeze zero or trend, and "
            "optimizer adamw. It supports none of source, train.turns, shift and balance."
        )


def main(spec_path: str, datasets_path: str, record_path: str) -> None:
    start_time, spec = psutil.Process().create_time(), read_spec(spec_path)
    space = Space({name: entry for name, entry in spec.space.items() if name != "recovery"})
    cpus, gpus = len(os.sched_getaffinity(0)), torch.cuda.device_count()
    concurrency = spec.cluster.workers or TRIALS_PER_GPU * gpus or cpus
    threads, rounds = max(1, cpus // concurrency), []

    with open_connection(None) as connection:
        networks, datasets = open_networks(spec), pickle.loads(Path(datasets_path).read_bytes())
        validate_spec(spec, networks)
        connection.join_cluster()
        from ray import tune
        from ray.tune.search.optuna import OptunaSearch

        def train_trial(config: dict[str, Any], networks: Any, datasets: Any) -> None:
            torch.set_num_threads(threads)
            network = networks[config["network"]].truncate_blocks(config["depth_ratio"])
            recipe = create_recipe(spec.train, network, config)
            trial = PeerTrial(network, datasets[config["image_size"]], recipe, spec.seed)
            with use_device(trial.device, exact=False):  # Enables cuDNN's autotuner.
                for result in trial.run_chain(get_settings(config)):
                    tune.report(result)

        class RoundRecorder(tune.Callback):
            def on_trial_result(
                self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any
            ) -> None:
                rounds.append({key: result[key] for key in _RECORDED_KEYS})
                print(
                    f"[{time.time() - start_time:4.0f} s] trial {trials.index(trial)}: "
                    f"{result['nonzero']:9,} nonzero, validation {result['val_accuracy']:.2%}",
                    flush=True,
                )

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seconds_left = spec.budget.seconds - (time.time() - start_time)
        results: Any = tune.Tuner(
            tune.with_resources(
                tune.with_parameters(train_trial, networks=networks, datasets=datasets),
                {"cpu": min(threads, cpus / concurrency), "gpu": gpus / concurrency},
            ),
            tune_config=tune.TuneConfig(
                search_alg=OptunaSearch(
                    space.distributions,
                    metric=["val_accuracy", "nonzero"],
                    mode=["max", "min"],
                    points_to_evaluate=[space.get_best_known_params("adamw")],
                    sampler=optuna.samplers.TPESampler(seed=spec.seed),
                ),
                num_samples=max(spec.budget.trials, concurrency) if spec.budget.trials else -1,
                time_budget_s=seconds_left if spec.budget.time else None,
                max_concurrent_trials=concurrency,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=str(connection.scratch_directory / "tune"),
                callbacks=[RoundRecorder()],
                failure_config=tune.FailureConfig(fail_fast=True),
                verbose=0,
            ),
        ).fit()
        if results.errors:
            raise results.errors[0]
    Path(record_path).write_text(json.dumps({"workers": concurrency, "rounds": rounds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
