"""Compiling Numba kernels, and giving them torch's threads."""

import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
import torch

_LOCK = threading.Lock()
"""Without OpenMP, Numba aborts the process if two threads run parallel kernels at once."""


def compile_kernel(
    *dependencies: Path, **options: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return `numba.njit`, with a disk cache that also depends on the files `dependencies`."""
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in dependencies))

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{checksum:08x}"  # It names the cache's files.
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # No directory for the cache is writable.
            return numba.njit(**options)(function)

    return decorate


@contextmanager
def share_torch_threads() -> Iterator[int]:
    """Give the kernels in the block as many threads as torch has, and yield that count."""
    with _LOCK:
        thread_count = torch.get_num_threads()
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        torch.set_num_threads(thread_count)  # Numba's first call changes it, as they share OpenMP.
        yield thread_count
