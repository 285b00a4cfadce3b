"""The time and memory of each command and Python entry point, on small and large inputs.

Each case starts with an empty cache, which its rows then share, as a user's commands do. The CPU
seconds are those of the whole machine, which must be idle.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageChops

from search import Run

DEFAULT_CASES = ["200x10x4000x3000", "100000x1000x32x32"]
POINT_COUNT = 4
"""The search is stopped at this many points: one screening of each default depth."""
MAX_PREDICTED_IMAGES = 10_000
_TILE_SIDE, _TILE_CLASSES = 32, 10


def create_images(source: Path, directory: Path, case: str) -> None:
    """Save JPEG mosaics of four images of `source`. The classes of three spell the label."""
    image_count, class_count, width, height = map(int, case.split("x"))
    tiles = [
        [Image.open(path).resize((_TILE_SIDE, _TILE_SIDE)) for path in sorted(each.iterdir())]
        for each in sorted(source.iterdir())[:_TILE_CLASSES]
    ]
    rng, partial = np.random.default_rng(0), directory.with_suffix(".partial")
    # Without a camera's grain, an enlarged image would be small and quick to decode.
    grain = Image.fromarray(rng.integers(16, size=(height, width, 3), dtype=np.uint8))
    for index in range(image_count):
        label = str(index % class_count).zfill(len(str(class_count - 1)))
        image = Image.new("RGB", (2 * _TILE_SIDE, 2 * _TILE_SIDE))
        digits = [*map(int, (3 * label)[:3]), int(rng.integers(_TILE_CLASSES))]
        for corner, digit in enumerate(digits):
            tile = tiles[digit][rng.integers(len(tiles[digit]))]
            image.paste(tile, (corner % 2 * _TILE_SIDE, corner // 2 * _TILE_SIDE))
        is_enlarged = width > image.width
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        (partial / label).mkdir(parents=True, exist_ok=True)
        image = ImageChops.add(image, grain) if is_enlarged else image
        image.save(partial / label / f"{index}.jpg", quality=90)
    partial.rename(directory)


class Timer:
    """Runs Python processes in `directory`, and prints a row for each."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._log_path = directory, directory / "output.log"
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = os.environ | {
            "LOTTERY_CACHE": str(directory / "cache"),
            "PYTHONPATH": os.pathsep.join(paths),
        }

    def start_process(self, *arguments: object) -> psutil.Popen:
        with self._log_path.open("a") as log:
            command = [sys.executable, *map(str, arguments)]
            return psutil.Popen(
                command, cwd=self._directory, env=self._environment, stdout=log, stderr=log
            )

    def time_command(self, name: str, *arguments: object) -> None:
        self.time_process(name, self.start_process("-m", "search", *arguments))

    def time_code(self, name: str, code: str) -> None:
        self.time_process(name, self.start_process("-c", f"import lottery, search; {code}"))

    def time_process(
        self, name: str, process: psutil.Popen, is_done: Callable[[], bool] = lambda: False
    ) -> None:
        """Wait until `process` ends or `is_done`. The memory is the sum over its descendants."""
        start_time, start_cpu_seconds, peak_bytes = time.monotonic(), _get_cpu_seconds(), 0
        while process.poll() is None and not is_done():
            with suppress(psutil.NoSuchProcess):
                tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in tree))
            time.sleep(min(0.5, 0.02 + (time.monotonic() - start_time) / 50))
        if process.returncode:
            print(f"| {name} | failed: {self._log_path.read_text().splitlines()[-1]} |", flush=True)
            return
        seconds, cpu_seconds = time.monotonic() - start_time, _get_cpu_seconds() - start_cpu_seconds
        print(
            f"| {name} | {seconds:.1f} | {cpu_seconds:.1f} | {peak_bytes // 10**6:,} |", flush=True
        )


def _get_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system)


def time_search(timer: Timer, data: Path, run: Path) -> None:
    def has_logged(text: str, count: int) -> Callable[[], bool]:
        log_path = run / "search.log"
        return lambda: log_path.exists() and log_path.read_text("utf-8").count(text) >= count

    process = timer.start_process("-m", "search", "search", data, "--out", run)
    try:
        timer.time_process("`search`, to its first trial", process, has_logged("] Trial ", 1))
        name = f"then to {POINT_COUNT} points"
        timer.time_process(name, process, has_logged(" round  0:", POINT_COUNT))
        timer.time_command("`stop`", "stop", run)
    finally:
        if process.poll() is None:
            process.terminate()
        process.wait()


def time_run(timer: Timer, data: Path, run: Path) -> None:
    """Time all that reads the run, or its smallest ticket."""
    for command in ("front", "status", "importance"):
        timer.time_command(f"`{command}`", command, run)
    point = min(Run(run).points, key=lambda point: point.nonzero)
    export = ["export", run, "--ticket", point.ticket, "--out"]
    for suffix in (".safetensors", ".onnx", ".c"):
        name = f"`export` of {point.nonzero:,} non-zeros to {suffix}"
        timer.time_command(name, *export, f"model{suffix}")
    timer.time_command("`evaluate` .onnx", "evaluate", "model.onnx", data)
    paths = sorted(data.rglob("*.jpg"))[:MAX_PREDICTED_IMAGES]
    for suffix, count in ((".safetensors", 1), (".onnx", 1), (".onnx", len(paths))):
        name = f"`predict` {suffix}, {count:,} image(s)"
        timer.time_command(name, "predict", f"model{suffix}", *paths[:count])
    for name, code in {
        "import torch": "import torch",
        "read_data": f"lottery.read_data({str(data)!r})",
        "Run.rows": f"search.Run({str(run)!r}).rows(every=True)",
        "read_card": "lottery.read_card('model.safetensors')",
        "load": "lottery.load('model.safetensors')",
    }.items():
        timer.time_code(f"`{name}`", code)
    for suffix in (".onnx", ".c"):
        name = f"`export --int8` to {suffix}"
        timer.time_command(name, *export, f"int8{suffix}", "--int8", "--accept-loss")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        default=DEFAULT_CASES,
        help="directories of JPEG files, or COUNTxCLASSESxWIDTHxHEIGHT for generated ones",
    )
    parser.add_argument("--source", type=Path, help="ten class directories to generate from")
    parser.add_argument("--inputs", type=Path, default="results/bench-inputs", help="keeps them")
    parser.add_argument("--only", choices=["check", "search"], help="time only this command")
    options = parser.parse_args()
    for case in options.cases:
        data = (Path(case) if Path(case).exists() else options.inputs / case).absolute()
        if not data.exists():
            if not options.source:
                parser.error(f"{data} does not exist. Give --source to generate it.")
            create_images(options.source, data, case)
        print(f"\n| {case} | seconds | CPU seconds | MB |\n|---|---:|---:|---:|", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            timer, run = Timer(Path(directory)), Path(directory) / "run"
            if options.only != "search":
                timer.time_command("`check`", "check", data)
            if options.only != "check":
                time_search(timer, data, run)
            if not options.only:
                time_run(timer, data, run)


if __name__ == "__main__":
    main()
