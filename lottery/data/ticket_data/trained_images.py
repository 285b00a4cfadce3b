"""Finds the images of a listing that a ticket has been trained on."""

from collections.abc import Collection, Mapping
from itertools import compress

from lottery.data.decoding import ImageRecord
from lottery.data.format1 import loading as format1
from lottery.data.history import Identities, TicketCard, mask_members
from lottery.data.listing import Listing
from lottery.data.record_cache import ProgressCallback
from lottery.errors import InputError


def select_images(images: Collection[ImageRecord], identities: Identities) -> set[ImageRecord]:
    return set(compress(images, mask_members([image.identity for image in images], identities)))


def expand_to_groups(
    images: Collection[ImageRecord], keys: Mapping[ImageRecord, int]
) -> set[ImageRecord]:
    """Return the images of `keys` that share a key with any of `images`."""
    selected_keys = {keys[image] for image in images if image in keys}
    return {image for image, key in keys.items() if key in selected_keys}


def read_format1_training_data(
    listing: Listing, card: TicketCard, on_progress: ProgressCallback | None = None
) -> format1.Reading | None:
    """Read the source of `listing` as format 1 did. Return None if it did not train the ticket."""
    try:
        reading = format1.read_images(format1.relist_images(listing), card.size, on_progress)
    except InputError:  # Format 1 refused such data, so it trained nothing.
        return None
    sample_hashes = set(card.trained_on)
    return reading if any(image.sample_hash in sample_hashes for image in reading.keys) else None
