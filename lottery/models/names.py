"""The kinds of network name. This module imports no torch."""

from lottery.user_code import is_reference

CUSTOM_NETWORK = "own"
"""The name of a module that is passed to `open_network`."""
TORCHVISION_PREFIX = "torchvision:"


def is_user_network(name: str) -> bool:
    """Return whether the user's code defines the network `name`, instead of a library."""
    return name == CUSTOM_NETWORK or (
        is_reference(name) and not name.startswith(TORCHVISION_PREFIX)
    )
