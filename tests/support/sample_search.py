"""The data and spec of the small search that the tests of the commands share."""

import os

from tests.support.samples import create_image_directory

KILL_COUNT = int(os.environ.get("LOTTERY_TEST_KILLS", "1"))
"""How many times the recovery test kills the search. More kills need more trials."""
CLASSES = ['=rust, "bad"', "<b>健康", "leaf mold"]
TRIALS = max(7, 2 * KILL_COUNT)
SPEC = """
target.data = "leaves"
model = { name = "resnet_tiny", weights = "none" }
train = { epochs = 2, batch = 16 }
space = { prune_rate = [0.6, 0.8], keep_ratio = { low = 0.05, high = 0.5, log = true } }
"""


def write_workspace(directory):
    """Write the images to `directory/leaves` and the spec to `directory/spec.toml`."""
    split_sizes = {"train": 20, "val": 8, "test": 8}
    counts = {f"{split}/{name}": size for split, size in split_sizes.items() for name in CLASSES}
    create_image_directory(directory / "leaves", counts)
    (directory / "spec.toml").write_text(SPEC)
    return directory
