import pytest

from lottery import InputError
from search.cluster.resources import TrialResources, compute_slot_quota, compute_trial_resources
from search.spec.schema import ClusterSpec


@pytest.mark.parametrize(
    ("nodes", "cluster", "threads", "gpus", "slots"),
    [
        ([{"CPU": 2}], {}, 2, 0, 1),
        ([{"CPU": 12}], {}, 12, 0, 1),
        ([{"CPU": 64}], {}, 8, 0, 8),
        ([{"CPU": 2}], {"workers": 3}, 1, 0, 3),
        ([{"CPU": 16, "GPU": 1}], {}, 8, 1, 1),
        ([{"CPU": 2, "GPU": 4}], {}, 1, 1, 4),
        ([{"CPU": 4}, {"CPU": 8, "GPU": 1}, {"CPU": 30, "GPU": 8}], {}, 3, 1, 9),
        ([{"GPU": 1}, {"CPU": 4, "GPU": 1}], {"gpus_per_trial": 0.25}, 1, 0.25, 4),
        ([{"CPU": 8, "GPU": 2}], {"gpus_per_trial": 0.4}, 2, 0.4, 4),
        ([{"CPU": 6, "GPU": 1}], {"gpus_per_trial": 1 / 3}, 2, 0.3333, 3),
        ([{"CPU": 4, "GPU": 1}], {"gpus_per_trial": 0}, 4, 0, 1),
    ],
)
def test_a_trial_reserves_a_gpu_or_else_cpus(nodes, cluster, threads, gpus, slots):
    resources = compute_trial_resources(ClusterSpec(**cluster), nodes, may_grow=False)
    assert (resources.gpus, resources.count_slots(nodes)) == (gpus, slots)
    assert resources.count_threads(nodes[-1], granted_cores=64) == threads


@pytest.mark.parametrize(("resources", "expected"), [((8, 0), 2), ((0.01, 1), 4)])
def test_workers_share_the_granted_cores_if_ray_counts_those_of_the_host(resources, expected):
    node = {"CPU": 64, "GPU": 4}
    assert TrialResources(*resources).count_threads(node, granted_cores=16) == expected


def test_a_cluster_without_nodes_needs_gpus_per_trial():
    head = {"memory": 1e9}
    with pytest.raises(InputError, match=r"cluster.gpus_per_trial to 1, or 0 for CPUs"):
        compute_trial_resources(ClusterSpec(workers=8), [head], may_grow=True)
    for gpus in (0, 1):
        cluster = ClusterSpec(workers=8, gpus_per_trial=gpus)
        assert compute_trial_resources(cluster, [head], may_grow=True).gpus == gpus


def test_every_gpu_of_a_later_node_is_used_although_it_has_fewer_cpus():
    resources = compute_trial_resources(ClusterSpec(), [{"CPU": 16, "GPU": 1}], may_grow=True)
    assert resources.count_slots([{"CPU": 4, "GPU": 8}]) == 8


@pytest.mark.parametrize(
    ("slots", "reservations", "expected"),
    [
        (8, {"a": 0}, {"a": 8}),
        (8, {"a": 0, "b": 0, "c": 0}, {"a": 3, "b": 3, "c": 2}),
        (8, {"a": 0, "b": 2.5, "c": 0}, {"a": 3, "c": 2}),
        (1, {"a": 0, "b": 0}, {"a": 1, "b": 1}),
        (8, {"a": 0, "b": 20}, {"a": 1}),
    ],
)
def test_searches_divide_the_unreserved_slots_equally(slots, reservations, expected):
    assert {
        name: compute_slot_quota(name, TrialResources(1, 1), slots, reservations)
        for name in expected
    } == expected


def test_a_trial_that_fits_no_node_is_rejected_unless_the_cluster_may_grow():
    with pytest.raises(InputError, match=r"no node has.*gpus_per_trial"):
        compute_trial_resources(ClusterSpec(gpus_per_trial=1), [{"CPU": 2}], may_grow=True)
    assert (
        compute_trial_resources(
            ClusterSpec(gpus_per_trial=1, workers=2), [{"CPU": 2}], may_grow=True
        ).gpus
        == 1
    )
