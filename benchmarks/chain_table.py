"""Train every chain of a small space, and record the points for `benchmarks.samplers` to replay."""

import argparse
import random
import shutil
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

from pydantic import BaseModel

import lottery
from benchmarks.harness import workload
from lottery.data import list_data
from search.analysis.points import Point
from search.execution.chain_runner import ChainRunner
from search.execution.events import RoundResult
from search.preparation.backbones import prepare_backbone_search
from search.preparation.context import SearchContext
from search.spec.params import SCREENING_KEY, Backbone, Params
from search.spec.parsing import read_spec
from search.spec.space import Space

SPEC_PATH = Path(__file__).with_suffix(".toml")
SPLIT_SIZES = {"train": 216, "val": 180, "test": 18}
"""The images in each split of the subset, which are divided equally among the classes."""


class RecordedTrial(BaseModel):
    params: Params
    points: list[Point]


class ChainTable(BaseModel):
    """Every screening of a space, and every chain down to the lowest `keep_ratio`."""

    spec: dict[str, Any]
    class_count: int
    screening_macs: list[tuple[Backbone, int]]
    trials: list[RecordedTrial]


def copy_subset(data: Path, subset: Path) -> None:
    """Copy evenly spaced images from the class directories under `data` into three splits."""
    paths_by_class = defaultdict(list)
    for path in sorted(filter(Path.is_file, data.rglob("*"))):
        paths_by_class[path.parent.name].append(path)
    splits = [s for s, size in SPLIT_SIZES.items() for _ in range(size // len(paths_by_class))]
    if subset.exists():
        shutil.rmtree(subset)
    for label, paths in paths_by_class.items():
        selected = paths[:: max(1, len(paths) // len(splits))][: len(splits)]
        random.Random(0).shuffle(selected)
        for index, (split, path) in enumerate(zip(splits, selected, strict=False)):
            (subset / split / label).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, subset / split / label / f"{index}{path.suffix}")


def record_table(data: Path, directory: Path, overrides: list[str]) -> ChainTable:
    copy_subset(data, directory / "images")
    context = SearchContext(
        listings={"target": list_data(directory / "images")},
        run_directory=directory,
        get_executor=mock.Mock(),
        clock=mock.Mock(),
        print_message=print,
    )
    prepared = prepare_backbone_search(read_spec(str(SPEC_PATH), overrides), context)
    runner = ChainRunner(prepared.job, lottery.DiskCache(directory / "cache"), "cpu", lambda: None)
    best_known = Space(prepared.spec.space).get_best_known_params(prepared.spec.optimizer)
    screenings = [best_known | b.params | {SCREENING_KEY: True} for b in prepared.screening_macs]
    chains = Space(prepared.spec.space | {"keep_ratio": best_known["keep_ratio"]}).iter_grid()
    # In this order, consecutive chains share the runner's model.
    order = ("network", "image_size", "depth_ratio", "recovery")
    trials = []
    for params in [*screenings, *sorted(chains, key=lambda p: [p[name] for name in order])]:
        events = runner.run_trial(0, params)
        points = [event.point for event in events if isinstance(event, RoundResult)]
        trials.append(RecordedTrial(params=params, points=points))
        scores = " ".join(f"{point.val_balanced_accuracy:.2f}" for point in points)
        print(f"{time.process_time():.1f} s, {[*params.values()]}: {scores}", flush=True)
    return ChainTable(
        spec=prepared.spec.to_table(),
        class_count=len(prepared.datasets["target"].classes),
        screening_macs=list(prepared.screening_macs.items()),
        trials=trials,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="images in one directory for each class")
    parser.add_argument(
        "--out", type=workload.claim_output_directory, default=workload.DEFAULT_OUTPUT_DIRECTORY
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    table = record_table(options.data, options.out / "chains", options.set)
    (options.out / f"{options.data.name}.json").write_text(table.model_dump_json(), "utf-8")


if __name__ == "__main__":
    main()
