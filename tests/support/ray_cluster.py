"""A real Ray cluster of several nodes, on the loopback addresses of a network namespace."""

import os
import secrets
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.commands import BIN_DIRECTORY, get_isolation_prefix, wait_until

PID_NAMESPACE_OPTIONS = ("--pid", "--fork", "--kill-child", "--mount-proc")
"""With these options of `unshare`, all descendants are killed when the first process exits."""
ADDRESS, JOB_ADDRESS = "127.0.0.1:6379", "http://127.0.0.1:8265"
_ROOT = Path(__file__).parents[2]

needs_cluster = pytest.mark.skipif(
    not get_isolation_prefix(*PID_NAMESPACE_OPTIONS), reason="needs network and PID namespaces"
)


class Cluster:
    """The head has no CPUs or GPUs. Other nodes see neither `hidden_paths` nor the source code."""

    def __init__(self, directory, hidden_paths, environment, *, has_head=True):
        self.directory, self._node_count = Path(directory), 1
        ray_tmpdir = self.directory / "ray"
        ray_tmpdir.mkdir()
        self._hidden_paths = [*hidden_paths, ray_tmpdir, _ROOT / "lottery", _ROOT / "search"]
        (self.directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        self._environment = environment | {
            "HOME": directory,
            "PYTHONDONTWRITEBYTECODE": "",  # A node compiles the code that it receives only once.
            "RAY_TMPDIR": str(ray_tmpdir),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_enable_worker_prestart": "0",  # Prestarted workers lack the runtime environment.
            "RAY_prestart_worker_first_driver": "0",
            "RAY_health_check_period_ms": "500",
            "RAY_worker_niceness": "0",  # Otherwise concurrent tests starve the workers.
        }
        command = [*get_isolation_prefix(*PID_NAMESPACE_OPTIONS), "sh", "-c", "echo; cat"]
        self._namespace_owner = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._namespace_owner.stdout.readline()
        user_options = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        target = f"--target={self._namespace_owner.children()[0].pid}"
        self._nsenter = ["nsenter", target, *user_options, "--net", "--pid", "--mount"]
        if has_head:
            omitted = "--include-dashboard=false", "--no-monitor"
            self._start_node([], "--head", *omitted, "--num-cpus=0", "--num-gpus=0")

    def close(self):
        self._namespace_owner.communicate()
        for log_path in self.directory.glob("*.log"):
            print(log_path.read_text())  # Pytest shows it after a failure.

    def add_node(self, gpus):
        self._node_count += 1
        resources = "--num-cpus=1", f"--num-gpus={gpus}"
        return self._start_node(self._build_node_prefix(), f"--address={ADDRESS}", *resources)

    def start_job_server(self):
        """Start a cluster of one node with the Jobs API, whose disk is lost when it is killed."""
        options = "--head", "--include-dashboard=true", "--num-cpus=1", "--num-gpus=0"
        return self._start_node(self._build_node_prefix(), "--no-monitor", *options)

    def start_program(self, name, *arguments):
        return self._start_process(BIN_DIRECTORY / name, *arguments)

    @property
    def token(self):
        return self._environment["RAY_AUTH_TOKEN"]

    def _build_node_prefix(self):
        mounts = [f"mount -t tmpfs hidden {shlex.quote(str(path))}" for path in self._hidden_paths]
        script = "; ".join([*mounts, 'exec "$@"'])
        return ["unshare", *PID_NAMESPACE_OPTIONS, "sh", "-ec", script, "sh"]

    def start_search(self, *arguments):
        lottery = BIN_DIRECTORY / "lottery"
        return self._start_process(lottery, "search", *arguments, "--address", ADDRESS)

    def wait_until_true(self, expression):
        """Evaluate a Python `expression` in a new Ray driver until it is true."""
        script = (
            f"import ray, time; ray.init({ADDRESS!r})\nwhile not ({expression}): time.sleep(0.2)"
        )
        process = self._start_process(sys.executable, "-c", script)
        assert process.wait_for_exit() == 0, process.output

    def _start_process(self, *command):
        log_path = self.directory / f"{secrets.token_hex(4)}.log"
        with log_path.open("w") as file:
            process = psutil.Popen(
                [*self._nsenter, *map(str, command)],
                env=self._environment,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        return LoggedProcess(process, log_path)

    def _start_node(self, prefix, *options):
        port_names = ["min-worker", "max-worker"]
        if "--include-dashboard=true" not in options:  # Jobs need the agent's port to be fixed.
            port_names.append("dashboard-agent-listen")
        node = self._start_process(
            *(*prefix, BIN_DIRECTORY / "ray", "start", "--block", *options),
            f"--node-ip-address=127.0.0.{self._node_count}",
            "--object-store-memory=200000000",
            "--include-log-monitor=false",
            *(f"--{name}-port=0" for name in port_names),
        )
        node.wait_for_output("Ray runtime started")
        return node


class LoggedProcess:
    def __init__(self, process, log_path):
        self._process, self._log_path = process, log_path

    @property
    def output(self):
        return self._log_path.read_text()

    def count_training_workers(self):
        """Return how many of this node's processes are running a trial."""
        names = [child.name() for child in self._process.children(recursive=True)]
        return sum(name.endswith(".train") for name in names)

    def wait_until(self, condition):
        """Wait for `condition`, and fail if the process exits first."""

        def check_condition():
            has_exited = self._process.poll() is not None
            return condition() or (has_exited and pytest.fail(f"It exited:\n{self.output}"))

        wait_until(check_condition)

    def wait_for_output(self, text):
        self.wait_until(lambda: text in self.output)

    def wait_for_exit(self):
        return self._process.wait(240)

    def send_signal(self, number):
        self._process.children()[0].send_signal(number)
