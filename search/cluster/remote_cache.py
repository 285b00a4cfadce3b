"""Access to the driver's stage cache through a Ray actor, so that nodes share no file system."""

from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lottery.storage import DiskCache

_MAX_CONCURRENCY = 16
"""The actor's thread count. With one, a look-up would wait for other workers' large stages."""


@dataclass(frozen=True)
class RemoteCache:
    _actor: Any

    @classmethod
    def start_actor(cls, cache: DiskCache, name: str) -> Self:
        """Serve `cache` from an actor called `name` on this node, until the driver exits."""
        node_id = ray.get_runtime_context().get_node_id()
        actor_class = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=3)(DiskCache)
        configured_class = actor_class.options(
            name=name,
            max_concurrency=_MAX_CONCURRENCY,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )
        return cls(configured_class.remote(cache.directory.parent, cache.budget))

    def get(self, key: str) -> bytes | None:
        content: bytes | None = ray.get(self._actor.get.remote(key))
        return content

    def put(self, key: str, content: bytes) -> bytes | None:
        existing_content: bytes | None = ray.get(self._actor.put.remote(key, content))
        return existing_content
