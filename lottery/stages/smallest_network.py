"""The costs of the smallest network that a chain can reach, estimated without training."""

import numpy as np

from lottery.data.dataset import Dataset, Split
from lottery.data.pixels import Size
from lottery.metrics.network_costs import NetworkCosts
from lottery.models.architecture import Architecture
from lottery.models.weights import Weights
from lottery.pruning.channel_groups import CHANNEL_MULTIPLE, find_channel_groups, select_channels
from lottery.pruning.dead_channels import DeadChannelTracer
from lottery.pruning.head import compute_head_counts, prune_head
from lottery.pruning.rounds import prune_weights
from lottery.pruning.settings import Settings


def estimate_smallest_costs(
    architecture: Architecture,
    body: Weights | None,
    size: Size,
    class_count: int,
    settings: Settings,
    kept_count: int,
) -> dict[str, int | None]:
    """Return the costs after pruning the starting weights to `kept_count` in one step.

    Under the granularity "channel", every group keeps its fewest channels instead.
    """
    body = body and architecture.resize_weights(body, size)
    architecture = architecture.with_input_size(size)
    weights = architecture.create_initial_weights(class_count, 0, body)
    if settings.prunes_channels:
        selection = {
            group: range(min(CHANNEL_MULTIPLE, group.count_channels(weights)))
            for group in find_channel_groups(architecture, size)
        }
        weights = select_channels(weights, selection)
    elif kept_count < weights.kept_count:
        weights = prune_head(
            prune_weights(weights, weights, kept_count, settings, 0),
            compute_head_counts(
                architecture.head_widths, class_count, kept_count, len(weights.layers)
            ),
        )
        images = np.random.default_rng(0).integers(256, size=(2, *size, 3), dtype=np.uint8)
        noise = Dataset([""] * class_count, {"train": Split(images, np.arange(2), [])})
        weights = DeadChannelTracer(architecture, noise).clear_dead_channels(weights)
    return NetworkCosts(architecture, size, class_count).count_costs(weights)
