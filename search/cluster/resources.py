"""The allocation of the nodes' CPUs and GPUs to trials and to concurrent searches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from lottery.errors import InputError
from search.spec.schema import ClusterSpec

type NodeResources = Mapping[str, float]

CPUS_PER_TRIAL = 8
"""The approximate CPU count that one small network saturates. Larger nodes run several trials."""
CPUS_PER_GPU_TRIAL = 0.01
"""A GPU trial's nominal CPU request. More could leave GPUs idle on a node with few CPUs."""


@dataclass(frozen=True)
class TrialResources:
    """The CPUs and GPUs that one trial reserves."""

    cpus: float
    gpus: float

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    def count_slots(self, nodes: Sequence[NodeResources]) -> int:
        """Return the number of trials that fit on `nodes` concurrently."""
        return sum(map(self._count_node_slots, nodes))

    def count_threads(self, node: NodeResources, granted_cores: int) -> int:
        """Return a trial's share of the node's CPUs. Ray may count more than `granted_cores`."""
        share = min(node["CPU"], granted_cores) / self._count_node_slots(node)
        return max(1, int(min(share, CPUS_PER_TRIAL if self.gpus else self.cpus)))

    def _count_node_slots(self, node: NodeResources) -> int:
        cpu_slots = _round_down(node.get("CPU", 0) / self.cpus)
        if not self.gpus:
            return cpu_slots
        return min(cpu_slots, int(node.get("GPU", 0)) * _round_down(1 / self.gpus))

    def __str__(self) -> str:
        return f"{self.gpus:g} GPU" if self.gpus else f"{self.cpus:g} CPU(s)"


def compute_trial_resources(
    cluster: ClusterSpec, nodes: Sequence[NodeResources], *, may_grow: bool
) -> TrialResources:
    """Return one trial's request. It must fit a node, unless `may_grow` and `cluster.workers`."""
    cpu_counts = [node["CPU"] for node in nodes if node.get("CPU")]
    if may_grow and cluster.gpus_per_trial is None and not cpu_counts:
        raise InputError(
            "The cluster has no node with CPUs yet, so it is unknown whether trials need a GPU. To "
            "wait for nodes, set cluster.workers, and cluster.gpus_per_trial to 1, or 0 for CPUs."
        )
    has_gpus = any(node.get("GPU") and node.get("CPU") for node in nodes)
    gpus = float(has_gpus) if cluster.gpus_per_trial is None else cluster.gpus_per_trial
    if gpus:
        cpus = CPUS_PER_GPU_TRIAL
    elif cluster.workers and cpu_counts:
        cpus = min(cpu_counts) / ceil(cluster.workers / len(cpu_counts))
    else:
        cpus = min((count / max(1, count // CPUS_PER_TRIAL) for count in cpu_counts), default=1)
    resources = TrialResources(_round_for_ray(cpus), gpus and _round_for_ray(gpus))
    if not resources.count_slots(nodes) and not (may_grow and cluster.workers):
        remedy = "Omit cluster.gpus_per_trial" if gpus else "Add a node with CPUs"
        raise InputError(
            f"A trial needs {resources}, which no node has. {remedy}, or on a cluster that will "
            "grow, set cluster.workers to wait for nodes."
        )
    return resources


def compute_slot_quota(
    search_name: str, resources: TrialResources, slot_count: int, reservations: Mapping[str, float]
) -> int:
    """Return how many of the cluster's `slot_count` slots the search `search_name` may use.

    `reservations` maps each search to its reserved GPUs, or CPUs if trials use no GPU. The searches
    that reserve 0 divide the remainder equally.
    """
    reserved_slots = ceil(sum(reservations.values()) / (resources.gpus or resources.cpus) - 1e-6)
    sharing = sorted({search_name, *(name for name, amount in reservations.items() if not amount)})
    return max(1, len(range(sharing.index(search_name), slot_count - reserved_slots, len(sharing))))


def _round_for_ray(amount: float) -> float:
    """Round down to an amount that Ray accepts: an integer from 1, and four decimals below 1."""
    return int(amount) if amount >= 1 else max(_round_down(amount * 1e4), 1) / 1e4


def _round_down(number: float) -> int:
    """Round down, with a tolerance for floating-point error."""
    return int(number + 1e-6)
