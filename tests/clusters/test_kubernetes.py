"""The Kubernetes manifests agree with one another, with their page and with Ray's reader."""

import copy
import shlex
import subprocess
import sys
from pathlib import Path

import yaml

MANIFEST_DIRECTORY = Path(__file__).parents[2] / "clusters/kubernetes"
OBJECTS = {
    manifest["kind"]: manifest
    for path in MANIFEST_DIRECTORY.glob("*.yaml")
    for manifest in yaml.safe_load_all(path.read_text("utf-8"))
}
JOB = OBJECTS["RayJob"]["spec"]
CLUSTER = JOB["rayClusterSpec"]
(GROUP,) = CLUSTER["workerGroupSpecs"]
HEAD, WORKER = CLUSTER["headGroupSpec"]["template"]["spec"], GROUP["template"]["spec"]
COMMAND = shlex.split(JOB["entrypoint"])


def get_environment(pod):
    return {entry["name"]: entry["value"] for entry in pod["containers"][0]["env"]}


def test_rays_autoscaler_reads_the_cluster_as_an_empty_head_and_gpus_on_demand():
    # In a subprocess: a private Ray cannot start where Ray is already imported.
    script = """
import json, sys, yaml
from ray.autoscaler._private.kuberay import autoscaling_config
print(json.dumps(autoscaling_config._derive_autoscaling_config_from_ray_cr(yaml.safe_load(sys.stdin))))
"""
    cluster = yaml.dump({"metadata": OBJECTS["RayJob"]["metadata"], "spec": CLUSTER})
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=cluster, text=True, timeout=60
    )
    config = yaml.safe_load(output)
    head, worker = config["available_node_types"].values()
    assert head["resources"]["CPU"] == head["resources"]["GPU"] == 0
    assert (worker["resources"]["GPU"], worker["min_workers"]) == (1, 0)
    assert {"cluster.gpus_per_trial=1", f"cluster.workers={worker['max_workers']}"} <= set(COMMAND)


def test_the_standing_cluster_is_the_jobs_with_optional_storage_credentials():
    cluster = copy.deepcopy(OBJECTS["RayCluster"]["spec"])
    (head,) = cluster["headGroupSpec"]["template"]["spec"]["containers"]
    assert head.pop("envFrom") == [{"secretRef": {"name": "storage-credentials", "optional": True}}]
    assert cluster == CLUSTER


def test_the_token_comes_from_a_secret_that_the_page_creates():
    page = (MANIFEST_DIRECTORY / "README.md").read_text("utf-8")
    name = CLUSTER["authOptions"]["secretName"]
    assert f"create secret generic {name} --from-file=auth_token=" in page


def test_the_head_and_the_workers_share_an_image_with_the_projects_python():
    version = (MANIFEST_DIRECTORY.parents[1] / ".python-version").read_text().strip()
    assert f"FROM python:{version}-" in (MANIFEST_DIRECTORY / "Dockerfile").read_text()
    assert HEAD["containers"][0]["image"] == WORKER["containers"][0]["image"]


def test_everything_is_in_the_namespace_of_the_network_policy():
    namespaces = {o["metadata"]["namespace"] for kind, o in OBJECTS.items() if kind != "Namespace"}
    assert namespaces == {OBJECTS["Namespace"]["metadata"]["name"]}


def test_the_run_and_the_cache_outlive_the_cluster():
    claim = OBJECTS["PersistentVolumeClaim"]["metadata"]["name"]
    for pod in HEAD, OBJECTS["Pod"]["spec"]:
        (volume,), (mount,) = pod["volumes"], pod["containers"][0]["volumeMounts"]
        assert volume["persistentVolumeClaim"]["claimName"] == claim
        assert mount == {"name": volume["name"], "mountPath": "/store"}
    for path in (
        COMMAND[2],
        COMMAND[COMMAND.index("--out") + 1],
        get_environment(HEAD)["LOTTERY_CACHE"],
    ):
        assert Path(path).is_relative_to("/store")
