"""The conversion of SIGINT, SIGTERM and SIGHUP to a single KeyboardInterrupt."""

import os
import signal
import threading
from collections.abc import Callable

_GRACE_SECONDS = 5
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class InterruptHandler:
    def __init__(self, on_timeout: Callable[[int], None]) -> None:
        """Install the signal handlers.

        If the main thread does not stop after a signal, a watchdog thread calls `on_timeout` with
        the signal's number.
        """
        self.first_signal: int | None = None
        """The number of the first signal received."""
        self._stopped = threading.Event()
        signal.signal(signal.SIGALRM, self._raise_interrupt)
        for number in _SIGNALS:
            # A signal that nohup ignores stays ignored.
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle_signal)
        # No handler runs while Ray waits for a lost head, but the signal still reaches this pipe.
        read_descriptor, write_descriptor = os.pipe()
        os.set_blocking(write_descriptor, False)
        signal.set_wakeup_fd(write_descriptor)
        threading.Thread(
            target=self._run_watchdog, args=(read_descriptor, on_timeout), daemon=True
        ).start()

    def stop_handling(self) -> None:
        """Ignore further signals. Call this when only a brief clean-up remains."""
        self._stopped.set()
        for number in (signal.SIGALRM, *_SIGNALS):
            signal.signal(number, signal.SIG_IGN)

    def _handle_signal(self, number: int, frame: object) -> None:
        if self.first_signal is None:  # A second Ctrl-C would abort the clean-up.
            self.first_signal = number
            self._raise_interrupt()

    def _raise_interrupt(self, *_: object) -> None:
        signal.alarm(_GRACE_SECONDS)  # Raise again if a library catches it, or the clean-up hangs.
        raise KeyboardInterrupt

    def _run_watchdog(self, read_descriptor: int, on_timeout: Callable[[int], None]) -> None:
        while (number := os.read(read_descriptor, 1)[0]) not in _SIGNALS:
            pass
        if not self._stopped.wait(2 * _GRACE_SECONDS):
            on_timeout(number)
