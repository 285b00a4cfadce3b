"""Deciding, before any training, whether a search removes whole channels."""

from collections.abc import Collection

from lottery.errors import InputError
from lottery.network import Network
from lottery.pruning import find_channel_groups
from search.spec.limited_space import benefits_from_channels
from search.spec.schedule import Size
from search.spec.schema import Spec
from search.spec.space import Space


def resolve_granularity(spec: Spec, networks: Collection[Network], size: Size) -> Spec:
    """Return `spec` with both granularities if it lists none and its costs call for both.

    Raise `InputError` if it lists "channel" and one of `networks` cannot lose channels.
    """
    listed = Space(spec.space).list_values("granularity")
    is_default = listed == [None] and benefits_from_channels(spec) and spec.search.sampler != "grid"
    try:
        for network in networks if is_default or "channel" in listed else ():
            find_channel_groups(network.architecture, size)
    except InputError:
        if not is_default:
            raise
        return spec
    defaults = {"granularity": ["weight", "channel"]} if is_default else {}
    return spec.model_copy(update={"space": spec.space | defaults})
