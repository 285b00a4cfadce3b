"""Runs a function on batches of images in parallel.

Much of the work on a small image holds the GIL, so only processes can occupy many cores.
"""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

from lottery.job_limits import count_granted_cores

MIN_IMAGES_FOR_PROCESSES = 2000
"""Fewer images take less time than starting processes would save."""
_MAX_PROCESSES = 32
_WORKER_ENVIRONMENT = dict.fromkeys(
    ("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "PYTHONSAFEPATH"), "1"
)


def map_in_parallel[T, R](
    function: Callable[[T], R], batches: Sequence[T], image_count: int
) -> AbstractContextManager[Iterator[R]]:
    """Provide the result for each of `batches`, in order. Leaving the block cancels the rest."""
    worker_count = min(count_granted_cores(), len(batches)) if len(batches) > 1 else 1
    if worker_count > 1 and image_count >= MIN_IMAGES_FOR_PROCESSES:
        return _map_in_processes(function, batches, min(worker_count, _MAX_PROCESSES))
    return _map_in_threads(function, batches, worker_count)


@contextmanager
def _map_in_threads[T, R](
    function: Callable[[T], R], batches: Sequence[T], thread_count: int
) -> Iterator[Iterator[R]]:
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield pool.map(function, batches)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def _map_in_processes[T, R](
    function: Callable[[T], R], batches: Sequence[T], process_count: int
) -> Iterator[Iterator[R]]:
    # Unlike `multiprocessing`, loky does not run the user's main script again in each process.
    from joblib.externals.loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        process_count, initializer=_watch_parent, initargs=(os.getpid(),), env=_WORKER_ENVIRONMENT
    )
    try:
        # The processes inherit this mask, so Ctrl-C reaches only their parent.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            # `pool.map` would cancel futures after an error, which breaks loky's shutdown.
            futures = deque(pool.submit(function, batch) for batch in batches)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield (futures.popleft().result() for _ in batches)
    finally:
        pool.shutdown(kill_workers=True)


def _watch_parent(parent_id: int) -> None:
    """End this process if its parent is killed. It would otherwise wait for work forever."""

    def exit_after_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()
