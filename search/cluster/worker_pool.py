"""The driver's view of the workers in the connected Ray cluster."""

import math
import secrets
import time
from collections.abc import Callable

import ray

from lottery.storage import DiskCache
from search.cluster.connection import Connection
from search.cluster.remote_cache import RemoteCache
from search.cluster.resources import NodeResources, compute_slot_quota, compute_trial_resources
from search.spec.schema import ClusterSpec

_REFRESH_SECONDS = 1
_FIRST_REMINDER_SECONDS, _LATER_REMINDER_SECONDS = 20, 120


class WorkerPool:
    def __init__(
        self, cluster: ClusterSpec, connection: Connection, print_message: Callable[[str], None]
    ) -> None:
        self.scratch_directory, self.print_message = connection.scratch_directory, print_message
        self._requested_count, self._is_private = cluster.workers, not connection.address
        self.trial_resources = compute_trial_resources(
            cluster, _list_live_nodes(), may_grow=not self._is_private
        )
        self._resource_name = "GPU" if self.trial_resources.gpus else "CPU"
        # Searches discover each other's reservations from the names of their cache actors.
        reservation = (cluster.workers or 0) * self.trial_resources.bundle[self._resource_name]
        self._actor_name = f"{self._resource_name} {reservation} {secrets.token_hex(8)}"
        self.cache = RemoteCache.start_actor(DiskCache(), self._actor_name)
        self._slot_count, self._refresh_time, self._last_summary = 0, -math.inf, ""
        self._next_reminder_time = math.inf
        if self.slot_count < (cluster.workers or 0):
            print_message("Warning: more workers would need a lower cluster.gpus_per_trial.")

    @property
    def slot_count(self) -> int:
        """The number of concurrent trials. Any excess over capacity triggers autoscaling."""
        if time.monotonic() > self._refresh_time + _REFRESH_SECONDS:
            self._refresh_slot_count()
        return self._slot_count

    def report_waiting(self, is_waiting: bool) -> None:
        """Print a periodic reminder while the search has no worker."""
        now = time.monotonic()
        if not is_waiting:
            self._next_reminder_time = math.inf
        elif self._next_reminder_time == math.inf:
            self._next_reminder_time = now + _FIRST_REMINDER_SECONDS
        elif now > self._next_reminder_time:
            self._next_reminder_time = now + _LATER_REMINDER_SECONDS
            self.print_message(f"Still waiting for a worker with {self.trial_resources}.")

    def _refresh_slot_count(self) -> None:
        resources, requested_count = self.trial_resources, self._requested_count
        capacity = resources.count_slots(_list_live_nodes())
        reservations = {
            name: float(name.split()[1])
            for name in ray.util.list_named_actors()
            if name.startswith(self._resource_name)
        }
        if not requested_count:
            slot_count = compute_slot_quota(self._actor_name, resources, capacity, reservations)
        else:
            slot_count = min(requested_count, capacity) if self._is_private else requested_count
        summary = f"Workers: {slot_count}, with {resources} each."
        if capacity < slot_count:
            summary += f" The nodes hold {capacity}. Waiting for more to join."
        if other_count := len(reservations.keys() - {self._actor_name}):
            summary += f" The cluster is shared with {other_count} other search(es)."
        if summary != self._last_summary:
            self.print_message(summary)
        self._slot_count, self._last_summary = slot_count, summary
        self._refresh_time = time.monotonic()


def _list_live_nodes() -> list[NodeResources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
