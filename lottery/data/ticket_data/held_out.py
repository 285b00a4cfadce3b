"""Selects the images of a data source on which an existing ticket may be scored."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from lottery.data.dataset import Dataset, Provenance, Split
from lottery.data.decoding import ImageRecord, decode_images
from lottery.data.duplicates.grouping import Grouping, group_images, skip_exact_duplicates
from lottery.data.entry import SPLITS, ImageEntry, sort_classes
from lottery.data.format1 import loading as format1
from lottery.data.history import TicketCard, TrainingHistory, decode_identities, hash_identities
from lottery.data.listing import Listing, list_images
from lottery.data.loading import build_dataset, build_split, split_images
from lottery.data.record_cache import ProgressCallback
from lottery.data.sources.registry import DATA_SOURCES
from lottery.data.ticket_data.trained_images import (
    expand_to_groups,
    read_format1_training_data,
    select_images,
)
from lottery.errors import InputError
from lottery.storage.remote import restore_uris


class NoHeldOutImagesError(InputError):
    """Every image of the data has trained the ticket."""


@dataclass(frozen=True)
class HeldOutData:
    split: Split
    """The images to score, labelled by the ticket's classes."""
    trained_count: int
    """The number of images that were set apart because they, or their groups, trained it."""
    selection_note: str
    """A sentence or two that state which images were selected."""
    problems: list[str]
    build_dataset: Callable[[], Dataset]
    """Returns all three splits, none of whose val or test images is known to have trained it."""
    unknown_counts: dict[str, int]
    """The number of images in each class that the ticket lacks, in the splits that count."""
    listing: Listing

    def locate_image(self, name: str) -> str:
        """Return the path or URI of an image in `split.names`. An archive counts as a directory."""
        if DATA_SOURCES["archive"].accepts(location := self.listing.location):
            return f"{location}/{name}"
        source = self._sources[name]
        return restore_uris(str(source)) if isinstance(source, Path) else name

    @cached_property
    def _sources(self) -> dict[str, object]:
        return {entry.name: entry.source for entry in self.listing.entries}


class _Image(Protocol):
    @property
    def entry(self) -> ImageEntry: ...


@dataclass(frozen=True)
class _Selection[T]:
    members: Mapping[str, list[T]]
    trained_count: int
    note: str


def read_held_out_data(
    data: str | Path, card: TicketCard, on_progress: ProgressCallback | None = None
) -> HeldOutData:
    """Decode `data` as the ticket of `card` needs it, and set its training images apart."""
    if card.format == 1:
        return _read_for_format1(data, card, on_progress)
    listing, unknown = _adapt_listing(list_images(data), card)
    problems = list(listing.problems)
    (pixels,) = decode_images(listing, [card.size], problems, on_progress)
    # The near-duplicate search is slow, and finds nothing of interest without a trained image.
    has_trained = bool(select_images(pixels, decode_identities(card.history.trained)))
    grouping = (
        group_images(list(pixels), is_for_training=False)
        if has_trained
        else skip_exact_duplicates(list(pixels))
    )
    selection = _select_by_history(grouping, card.history)
    _validate_selection(selection, listing)

    def build_splits() -> Dataset:
        _validate_all_classes(listing, card)
        if not selection.members["train"]:
            return split_images(listing, card.classes, pixels, group_images(list(pixels)), problems)
        provenance = Provenance(listing, grouping, selection.members)
        return replace(build_dataset(provenance, card.classes, pixels, problems), provenance=None)

    split = build_split(selection.members["test"], card.classes, pixels)
    return _create_result(
        split, selection, problems + grouping.problems, build_splits, listing, unknown
    )


def _create_result[T: _Image](
    split: Split,
    selection: _Selection[T],
    problems: list[str],
    build_splits: Callable[[], Dataset],
    listing: Listing,
    unknown: Sequence[ImageEntry],
) -> HeldOutData:
    scored_splits = {image.entry.split for image in selection.members["test"]}
    counts = Counter(entry.label for entry in unknown if entry.split in scored_splits)
    unknown_counts = {label: counts[label] for label in sort_classes(e.label for e in unknown)}
    note = selection.note
    if unknown_counts:
        note += (
            f" The ticket lacks {len(unknown_counts):,} class(es), such as "
            f'"{min(unknown_counts)}", whose {counts.total():,} image(s) are not scored. '
            "`lottery search --from` adds classes."
        )
    return HeldOutData(
        split, selection.trained_count, note, problems, build_splits, unknown_counts, listing
    )


