"""The SSH script and the files for Ray's cluster launcher, run with fake programs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CLOUD = ROOT / "clusters/cloud"


def read_config(cloud):
    return yaml.safe_load((CLOUD / f"{cloud}.yaml").read_text("utf-8"))


@pytest.fixture(params=["aws", "gcp"])
def config(request):
    return read_config(request.param)


def test_rays_launcher_accepts_both_files():
    # In a subprocess: a private Ray cannot start where Ray is already imported.
    check = """
import sys, yaml
from ray.autoscaler._private.util import prepare_config, validate_config
for path in sys.argv[1:]:
    validate_config(prepare_config(yaml.safe_load(open(path))))
"""
    files = [CLOUD / "aws.yaml", CLOUD / "gcp.yaml"]
    subprocess.run([sys.executable, "-c", check, *files], check=True, timeout=60)


def test_the_clouds_differ_only_in_their_machines_and_client_library():
    aws, gcp = read_config("aws"), read_config("gcp")
    different = {key for key in aws | gcp if aws.get(key) != gcp.get(key)}
    assert different == {"provider", "available_node_types", "head_setup_commands"}


def test_the_cloud_page_fills_in_every_placeholder_of_the_aws_file():
    page = (CLOUD / "README.md").read_text("utf-8")
    node_types = yaml.dump(read_config("aws")["available_node_types"])
    assert set(re.findall(r"\b[A-Z]+_ID\b", node_types)) == set(re.findall(r"s/(\w+_ID)/", page))


def test_the_cloud_page_asks_for_as_many_workers_as_may_start(config):
    page = (CLOUD / "README.md").read_text("utf-8")
    assert re.findall(r"cluster\.workers=(\d+)", page) == [str(config["max_workers"])]


# A fake machine is a directory with a file of its addresses. The fake tmux runs synchronously.
FAKE_PROGRAMS = {
    "ssh": """
        export HOME=$MACHINES/$2
        cd || exit 255
        echo "$*" >>../command-lines
        SSH_CONNECTION="10.0.0.9 5000 $(cut -d ' ' -f 1 addresses) 22" exec bash -c "${*:3}"
    """,
    "hostname": "cat ~/addresses",
    "tmux": """
        [[ $* == *list-panes* ]] && exec test -f ~/started
        while [[ $1 != bash ]]; do shift; done
        "$@" || true
    """,
    "ray": """
        [[ -f ~/broken ]] && echo 'Version mismatch' && exit 1
        echo "$*" >>~/../command-lines
        echo "$* $RAY_AUTH_MODE $RAY_USAGE_STATS_ENABLED $(<"$RAY_AUTH_TOKEN_PATH")" >>~/started
        echo 'Ray runtime started.'
    """,
    "sudo": "true",
    "python3": """
        mkdir -p "$3/bin"
        ln -sf /bin/true "$3/bin/pip"
        ln -sf "$(command -v fake-uv)" "$3/bin/uv"
    """,
    # A request without a patch version resolves to the one in the machine's `latest-patch`.
    "fake-uv": """
        version=${*: -2:1} environment=${*: -1}
        [[ $version == *.*.* ]] || version+=.$(<~/latest-patch)
        mkdir -p "$environment/bin"
        echo "$version" >~/installed-python
        ln -sf "$(command -v fake-pip)" "$environment/bin/pip"
        ln -sf "$(command -v fake-python)" "$environment/bin/python"
    """,
    "fake-pip": 'echo "$*" >~/pip-arguments',
    "fake-python": f"""
        [[ $* == *importlib.metadata* ]] && exec echo "2.61.$(<~/latest-patch)"
        [[ $* == *python_version* ]] && exec cat ~/installed-python
        exec {shlex.quote(os.path.realpath(sys.executable))} "$@"
    """,
}
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


@pytest.fixture
def environment(tmp_path):
    """Create the fake programs and the machines `head` and `gpu`, and return their variables."""
    programs = tmp_path / "bin"
    programs.mkdir()
    for name, body in FAKE_PROGRAMS.items():
        (programs / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (programs / name).chmod(0o755)
    for name, address, patch in [("head", "10.0.0.1", "2"), ("gpu", "10.0.0.2", "7")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "addresses").write_text(address)
        (tmp_path / name / "latest-patch").write_text(patch)
    return {"PATH": f"{programs}:{os.defpath}", "MACHINES": str(tmp_path)}


def read_installed_versions(root):
    return [(root / name / "installed-python").read_text().strip() for name in ("head", "gpu")]


def test_a_cloud_worker_installs_the_heads_patch_version(config, environment, tmp_path):
    def run_setup(machine, role):
        for command in config["setup_commands"] + config[f"{role}_setup_commands"]:
            variables = environment | {"HOME": str(tmp_path / machine)}
            subprocess.run(["bash", "-c", command], env=variables, check=True, timeout=30)

    run_setup("head", "head")
    for path in config["cluster_synced_files"]:
        shutil.copy(tmp_path / "head" / path.removeprefix("~/"), tmp_path / "gpu")
    run_setup("gpu", "worker")
    assert read_installed_versions(tmp_path) == [f"{PYTHON_VERSION}.2"] * 2


@pytest.fixture
def cluster(environment):
    """Return a function that runs cluster.sh, after an install on `head` and `gpu`."""

    def run_script(*arguments, **variables):
        return subprocess.run(
            [ROOT / "clusters/ssh/cluster.sh", *arguments],
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=30,
        )

    assert run_script("install", "head", "gpu").returncode == 0
    return run_script


def test_an_ssh_worker_installs_the_heads_patch_version(cluster, tmp_path):
    assert read_installed_versions(tmp_path) == [f"{PYTHON_VERSION}.2"] * 2
    assert "ray==2.61.2" in (tmp_path / "gpu/pip-arguments").read_text().split()
    assert cluster("install", "head", "gpu", PYTHON="3.14.1").returncode == 0
    assert read_installed_versions(tmp_path) == ["3.14.1"] * 2


def test_ssh_machines_share_a_token_that_no_command_line_shows(cluster, tmp_path):
    result = cluster("up", "head", "gpu")
    assert result.returncode == 0, result.stderr
    token = (tmp_path / "head/lottery-node/token").read_text()
    assert re.fullmatch("[0-9a-f]{64}", token)
    assert token not in (tmp_path / "command-lines").read_text() + result.stdout + result.stderr
    for name, option in [
        ("head", "--dashboard-host=127.0.0.1"),
        ("gpu", "--address=10.0.0.1:6379"),
    ]:
        *arguments, mode, statistics, machine_token = (
            (tmp_path / name / "started").read_text().split()
        )
        assert option in arguments
        assert (mode, statistics, machine_token) == ("token", "0", token)
        assert (tmp_path / name / "lottery-node/token").stat().st_mode & 0o077 == 0


def test_a_machine_joins_later_without_restarting_the_head(cluster, tmp_path):
    cluster("up", "head")
    assert cluster("up", "head", "gpu").returncode == 0
    (head,) = (tmp_path / "head/started").read_text().splitlines()
    assert (tmp_path / "gpu/started").read_text().split()[-1] == head.split()[-1]


@pytest.mark.parametrize("public", ["1.2.3.4", "2a00::1"])
def test_nothing_starts_while_a_machine_has_a_public_address(cluster, tmp_path, public):
    (tmp_path / "gpu/addresses").write_text(f"10.0.0.2 {public}")
    result = cluster("up", "head", "gpu")
    assert result.returncode == 1
    assert f"gpu: Ray would listen on a public address ({public})" in result.stderr
    assert not list(tmp_path.glob("*/started"))
    assert cluster("up", "head", "gpu", FIREWALLED="1").returncode == 0


def test_a_ray_that_fails_to_start_is_reported_with_its_output(cluster, tmp_path):
    (tmp_path / "gpu/broken").touch()
    result = cluster("up", "head", "gpu")
    assert result.returncode == 1
    assert "gpu: Ray did not start.\nVersion mismatch" in result.stderr


def test_an_unreachable_machine_does_not_prevent_stopping_the_others(cluster):
    result = cluster("down", "head", "gone", "gpu")
    assert (result.returncode, result.stdout) == (1, "gpu: down\nhead: down\n")
