"""Generates missing splits from the training images, by their content alone."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from lottery.data.entry import SPLITS, ImageEntry
from lottery.errors import InputError

HOLDOUT_FRACTION = 0.15
MAX_CLASSES = 10_000


def find_missing_splits(entries: Collection[ImageEntry]) -> list[str]:
    given = {entry.split for entry in entries}
    return [split for split in SPLITS[1:] if split not in given]


def validate_class_counts(entries: Collection[ImageEntry], location: str) -> None:
    """Raise `InputError` unless each class has an image for train and each generated split."""
    counts = Counter(entry.label for entry in entries if entry.split == "train")
    labels, missing = sorted({entry.label for entry in entries}), find_missing_splits(entries)
    if len(labels) < 2:
        contents = f'only one class, "{labels[0]}"' if labels else "no usable images"
        raise InputError(f"{location} has {contents}. A classifier needs two classes or more.")
    if len(labels) > MAX_CLASSES:
        raise InputError(
            f"{location} has {len(labels):,} classes, and the limit is {MAX_CLASSES:,}. Check that "
            "its labels are classes, and not names of images."
        )
    for label in labels:
        if counts[label] <= len(missing):
            raise InputError(
                f'{location}: the class "{label}" has {counts[label]} usable training image(s), '
                f"and needs one for each of {', '.join(['train', *missing])}. Add images, or "
                "remove it."
            )


def generate_splits(
    keys: Sequence[int],
    labels: Sequence[str],
    missing_splits: Sequence[str],
    pinned_keys: Collection[int] = (),
) -> dict[int, str]:
    """Return the split of each 64-bit key, given the key and label of each training image.

    A key's value decides its split, so adding images moves none. Only if a split would lack a class
    does it take a key from another split. `pinned_keys` go to train, and others replace them.
    """
    assignment = _Assignment(keys, labels, missing_splits)
    for split in ("train", *missing_splits):
        for label in sorted(assignment.keys_by_label):
            if not assignment.counts[label, split]:
                assignment.fill_split(label, split)
    pinned = assignment.splits.keys() & pinned_keys
    if any(assignment.splits[key] != "train" for key in pinned):
        assignment.pin_keys(pinned, missing_splits)
    return assignment.splits


def _get_hashed_split(key: int, missing_splits: Sequence[str]) -> str:
    """Return the split of a key. The test band is the same whether or not val is generated."""
    split = ("test", "val", "train")[min(int(key / 2**64 / HOLDOUT_FRACTION), 2)]
    return split if split in missing_splits else "train"


class _Assignment:
    """The split of each key, with the number of keys of each class in each split."""

    def __init__(
        self, keys: Sequence[int], labels: Sequence[str], missing_splits: Sequence[str]
    ) -> None:
        self.splits = {key: _get_hashed_split(key, missing_splits) for key in keys}
        self.keys_by_label: dict[str, list[int]] = defaultdict(list)
        self.labels_by_key: dict[int, list[str]] = defaultdict(list)
        self.counts = Counter[tuple[str, str]]()
        for key, label in sorted(set(zip(keys, labels, strict=True))):
            self.keys_by_label[label].append(key)
            self.labels_by_key[key].append(label)
            self.counts[label, self.splits[key]] += 1

    def fill_split(self, label: str, split: str) -> None:
        """Move a key of `label` to `split`, if possible without emptying another split of a class.

        Only a later split may be emptied, so a class with two keys is in train and val.
        """
        candidates = []
        for key in self.keys_by_label[label]:
            donor = self.splits[key]
            empties = any(self.counts[each, donor] == 1 for each in self.labels_by_key[key])
            if not empties or SPLITS.index(donor) > SPLITS.index(split):
                candidates.append((empties, -self.counts[label, donor], SPLITS.index(donor), key))
        if candidates:
            self._move_key(min(candidates)[-1], split)

    def pin_keys(self, pinned_keys: set[int], missing_splits: Sequence[str]) -> None:
        """Move `pinned_keys` to train, and restore the other splits' counts as far as possible."""
        expected_counts = self.counts.copy()
        for key in pinned_keys:
            self._move_key(key, "train")
        for label, keys in sorted(self.keys_by_label.items()):
            for key in (key for key in keys if key not in pinned_keys):
                short = [
                    s for s in missing_splits if self.counts[label, s] < expected_counts[label, s]
                ]
                if not short:
                    break
                split, donor = min(short, key=lambda s: self.counts[label, s]), self.splits[key]
                is_spare = all(self.counts[each, donor] > 1 for each in self.labels_by_key[key])
                if is_spare and (donor == "train" or not self.counts[label, split]):
                    self._move_key(key, split)

    def _move_key(self, key: int, split: str) -> None:
        for label in self.labels_by_key[key]:
            self.counts[label, self.splits[key]] -= 1
            self.counts[label, split] += 1
        self.splits[key] = split
