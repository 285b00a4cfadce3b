"""Ray runs any code that it is sent, so no launch file may expose it or omit its token.

The tests of the SSH and Slurm scripts verify the same by running them.
"""

import ipaddress
import re
import shlex
from pathlib import Path

import pytest
import yaml

CLUSTERS = Path(__file__).parents[2] / "clusters"
CLOUD_PAGE = (CLUSTERS / "cloud/README.md").read_text("utf-8")


def read_documents(pattern):
    texts = [path.read_text("utf-8") for path in CLUSTERS.glob(pattern)]
    return [document for text in texts for document in yaml.safe_load_all(text)]


def find_values(node, key):
    """Yield the value of `key` in every mapping within `node`, at any depth."""
    if isinstance(node, dict):
        if key in node:
            yield node[key]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from find_values(child, key)


@pytest.mark.parametrize("path", sorted(CLUSTERS.glob("cloud/*.yaml")), ids=lambda path: path.stem)
def test_every_cloud_node_requires_a_token_and_is_behind_the_pages_firewall(path):
    text = path.read_text("utf-8")
    config = yaml.safe_load(text)
    assert config["auth_mode"] == "token" and "RAY_AUTH" not in text
    assert "--dashboard-host=127.0.0.1" in shlex.split(" ".join(config["head_start_ray_commands"]))
    # A node type without a firewall gets a default one, which is open to the internet.
    for node_type in config["available_node_types"].values():
        groups = node_type["node_config"].get("SecurityGroupIds", [])
        networks = [Path(network).name for network in find_values(node_type, "network")]
        assert groups or networks
        assert all(f"s/{group}/" in CLOUD_PAGE for group in groups)
        assert all(f"networks create {network}" in CLOUD_PAGE for network in networks)


def test_cloud_firewalls_admit_only_private_ranges_and_ssh_from_one_address():
    commands = CLOUD_PAGE.replace("\\\n", "")
    rules = re.findall(r"(.*)--(?:cidr|source-ranges) (\S+)", commands)
    assert rules
    for options, source in rules:
        if source.strip('"').endswith("/32"):
            assert re.search(r"(--port |tcp:)22 ", options)
        else:
            assert ipaddress.ip_network(source).is_private and not source.endswith("/0")


def test_every_kubernetes_cluster_requires_a_token_that_no_manifest_holds():
    manifests = read_documents("kubernetes/*.yaml")
    clusters = [manifest["spec"] for manifest in manifests if manifest["kind"] == "RayCluster"]
    clusters += find_values(manifests, "rayClusterSpec")
    assert [cluster["authOptions"]["mode"] for cluster in clusters] == ["token"] * 2
    assert "Secret" not in find_values(manifests, "kind")
    assert "RAY_AUTH" not in yaml.dump(manifests)


def test_no_kubernetes_pod_is_reachable_from_outside_the_cluster():
    manifests = read_documents("kubernetes/*.yaml")
    assert {"Service", "Ingress"}.isdisjoint(find_values(manifests, "kind"))
    assert set(find_values(manifests, "serviceType")) <= {"ClusterIP"}
    for key in ("enableIngress", "hostNetwork", "hostPort", "ipBlock"):
        assert not any(find_values(manifests, key)), key
    (policy,) = (each["spec"] for each in manifests if each["kind"] == "NetworkPolicy")
    assert not policy["podSelector"] and "Ingress" in policy["policyTypes"]
    # An empty `from` admits every address, and an empty namespace selector every namespace.
    assert all(rule.get("from") for rule in policy["ingress"])
    assert all(find_values(policy, "namespaceSelector"))
