"""Compilation of exported C for this machine, and calls of it through ctypes."""

import ctypes
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lottery.errors import ExportFailed
from lottery.export.c.requirements import find_compiler
from lottery.export.c.source import Source
from lottery.inference.forward import Batch
from lottery.job_limits import count_granted_cores

COMPILER_FLAGS = ("-O3", "-march=native")
_PREDICT_FUNCTION = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)


class CompiledModel:
    """A forward function that divides a batch among threads, which call the compiled library."""

    def __init__(self, source: Source, class_count: int, directory: Path) -> None:
        for name, content in source.files.items():
            (directory / name).write_bytes(content)
        self.library_path = directory / "library.so"
        arguments = ["-pipe", "-shared", "-fPIC", "-s", "-xc", str(directory / name), "-lm"]
        command = [*find_compiler(), *COMPILER_FLAGS, *arguments, "-o", str(self.library_path)]
        try:
            subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
            self._library = ctypes.CDLL(str(self.library_path))
        except (subprocess.CalledProcessError, OSError) as error:
            cause = getattr(error, "stderr", str(error)).strip()[:600]
            raise ExportFailed(
                f"{command[0]} could not build the C for this machine. CC should name a gcc or "
                f"clang that is not a cross compiler.\n{cause}"
            ) from error
        self._predict, self._predict_rgb = (
            _PREDICT_FUNCTION((f"{source.prefix}_{name}", self._library))
            for name in ("predict", "predict_rgb")
        )
        self._class_count = class_count
        self._scratches = [
            ctypes.create_string_buffer(source.scratch_bytes) for _ in range(count_granted_cores())
        ]

    def __call__(self, images: Batch) -> Batch:
        return self._run_images(self._predict, np.ascontiguousarray(images, np.float32))

    def predict_rgb(self, pixels: NDArray[np.uint8]) -> Batch:
        """Return the logits for `pixels`, whose shape is count × height × width × 3."""
        return self._run_images(self._predict_rgb, np.ascontiguousarray(pixels))

    def _run_images(self, predict: Callable[..., None], images: NDArray[Any]) -> Batch:
        logits = np.empty((len(images), self._class_count), np.float32)
        thread_count = min(len(images), len(self._scratches))

        def run_share(index: int) -> None:
            share = slice(index, None, thread_count)
            for image, image_logits in zip(images[share], logits[share], strict=True):
                predict(image.ctypes.data, image_logits.ctypes.data, self._scratches[index])

        if thread_count == 1:  # The latency of one image must not include a thread's start.
            run_share(0)
        else:
            with ThreadPoolExecutor() as pool:
                list(pool.map(run_share, range(thread_count)))
        return logits
