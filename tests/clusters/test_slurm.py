"""The batch script, run by bash with fakes for Slurm, Ray and the search."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "clusters/slurm/search.sbatch"

# A fake program records its call once it is ready for signals.
FAKE_PRELUDE = """#!/usr/bin/env bash
record() {
  env -0 >"$CALLS/$1.env"
  printf '%s\\0' "${@:2}" >"$CALLS/$1.partial" && mv "$CALLS/$1.partial" "$CALLS/$1"
}
idle() { while :; do sleep 0.02; done; }
wait_for_release() { while [[ -e $CALLS/../hold-$1 ]]; do sleep 0.02; done; }
"""
FAKE_PROGRAMS = {
    "lottery": """
        [[ $1 == front ]] && exec seq "$POINTS"
        trap 'touch "$CALLS/ending"; wait_for_release lottery; exit "${ON_TERM:-143}"' TERM
        record lottery "$@"
        [[ $STATUS ]] && exit "$STATUS"
        idle
    """,
    "scontrol": 'record scontrol "$@"; exit "${REFUSE:-0}"',
    "srun": """
        record srun "$@"
        while [[ $1 == --* ]]; do shift; done
        CUDA_VISIBLE_DEVICES=3 exec "$@"
    """,
    "ray": """
        [[ $BROKEN ]] && echo "$BROKEN" && exit 1
        role=worker directory=${*: -1}
        [[ $* == *--head* ]] && role=head
        trap 'record "$role.ending"; wait_for_release ray; record "$role.ended"; exit' TERM
        record "$role" "$@"
        printf 127.0.0.1:4321 >"${directory#--temp-dir=}/ray_current_cluster"
        idle
    """,
}


class FakeSlurmNode:
    """Starts the script as Slurm would."""

    def __init__(self, directory):
        self.directory, self.jobs = directory, []
        self.calls, self.scratch = directory / "calls", directory / "scratch"
        for name in ("bin", "calls", "scratch"):
            (directory / name).mkdir()
        for name, code in FAKE_PROGRAMS.items():
            (directory / "bin" / name).write_text(FAKE_PRELUDE + code)
            (directory / "bin" / name).chmod(0o755)

    def start_job(self, arguments=("leaves", "--out", "runs/leaves"), **environment):
        for call in self.calls.iterdir():
            call.unlink()
        defaults = {
            "PATH": f"{self.directory / 'bin'}:{os.defpath}",
            "HOME": self.directory / "home",
            "CALLS": self.calls,
            "RAY_TMPDIR": self.scratch,
            "SLURM_JOB_ID": 7,
            "SLURM_JOB_NUM_NODES": 1,
            "SLURM_JOB_NODELIST": "n1",
            "SLURMD_NODENAME": "n1",
            "SLURM_CPUS_ON_NODE": 4,
        }
        job = subprocess.Popen(
            [SCRIPT, *arguments],
            cwd=self.directory,
            env={name: str(value) for name, value in (defaults | environment).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.jobs.append(job)
        return job

    @contextmanager
    def delay_exit(self, program):
        """In this context, the fake `program` does not exit after SIGTERM."""
        (path := self.directory / f"hold-{program}").touch()
        yield
        path.unlink()

    def wait_for_exit(self, job):
        self.log, _ = job.communicate(timeout=60)
        return job.returncode

    def run_to_time_limit(self, **environment):
        job = self.start_job(**environment)
        self.wait_for_call("lottery")
        job.send_signal(signal.SIGUSR1)
        return self.wait_for_exit(job)

    def wait_for_call(self, call):
        deadline = time.monotonic() + 60
        while not self.was_called(call):
            assert time.monotonic() < deadline, f"Timed out waiting for the call {call}."
            time.sleep(0.01)

    def was_called(self, call):
        return (self.calls / call).exists()

    def read_arguments(self, call):
        return (self.calls / call).read_text().split("\0")[:-1]

    def read_environment(self, call):
        return dict(entry.split("=", 1) for entry in self.read_arguments(f"{call}.env"))

    def run_on_three_nodes(self, **environment):
        job = self.start_job(SLURM_JOB_NUM_NODES=3, **environment)
        self.wait_for_call("lottery")
        self.wait_for_call("worker")
        job.send_signal(signal.SIGUSR1)
        return self.wait_for_exit(job)


@pytest.fixture
def node(tmp_path):
    node = FakeSlurmNode(tmp_path)
    yield node
    for job in node.jobs:
        if not job.stdout.closed:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.communicate()


@pytest.mark.parametrize("status", [0, 1, 2, 137])
def test_a_search_that_ends_by_itself_gives_the_job_its_status(node, status):
    assert node.wait_for_exit(node.start_job(STATUS=status)) == status
    assert not node.was_called("scontrol")


def test_one_node_passes_the_arguments_as_text_and_starts_no_cluster(node):
    arguments = ["my leaves", "--set", 'a="b\'s" $(touch hit) *', "", "--out=my runs/a b"]
    assert node.wait_for_exit(node.start_job(arguments, STATUS=0)) == 0
    assert node.read_arguments("lottery") == ["search", *arguments]
    assert not (
        node.was_called("head") or node.was_called("srun") or (node.directory / "hit").exists()
    )


def test_a_job_without_a_run_directory_is_refused(node):
    assert node.wait_for_exit(node.start_job(["leaves"], STATUS=0)) == 2
    assert "--out" in node.log
    assert not node.was_called("lottery")


def test_the_cache_is_next_to_the_run_unless_it_is_set(node):
    def get_cache_directory(out, **environment):
        node.wait_for_exit(node.start_job(["leaves", "--out", out], STATUS=0, **environment))
        return node.read_environment("lottery")["LOTTERY_CACHE"]

    assert get_cache_directory("my runs/leaves/") == "my runs/lottery-cache"
    assert get_cache_directory("~/leaves") == str(node.directory / "home/lottery-cache")
    assert get_cache_directory("runs/leaves", LOTTERY_CACHE="/elsewhere") == "/elsewhere"


@pytest.mark.parametrize("granted", [{}, {"CUDA_VISIBLE_DEVICES": "1,2"}])
def test_the_search_sees_only_the_granted_gpus(node, granted):
    node.wait_for_exit(node.start_job(STATUS=0, **granted))
    assert node.read_environment("lottery")["CUDA_VISIBLE_DEVICES"] == "".join(granted.values())


def test_the_job_is_requeued_once_the_warned_search_has_ended(node):
    job = node.start_job()
    node.wait_for_call("lottery")
    with node.delay_exit("lottery"):
        job.send_signal(signal.SIGUSR1)
        node.wait_for_call("ending")
        assert not node.was_called("scontrol")
    node.wait_for_exit(job)
    assert node.read_arguments("scontrol") == ["requeue", "Incomplete", "7"]


@pytest.mark.parametrize("status", [0, 1])
def test_a_search_that_finishes_or_fails_at_the_limit_is_not_requeued(node, status):
    assert node.run_to_time_limit(ON_TERM=status) == status
    assert not node.was_called("scontrol")


def test_a_refused_requeue_fails_the_job_and_says_how_to_resume(node):
    assert node.run_to_time_limit(REFUSE=1) == 143
    assert "Submit it again" in node.log


@pytest.mark.parametrize("first", [signal.SIGTERM, signal.SIGUSR1])
def test_a_cancelled_job_is_not_requeued_even_after_the_warning(node, first):
    job = node.start_job()
    node.wait_for_call("lottery")
    with node.delay_exit("lottery"):
        job.send_signal(first)
        node.wait_for_call("ending")
        job.send_signal(signal.SIGTERM)
    # Bash loses the status of a child that exits just as a signal interrupts `wait`.
    assert node.wait_for_exit(job) in (143, 255)
    assert not node.was_called("scontrol")


def test_requeueing_continues_only_while_the_journal_grows(node):
    journal = node.directory / "runs/leaves/journal.log"
    journal.parent.mkdir(parents=True)
    for results in (1, 1, 2, 2):
        journal.write_text("result\n" * results)
        node.run_to_time_limit()
        assert node.was_called("scontrol")
    assert node.run_to_time_limit() == 1
    assert "longer --time" in node.log
    assert not node.was_called("scontrol")

    node.run_to_time_limit(SLURM_JOB_ID=8)
    assert node.was_called("scontrol")


def test_several_nodes_form_a_cluster_of_what_was_granted(node):
    node.run_on_three_nodes(
        SLURM_CPUS_PER_TASK=2, CUDA_VISIBLE_DEVICES="0,1", SLURM_MEM_PER_CPU=250
    )
    for role in ("head", "worker"):
        max_bytes = node.read_environment(role)["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"]
        assert int(max_bytes) == 300 * 2**20
    address = "--address=127.0.0.1:4321"
    assert node.read_arguments("lottery")[:2] == ["search", address]
    assert {"--nodes=2", "--exclude=n1", "--cpus-per-task=2"} <= set(node.read_arguments("srun"))
    head, worker = set(node.read_arguments("head")), set(node.read_arguments("worker"))
    assert {"--num-cpus=2", "--num-gpus=2", "--port=0", "--include-dashboard=false"} <= head
    assert {"--num-cpus=2", "--num-gpus=1", address} <= worker


def test_each_cluster_has_a_fresh_token_that_is_in_no_command_or_log(node):
    tokens = {"inherited"}
    for _ in range(2):
        node.run_on_three_nodes(RAY_AUTH_TOKEN="inherited")
        token = node.read_environment("lottery")["RAY_AUTH_TOKEN"]
        assert len(token) == 64 and token not in tokens and token not in node.log
        tokens.add(token)
        expected = {
            "RAY_AUTH_TOKEN": token,
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        for call in ("lottery", "srun", "head", "worker"):
            assert expected.items() <= node.read_environment(call).items()
            assert token not in " ".join(node.read_arguments(call))


def test_the_cluster_ends_before_the_job_and_leaves_no_directory_despite_a_late_warning(node):
    job = node.start_job(SLURM_JOB_NUM_NODES=2)
    node.wait_for_call("lottery")
    node.wait_for_call("worker")
    with node.delay_exit("ray"):
        job.terminate()
        node.wait_for_call("head.ending")
        job.send_signal(signal.SIGUSR1)
    job.wait(timeout=60)
    assert node.was_called("head.ended") and node.was_called("worker.ended")
    assert not any(node.scratch.iterdir())


def test_a_head_that_cannot_start_fails_the_job_with_its_cause(node):
    assert node.wait_for_exit(node.start_job(SLURM_JOB_NUM_NODES=2, BROKEN="No room.")) == 1
    assert "No room." in node.log
    assert not (node.was_called("lottery") or any(node.scratch.iterdir()))


def test_a_run_in_object_storage_is_requeued_while_it_gains_points(node):
    arguments = ("leaves", "--out", "s3://bucket/run")
    statuses = [node.run_to_time_limit(arguments=arguments, POINTS=n) for n in (1, 2, 2, 2)]
    assert statuses == [143, 143, 143, 1]
    assert node.read_environment("lottery")["LOTTERY_CACHE"] == f"{node.directory}/lottery-cache"
    assert not (node.directory / "s3:").exists()


def test_detach_is_refused(node):
    assert node.wait_for_exit(node.start_job(("leaves", "--out", "run", "--detach"))) == 2
    assert not node.was_called("lottery")
