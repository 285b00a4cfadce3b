"""The classification of the errors with which Ray reports a failed worker."""

from dataclasses import dataclass

import ray
from ray.exceptions import (
    ActorUnavailableError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RaySystemError,
    RayTaskError,
)


@dataclass(frozen=True)
class WorkerFailure:
    message: str
    """The cause and any remedy, for the user."""
    is_node_failure: bool = False
    is_out_of_memory: bool = False


NODE_FAILURE = WorkerFailure("Its node was lost or stopped responding.", is_node_failure=True)

_MEMORY_REMEDY = "Lower train.batch or target.size, or run fewer workers on a node."


def classify_failure(error: BaseException, node_id: str | None = None) -> WorkerFailure:
    """Return the cause of `error`, which a call to a worker on the node `node_id` raised."""
    import torch  # Here, because the driver starts its workers before it imports torch.

    match error:
        case RayTaskError(cause=cause) | RaySystemError(client_exc=cause) if isinstance(
            cause, BaseException
        ):
            return classify_failure(cause)
        case ModuleNotFoundError(name=str(name)):
            return WorkerFailure(
                f"A node lacks the package {name}. Install the dependencies there."
            )
        case torch.OutOfMemoryError() | OutOfMemoryError() | MemoryError():
            memory = "GPU memory" if isinstance(error, torch.OutOfMemoryError) else "memory"
            return WorkerFailure(f"It ran out of {memory}. {_MEMORY_REMEDY}", is_out_of_memory=True)
        case ActorUnavailableError() | RayActorError(preempted=True):
            return NODE_FAILURE
        case RayActorError(actor_init_failed=False):
            if any(node["NodeID"] == node_id and not node["Alive"] for node in ray.nodes()):
                return NODE_FAILURE
            return WorkerFailure(
                f"Its process was killed or crashed. If memory ran out: {_MEMORY_REMEDY}"
            )
        case RayError():  # Its text is a traceback, which ends with the cause.
            return WorkerFailure(str(error).strip().rpartition("\n")[2])
    return WorkerFailure(f"{type(error).__name__}: {error}".partition("\n")[0])
