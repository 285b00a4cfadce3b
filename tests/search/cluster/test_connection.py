"""The validation of addresses and RAY_TMPDIR, and the isolation of the private Ray."""

import os
import re
import shutil
import socket
import subprocess
import sys
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from lottery import InputError
from search.cluster.connection import create_scratch_directory, open_connection
from tests.support.commands import BIN_DIRECTORY, get_isolation_prefix, needs_isolation, run_lottery

PRIVATE_RAY_SCRIPT = """
import os, subprocess, sys, psutil
from search.cluster.connection import open_connection

with open_connection(None) as connection:
    connection.join_cluster()
    import ray
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == os.environ["HOME"]
    print("object store", int(ray.cluster_resources()["object_store_memory"]))
    print("runtime environment", *sorted(ray.get_runtime_context().runtime_env))
    client = "import ray._raylet, sys; ray._raylet.GcsClient(sys.argv[1]).get_all_node_info(5)"
    for token in (os.environ["RAY_AUTH_TOKEN"], "wrong"):
        command = [sys.executable, "-c", client, ray.get_runtime_context().gcs_address]
        variables = {"RAY_AUTH_TOKEN": token, "RAY_py_gcs_connect_timeout_s": "1"}
        process = subprocess.run(command, env=os.environ | variables, capture_output=True)
        print("client", "accepted" if process.returncode == 0 else "rejected")
    descendants = psutil.Process().children(recursive=True)
    for socket_info in psutil.net_connections():
        if socket_info.status == "LISTEN":
            print("listening", socket_info.laddr.ip)
print("surviving", sum(p.is_running() and p.status() != "zombie" for p in descendants))
"""


def is_loopback(text):
    address = ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture(scope="module")
def private_ray(tmp_path_factory):
    """The output, system calls and HOME of a private Ray, under `uv run` in a Slurm job."""
    if not (get_isolation_prefix() and shutil.which("strace")):
        pytest.skip("needs a network namespace and strace")
    directory, home = tmp_path_factory.mktemp("private-ray"), tmp_path_factory.mktemp("home")
    strace = ["strace", "-f", "--seccomp-bpf", "-o", directory / "trace", "-e", "trace=%network"]
    uv = [BIN_DIRECTORY / "uv", "run", "--no-project", "--no-cache", "--python", sys.executable]
    # Only the product configures Ray here.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    output = subprocess.check_output(
        [*get_isolation_prefix(), *strace, *uv, "python", "-c", PRIVATE_RAY_SCRIPT],
        env=environment | {"HOME": str(home), "SLURM_MEM_PER_NODE": "4096"},
        text=True,
        timeout=200,
    )
    return SimpleNamespace(output=output, trace=(directory / "trace").read_text(), home=home)


def test_the_object_store_is_sized_for_the_slurm_job(private_ray):
    assert int(re.search(r"object store (.*)", private_ray.output)[1]) <= 0.3 * 2**32


def test_workers_start_without_uv_under_uv_run(private_ray):
    assert "runtime environment env_vars\n" in private_ray.output


def test_the_private_ray_uses_only_loopback_requires_its_token_and_exits(private_ray):
    output, trace = private_ray.output, private_ray.trace
    assert re.findall(r"client (.*)", output) == ["accepted", "rejected"]
    assert set(map(is_loopback, re.findall(r"listening (.*)", output))) == {True}
    assert "surviving 0" in output
    assert list(private_ray.home.iterdir()) == []
    calls = re.findall(r"(?:connect|sendto|sendm?msg)\(.*AF_INET.*", trace)
    peers = {re.search(r'(?:inet_addr\(|AF_INET6, )"(.*?)"', call)[1] for call in calls}
    assert set(map(is_loopback, peers)) == {True}, peers
    assert not [call for call in calls if "htons(53)" in call]  # No DNS query.


@needs_isolation
def test_an_address_of_another_service_is_rejected():
    script = """
import socket
from search.cluster import connection
connection._CONNECT_TIMEOUTS["RAY_py_gcs_connect_timeout_s"] = "1"
with socket.create_server(("127.0.0.1", 4000)), connection.open_connection("127.0.0.1:4000") as ray:
    ray.join_cluster()
"""
    command = [*get_isolation_prefix(), sys.executable, "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "cannot join the cluster. Run the command on one of its nodes" in process.stderr


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("ray://127.0.0.1:{port}", "--address auto"),
        ("{port}", 'should be "auto" or host:port'),
        ("127.0.0.1:{port}", "cannot connect"),
    ],
)
def test_an_unusable_address_is_rejected(address, message):
    with socket.socket() as closed_port:  # It is bound, but does not listen.
        closed_port.bind(("127.0.0.1", 0))
        address = address.format(port=closed_port.getsockname()[1])
        with pytest.raises(InputError, match=message), open_connection(address):
            pass


def test_a_missing_ray_tmpdir_is_reported_with_its_value(ray_tmpdir, tmp_path):
    environment = os.environ | {"RAY_TMPDIR": f"{ray_tmpdir}/absent"}
    process = run_lottery("search", "demo", status=2, env=environment, cwd=tmp_path)
    assert f"RAY_TMPDIR={ray_tmpdir}/absent: cannot create a directory" in process.stderr


def test_a_long_ray_tmpdir_is_rejected_only_if_it_must_hold_sockets(tmp_path, monkeypatch):
    (directory := tmp_path / ("x" * 30)).mkdir()
    monkeypatch.setenv("RAY_TMPDIR", str(directory))
    message = rf"RAY_TMPDIR={directory}: .* {len(str(directory))} bytes, and the limit is \d+"
    with pytest.raises(InputError, match=message):
        create_scratch_directory(holds_sockets=True)
    assert not any(directory.iterdir())
    assert create_scratch_directory(holds_sockets=False).parent == directory
