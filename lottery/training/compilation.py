"""Filling `torch.compile`'s disk cache from another process, while this one trains."""

import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable

import cloudpickle

_PROGRAM = "import pickle, sys; pickle.load(sys.stdin.buffer)()"


class BackgroundCompilation:
    """Calls `compile_step` in a child process. A thread would hold the GIL while it traces."""

    def __init__(self, compile_step: Callable[[], object]) -> None:
        with tempfile.TemporaryFile() as stream:  # Writing to a pipe would wait for the imports.
            cloudpickle.dump(compile_step, stream)
            stream.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                stdin=stream,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        weakref.finalize(self, _kill_process, self._process)

    @property
    def has_succeeded(self) -> bool:
        return self._process.poll() == 0


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
