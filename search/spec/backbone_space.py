"""The defaults of a search over backbones: networks, image sizes, depths and training."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from lottery.data import Listing
from lottery.metrics import Limits
from lottery.training import Recipe
from search.spec.limited_space import fit_depths_to_limits, fit_sides_to_limits
from search.spec.params import Value, get_train_values
from search.spec.schema import ADAMW_RATES, DEFAULT_SPACE, Spec
from search.spec.space import Space

if TYPE_CHECKING:
    from lottery.network import Network

DEFAULT_NETWORKS = ["mobilenetv3_large_100", "mobilenetv3_small_100"]
"""Their weights allow commercial use, and they export to C. The first is screened first."""
DEFAULT_DEPTH_RATIOS = [0.4, 0.6, 0.75, 1.0]
PREFERRED_IMAGE_SIZE = 160
_FINE_TUNING = {"optimizer": "adamw", "batch": 16, "crop": 0.5, "shift": 0.0, "freeze_norm": True}
"""The recipe for pretrained weights. Batch statistics would shift the fitted head's features."""
_FINE_TUNING_LR = 1e-3
_FROM_SCRATCH = {"batch": 64}
_STAGE_EPOCHS, _MIN_STAGE_IMAGES, _MAX_STAGE_IMAGES, _MAX_STAGE_EPOCHS = 1.5, 2000, 12_000, 10
"""The length of the shortest stage, and its bounds."""
_EPOCH_FACTORS = (1, 3, 9)
_MAX_ENLARGEMENT, _MAX_ENLARGED_IMAGES = 1.5, 5000
"""Only a small data set is worth the time of enlarging it further, up to the preferred size."""


def list_network_names(spec: Spec) -> list[str | None]:
    """Return the values of `space.network`, or None for the one network that `[model]` fixes."""
    if "network" in spec.space:
        return Space(spec.space).list_values("network")
    is_fixed = spec.model.name or spec.model.stem or spec.model.weights != "imagenet"
    is_single = is_fixed or spec.search.sampler == "grid" or spec.fixes_backbone
    return [None] if is_single else list(DEFAULT_NETWORKS)


def add_backbone_defaults(
    spec: Spec, networks: Mapping[str | None, Network], listing: Listing
) -> Spec:
    """Return `spec` with a default for every dimension that it neither lists nor fixes."""
    is_pretrained = not spec.source and all(n.is_screenable for n in networks.values())
    defaults: dict[str, list[Any]] = {
        "recovery": ["both", "retrain", "reconstruct"] if is_pretrained else ["retrain"]
    }
    if None not in networks:
        defaults["network"] = list(networks)
    if not spec.target.size:
        defaults["image_size"] = _list_image_sizes(
            listing, networks.values(), is_pretrained, spec.limits
        )
    if is_pretrained and spec.model.weights == "imagenet":
        is_truncatable = all(n.architecture.is_truncatable for n in networks.values())
        depth_ratios = fit_depths_to_limits(DEFAULT_DEPTH_RATIOS[::-1], spec.limits)
        defaults["depth_ratio"] = depth_ratios if is_truncatable else [1.0]
    train = {} if "epochs" in spec.train.model_fields_set else {"epochs": _list_epochs(listing)}
    if spec.search.sampler == "grid":  # A grid varies only the dimensions that the spec lists.
        defaults, train = ({k: v[:1] for k, v in table.items()} for table in (defaults, train))
    space = defaults | spec.space | {"train": train | spec.space.get("train", {})}
    if spec.limits and "freeze" not in spec.listed_dimensions:
        space["freeze"] = "zero"  # A weight that is frozen at another value keeps its cost.
    if "retrain_lr" not in spec.listed_dimensions:
        space["retrain_lr"] = _list_retrain_rates(spec, Space(space), networks.values())
    return spec.model_copy(update={"space": space})


def create_recipe(train: Recipe, network: Network, params: Mapping[str, Value]) -> Recipe:
    """Return a trial's recipe: its `params`, then the keys that `train` sets, then defaults."""
    values = train.model_dump(exclude_unset=True) | get_train_values(params)
    if not network.body:
        return Recipe.model_validate(_FROM_SCRATCH | values).with_network_defaults(network.training)
    if "optimizer" not in values and not network.architecture.has_layer_norm:
        values = {"lr": _FINE_TUNING_LR} | values
    if not network.training:  # Weights from SGD are small, and diverge with fixed statistics.
        values = {"freeze_norm": False, "batch": 32} | values
    return Recipe.model_validate(_FINE_TUNING | values)


def _list_image_sizes(
    listing: Listing, networks: Collection[Network], is_pretrained: bool, limits: Limits
) -> list[int]:
    """Return the sides that suit the images and fit in memory together, the preferred one first."""
    native_side = max(listing.native_size)
    max_side = max(96, _MAX_ENLARGEMENT * native_side)
    if listing.split_sizes["train"] <= _MAX_ENLARGED_IMAGES:
        max_side = max(max_side, PREFERRED_IMAGE_SIZE)
    sides = [side for side in (64, 96, 160, 224) if side <= max_side]
    if not is_pretrained:
        sides = [min(native_side, 64)]
    elif native_side > 96:
        sides.remove(64)
    sides = fit_sides_to_limits(sides, limits)
    while not listing.fits_in_memory((sum(side**2 for side in sides), 1)) and sides[0] > 32:
        sides = sides[:-1] or [sides[0] - 32]
    for network in networks:
        sides = [max(network.architecture.get_nearest_size((side, side))) for side in sides]
    return sorted(set(sides), key=lambda side: (side > PREFERRED_IMAGE_SIZE, -side))


def _list_epochs(listing: Listing) -> list[float]:
    image_count = max(1, listing.split_sizes["train"])
    stage_images = min(max(_STAGE_EPOCHS * image_count, _MIN_STAGE_IMAGES), _MAX_STAGE_IMAGES)
    epochs = min(stage_images / image_count, _MAX_STAGE_EPOCHS)
    return [float(f"{factor * epochs:.2g}") for factor in _EPOCH_FACTORS]


def _list_retrain_rates(spec: Spec, space: Space, networks: Collection[Network]) -> list[float]:
    """Return the default rates of each optimizer that the rounds may use."""
    train = spec.source.train if spec.source else spec.train
    optimizers = {create_recipe(train, network, {}).optimizer for network in networks}
    if not spec.source and (dimension := space.dimensions.get("train.optimizer")):
        optimizers = set(dimension.extremes)
    return [
        *(ADAMW_RATES if "adamw" in optimizers else ()),
        *(DEFAULT_SPACE["retrain_lr"] if "sgd" in optimizers else ()),
    ]
