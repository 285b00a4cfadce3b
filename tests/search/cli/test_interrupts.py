import signal
import subprocess
import sys

import pytest

SCRIPT = """
import signal, sys, time
from search.cli import interrupts
interrupts._GRACE_SECONDS = 1
signal.signal(signal.SIGHUP, getattr(signal, sys.argv[1]))
handler = interrupts.InterruptHandler(print)
for number in (signal.SIGHUP, signal.SIGINT):
    try:
        signal.raise_signal(number)
        print("ignored")
    except KeyboardInterrupt:
        print("caught")
try:
    time.sleep(30)
except KeyboardInterrupt:
    print("repeated", handler.first_signal)
"""


@pytest.mark.parametrize(
    ("sighup_handler", "expected"),
    [("SIG_DFL", "caught ignored repeated 1"), ("SIG_IGN", "ignored caught repeated 2")],
)
def test_only_the_first_signal_interrupts_and_is_repeated_if_caught(sighup_handler, expected):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, sighup_handler], text=True)
    assert output.split() == expected.split()


def test_the_watchdog_receives_a_signal_while_the_main_thread_is_deadlocked():
    script = """
import ctypes, os, threading
from search.cli import interrupts
interrupts._GRACE_SECONDS = 0.1
interrupts.InterruptHandler(os._exit)
threading.Timer(0.5, os.kill, (os.getpid(), 15)).start()
libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=30).returncode == signal.SIGTERM
