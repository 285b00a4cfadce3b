"""The split assignment of format 1, from a digest of each file or group."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product

from lottery.data.entry import SPLITS

_HOLDOUT_FRACTION = 0.15


def get_split_for_key(key: bytes, missing: Sequence[str]) -> str:
    """Return the split of a key. The test band is the same whether or not val is generated."""
    band = int(int.from_bytes(key[:8]) / 2**64 / _HOLDOUT_FRACTION)
    split = ("test", "val", "train")[min(band, 2)]
    return split if split in missing else "train"


def generate_splits(
    keys: Sequence[bytes], labels: Sequence[str], missing: Sequence[str]
) -> list[str]:
    """Return the split of each training image. Images with one key share a split.

    Each key decides by itself, so adding other images moves none. Only where a split
    would get none of a class does that class's largest split give up a key.
    """
    assignments = {key: get_split_for_key(key, missing) for key in keys}
    keys_by_label, labels_by_key = defaultdict(set), defaultdict(set)
    for key, label in zip(keys, labels, strict=True):
        keys_by_label[label].add(key)
        labels_by_key[key].add(label)
    counts = Counter(
        (label, assignments[key])
        for label, class_keys in keys_by_label.items()
        for key in class_keys
    )
    for split, label in product(("train", *missing), sorted(keys_by_label)):
        if counts[label, split]:
            continue
        candidates = [
            (-counts[label, assignments[key]], SPLITS.index(assignments[key]), key)
            for key in keys_by_label[label]
            if split == "train"
            or all(counts[each, assignments[key]] > 1 for each in labels_by_key[key])
        ]
        if candidates:
            *_, key = min(candidates)
            counts.subtract((each, assignments[key]) for each in labels_by_key[key])
            counts.update((each, split) for each in labels_by_key[key])
            assignments[key] = split
    return [assignments[key] for key in keys]