def _read_for_format1(
    data: str | Path, card: TicketCard, on_progress: ProgressCallback | None
) -> HeldOutData:
    try:
        listing = list_images(data)
    except InputError as error:  # The checks of format 1 are fewer.
        try:
            listing = list_images(data, is_format1=True)
        except InputError:
            raise error from None
    reading = read_format1_training_data(listing, card, on_progress)
    unknown: Sequence[ImageEntry] = ()
    if reading is None or not set(reading.listing.classes) <= set(card.classes):
        listing, unknown = _adapt_listing(listing, card)
        reading = format1.read_images(listing, card.size, on_progress, skips_heif=False)
    selection = _select_images(list(reading.keys), *format1.find_used_images(reading, card))
    _validate_selection(selection, listing)

    def build_splits() -> Dataset:
        _validate_all_classes(reading.listing, card)
        members = selection.members if selection.members["train"] else reading.members
        return format1.build_dataset(reading, members, card.classes)

    split = format1.build_split(selection.members["test"], card.classes)
    return _create_result(
        split, selection, reading.problems, build_splits, reading.listing, unknown
    )


def _select_by_history(grouping: Grouping, history: TrainingHistory) -> _Selection[ImageRecord]:
    images = sorted(grouping.group_keys, key=lambda image: image.identity)
    trained = select_images(images, decode_identities(history.trained))
    validated = select_images(images, decode_identities(history.validated))
    selection = _select_images(images, trained, validated)
    if hash_identities([i.identity for i in selection.members["test"]]) == history.test_digest:
        return selection
    # As in a search, a manifest's groups count unless the ticket has seen all of them.
    for keys in (grouping.group_keys, grouping.scene_keys):
        selection = _select_images(images, expand_to_groups(trained, keys), validated)
        if selection.members["test"]:
            break
    return selection


def _select_images[T: _Image](
    images: Sequence[T], trained: Collection[T], validated: Collection[T]
) -> _Selection[T]:
    """Take as the test split the first of several candidate sets that has an untrained image."""
    given = {name: [image for image in images if image.entry.split == name] for name in SPLITS}
    is_own_data = any(image in trained for image in given["train"])
    unselected = [image for image in given["train"] if is_own_data and image not in validated]
    candidates = {
        "The test split counts.": given["test"],
        "The ticket was trained on this data, so only its held-out images count.": unselected,
        "There is no test split, so val counts.": given["val"],
        "Only the ticket's validation images count." if is_own_data else "Every image counts.": (
            given["train"]
        ),
    }
    set_apart = set[T]()
    for note, candidate in candidates.items():  # noqa: B007 (the last note is used)
        set_apart.update(image for image in candidate if image in trained)
        if test := [image for image in candidate if image not in trained]:
            break
    if set_apart:
        note += f" {len(set_apart):,} image(s) that trained it, or their copies, are not scored."
    train = [image for image in images if image in trained]
    val = [i for i in images if i not in trained and (i in validated or i.entry.split == "val")]
    # Validation data decides whether int8 is accurate enough, so test images must not stand in.
    return _Selection({"train": train, "val": val or train, "test": test}, len(set_apart), note)


def _adapt_listing(listing: Listing, card: TicketCard) -> tuple[Listing, list[ImageEntry]]:
    """Return the listing of the ticket's classes, and the entries of all other classes."""
    listing, classes = listing.adapt_to_ticket(card.classes, card.float_range), set(card.classes)
    if not (known := [entry for entry in listing.entries if entry.label in classes]):
        raise InputError(
            f"{listing.location} has only classes that the ticket lacks, such as "
            f'"{listing.classes[0]}". The ticket\'s classes are: {", ".join(card.classes)}.'
        )
    unknown = [entry for entry in listing.entries if entry.label not in classes]
    return replace(listing, entries=known), unknown


def _validate_all_classes(listing: Listing, card: TicketCard) -> None:
    if absent := set(card.classes) - set(listing.classes):
        raise InputError(
            f"The ticket has {len(card.classes)} classes and {listing.location} has "
            f'{len(listing.classes)}. They differ in "{min(absent)}", for example.'
        )


def _validate_selection[T](selection: _Selection[T], listing: Listing) -> None:
    if selection.members["test"]:
        return
    if not selection.trained_count:
        raise InputError(f"{listing.location} has no usable images. `lottery check` says why.")
    raise NoHeldOutImagesError(
        f"{listing.location}: all {selection.trained_count:,} images, or copies of them, have "
        "trained the ticket, so a score would be too high. Give images that are new to it."
    )
