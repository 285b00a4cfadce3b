"""The splits on which a ticket is updated: no image changes between its train and its test."""

from lottery.data.dataset import Dataset, Provenance
from lottery.data.format1.loading import find_used_images
from lottery.data.history import Identities, TicketCard, decode_identities
from lottery.data.loading import find_split_defect
from lottery.data.ticket_data.separation import (
    exclude_trained_images,
    find_entry_identities,
    replace_members,
)
from lottery.data.ticket_data.trained_images import (
    expand_to_groups,
    read_format1_training_data,
    select_images,
)
from lottery.errors import InputError


def preserve_ticket_splits(data: Dataset, card: TicketCard) -> Dataset:
    """Keep the ticket's training images out of val and test, and its test images out of train.

    Its test images return to a generated test split, with their groups. If the test split is
    given, or a group has also trained the ticket, they are skipped.
    """
    data = exclude_trained_images(data, card)
    assert data.provenance, "only a data set that was read from a listing can be split again"
    grouping, members = data.provenance.grouping, dict(data.provenance.members)
    keys, identities = grouping.group_keys, _find_tested_identities(data.provenance, card)
    tested = select_images(keys, identities)
    tested |= {grouping.originals[copy] for copy in select_images(grouping.originals, identities)}
    trained = expand_to_groups(select_images(keys, data.inherited_identities), keys)
    movable = expand_to_groups(tested, keys) - trained
    excluded = movable | expand_to_groups(tested, grouping.scene_keys)
    is_test_generated = "test" in data.generated_splits
    donors = ["train", *["val"] * (is_test_generated and "val" in data.generated_splits)]
    removed = {image for name in donors for image in members[name] if image in excluded}
    if not removed:
        return data
    for name in donors:
        members[name] = [image for image in members[name] if image not in removed]
    moved = removed & movable if is_test_generated else set()
    members["test"] = sorted([*members["test"], *moved], key=lambda image: image.identity)
    if defect := find_split_defect(members, data.classes):
        raise InputError(
            f"{data.provenance.listing.location}: the ticket's test images must not train it, and "
            f"without those {len(removed):,}, {defect}. Add other images."
        )
    problem = (
        f"{len(removed):,} image(s) are the ticket's test images or in their groups, so they do "
        f"not train it: {len(moved):,} return to test, and {len(removed - moved):,} are skipped."
    )
    return replace_members(data, members, problem)


def _find_tested_identities(provenance: Provenance, card: TicketCard) -> Identities:
    if card.format > 1:
        return decode_identities(card.history.tested)
    if not (reading := read_format1_training_data(provenance.listing, card)):
        return []
    used = set().union(*find_used_images(reading, card))
    split = "train" if card.is_test_cut else "test"
    entries = (i.entry for i in reading.keys if i.entry.split == split and i not in used)
    return find_entry_identities(provenance, entries)
