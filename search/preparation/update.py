"""Preparing a search that updates a ticket for new images or classes, with its mask fixed."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import lottery
from lottery.data import Listing, preserve_ticket_splits, separate_datasets
from lottery.errors import InputError
from lottery.metrics import Limits
from lottery.models import is_user_network
from lottery.pruning import Settings
from lottery.tickets import Card, read_card
from lottery.training import Recipe
from search.analysis.shortfall import describe_excess
from search.formatting import format_class_names
from search.preparation.context import PreparedSearch, SearchContext, create_job, create_manifest
from search.runs.resume import adopt_stored_schedule
from search.runs.start_ticket import fetch_start_ticket
from search.spec.schema import DEFAULT_SPACE, ModelSpec, Spec, flatten_table

_LEARNING_RATES = {"adamw": [5e-4, 2e-4, 2e-3], "sgd": [0.03, 0.01, 0.003]}
"""Trial 0 takes the one nearest to `Settings.best_known`. A short round needs a lower rate."""
_OPTIMIZER_FIELDS = {"lr", "momentum", "weight_decay"}
_MAX_BATCH = 32
"""A short round needs many steps."""
_MIN_ROUND_IMAGES, _MAX_ROUND_IMAGES, _MAX_ROUND_EPOCHS = 2000, 6000, 10
"""The first round is one epoch, within these bounds."""


def prepare_update_search(spec: Spec, context: SearchContext) -> PreparedSearch:
    assert spec.update
    if context.stored and Path(spec.update.ticket) == context.run_directory.resolve():
        raise InputError(f"--from {spec.update.ticket} is also --out. Give --out a new directory.")
    path = fetch_start_ticket(spec.update.ticket)
    card = read_card(path)
    listing = context.listings["target"].adapt_to_ticket(card.classes, card.float_range)
    for line in _describe_classes(listing, card):
        context.print_message(line)
    given_spec, spec = spec, _resolve_spec(spec, card, listing)
    if ignored_keys := _list_ignored_keys(given_spec, spec):
        context.print_message(f"Ignoring {', '.join(ignored_keys)}: the ticket fixes them.")
    if context.stored:
        spec = adopt_stored_schedule(spec, context.stored, context.run_directory)
    else:
        context.get_executor()  # The workers start while this process decodes.
    from lottery.training import Task  # It imports torch, while the workers do.

    network = lottery.open_network(spec.user_code.get(spec.model.name or ""), path)
    # `open_network` revives dead channels for a new task, which would change the predictions.
    ticket = lottery.Ticket.read(path, network.architecture.module)
    network = replace(network, body=ticket.weights)
    if spec.limits and set(card.classes) <= set(listing.classes):  # Fewer classes shrink the head.
        _validate_limits(ticket, spec.limits)
    network.validate_user_code(len(listing.classes), card.size)
    data = lottery.read_data(listing, card.size, context.report_decoding("target"))
    data, _ = separate_datasets(preserve_ticket_splits(data, card), None, None)
    job = create_job(spec, {None: network}, {None: data}, None)
    return PreparedSearch(
        spec=spec,
        manifest=create_manifest(spec, {"target": data}, network.fingerprint, [], context),
        job=replace(job, updates_ticket=True),
        tasks={"target": Task(data, spec.train)},
    )


def _validate_limits(ticket: lottery.Ticket, limits: Limits) -> None:
    from lottery.tickets import add_footprint  # It imports torch.

    if excess := describe_excess(vars(add_footprint(ticket).card.figures), limits):
        raise InputError(
            f"--from: ticket {ticket.card.ticket} has {excess}, and an update prunes nothing. "
            "Raise the limit, or prune the ticket further with --set model.weights=TICKET."
        )


def _describe_classes(listing: Listing, card: Card) -> Iterator[str]:
    """Yield the changes to the ticket's classes. Raise `InputError` if none of them remains."""
    classes = listing.classes
    added = [name for name in classes if name not in card.classes]
    removed = [name for name in card.classes if name not in classes]
    if len(added) == len(classes):
        raise InputError(
            f"{listing.location} has none of the ticket's classes: {format_class_names(removed)}. "
            "Include their images, or start another task with --set model.weights=TICKET."
        )
    yield (
        f"Updating ticket {card.ticket}, of {card.figures.nonzero:,} non-zeros. "
        f"New classes: {format_class_names(added) or 'none'}"
    )
    if removed:
        yield (
            f"Warning: the data has no image of {format_class_names(removed)}, so the new ticket "
            "cannot predict those classes. Include their images to keep them."
        )
    if any(new != old for new, old in zip(classes, card.classes, strict=False)):
        yield "Warning: known classes get other logit indices. Read them from the new ticket."


def _resolve_spec(spec: Spec, card: Card, listing: Listing) -> Spec:
    """Return `spec` with the ticket's network, size and recipe, and a space of learning rates."""
    is_custom = is_user_network(card.network)
    if is_custom and spec.model.name not in spec.user_code:
        raise InputError(
            f"--from: the ticket is of your own network {card.network}. Training needs its code, "
            "which no ticket holds or imports. Add --set model.name=MODULE:NAME."
        )
    recipe = _create_recipe(spec.train, card, listing.split_sizes["train"])
    space = Settings(keep_ratio=1).model_dump(include={*DEFAULT_SPACE})
    is_listed = "retrain_lr" in spec.listed_dimensions
    space["retrain_lr"] = (
        spec.space["retrain_lr"] if is_listed else _LEARNING_RATES[recipe.optimizer]
    )
    fields = {
        "target": spec.target.model_copy(update={"size": card.size}),
        "source": None,
        "model": ModelSpec(name=spec.model.name if is_custom else card.network, stem=card.stem),
        "train": recipe,
        "space": space,
        "search": spec.search.model_copy(update={"controls": []}),
    }
    return spec.model_copy(update=fields)


def _create_recipe(train: Recipe, card: Card, image_count: int) -> Recipe:
    """Return the keys that `train` sets, then a short schedule, and then the ticket's recipe."""
    given = train.model_dump(exclude_unset=True)
    inherited = Recipe.model_validate(card.recipe)
    has_same_optimizer = given.get("optimizer", inherited.optimizer) == inherited.optimizer
    values = inherited.model_dump(exclude=set() if has_same_optimizer else _OPTIMIZER_FIELDS)
    round_images = min(max(image_count, _MIN_ROUND_IMAGES), _MAX_ROUND_IMAGES)
    epochs = min(round_images / max(1, image_count), _MAX_ROUND_EPOCHS)
    values |= {"epochs": float(f"{epochs:.2g}"), "batch": min(inherited.batch, _MAX_BATCH)}
    return Recipe.model_validate(values | given)


def _list_ignored_keys(given: Spec, resolved: Spec) -> list[str]:
    """Return the keys that the user set, and whose values `resolved` does not have."""
    values = dict(flatten_table(resolved.model_dump()))
    table = given.model_dump(exclude_unset=True)
    table["space"] = {name: given.space[name] for name in sorted(given.listed_dimensions)}
    keys = (key for key, value in flatten_table(table) if values.get(key) != value)
    return list(dict.fromkeys(".".join(key.split(".")[:2]) for key in keys))
