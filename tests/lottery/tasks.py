"""A task for tests of a chain's mechanics, where accuracy does not matter."""

from dataclasses import replace
from functools import cache

import lottery
from lottery.data.dataset import Split
from tests.support.samples import read_digits

BATCH_SIZE = 8
SPLIT_SIZE = 16


@cache
def read_digit_subset(name, size=None):
    """Return the digits with `SPLIT_SIZE` images in each split."""
    data = lottery.read_data(name, size) if size else read_digits(name)
    splits = {}
    for split_name, split in data.splits.items():
        rows = slice(None, None, len(split.labels) // SPLIT_SIZE)
        columns = (split.images, split.labels, split.names)
        splits[split_name] = Split(*(column[rows][:SPLIT_SIZE].copy() for column in columns))
    return replace(data, splits=splits)


def create_small_task(name="digits-5-9", size=None, step_count=5, **recipe):
    defaults = {"epochs": step_count * BATCH_SIZE / SPLIT_SIZE, "batch": BATCH_SIZE, "flip": False}
    return lottery.Task(read_digit_subset(name, size), lottery.Recipe(**defaults | recipe))
