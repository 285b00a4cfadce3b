import random
from collections import Counter, defaultdict

import pytest

from lottery.data.splits import generate_splits

MISSING = ["val", "test"]


def create_keys(seed, count):
    rng = random.Random(seed)
    return [rng.getrandbits(64) for _ in range(count)]


@pytest.mark.parametrize("seed", range(40))
def test_every_class_is_in_train_whatever_the_order_of_the_images(seed):
    rng = random.Random(seed)
    keys = create_keys(seed, rng.randint(1, 30))
    images = [(rng.choice(keys), rng.choice("abcd")) for _ in range(rng.randint(1, 80))]
    splits = generate_splits(*zip(*images, strict=True), MISSING)
    assert {label for key, label in images if splits[key] == "train"} == {i[1] for i in images}
    rng.shuffle(images)
    assert generate_splits(*zip(*images, strict=True), MISSING) == splits


@pytest.mark.parametrize(("count", "expected"), [(2, {"train", "val"}), (3, {"train", *MISSING})])
def test_a_class_with_few_groups_is_never_absent_from_val(count, expected):
    keys, labels = create_keys(0, 200 * count), [str(i // count) for i in range(200 * count)]
    splits, splits_by_label = generate_splits(keys, labels, MISSING), defaultdict(set)
    for key, label in zip(keys, labels, strict=True):
        splits_by_label[label].add(splits[key])
    assert list(splits_by_label.values()) == [expected] * 200


@pytest.mark.parametrize("seed", range(10))
def test_more_images_move_none_of_a_class_that_filled_every_split_by_itself(seed):
    keys, labels = create_keys(seed, 400), ["a", "b"] * 150 + ["a", "new"] * 50
    before = generate_splits(keys[:300], labels[:300], MISSING)
    assert generate_splits(keys, labels, MISSING).items() > before.items()
    assert 0.6 < Counter(before.values())["train"] / 300 < 0.8


def test_pinned_keys_go_to_train_and_are_replaced_by_others():
    keys, labels = create_keys(0, 400), ["a", "b"] * 200
    splits = generate_splits(keys, labels, MISSING, pinned_keys=keys[:200])
    assert {splits[key] for key in keys[:200]} == {"train"}
    assert Counter(splits.values()) == Counter(generate_splits(keys, labels, MISSING).values())
