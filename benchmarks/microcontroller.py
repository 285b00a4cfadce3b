"""The instructions, RAM and flash of a C export on an emulated Cortex-M4."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness.cortex_m4 import read_constant, run_on_board


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory of model.c and model.h")
    source = parser.parse_args().directory
    size = read_constant(source, "HEIGHT"), read_constant(source, "WIDTH")
    images = np.random.default_rng(0).integers(256, size=(1, *size, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as directory:
        for name in ("model.c", "model.h"):
            shutil.copy(source / name, directory)
        result = run_on_board(Path(directory), images)
    print(f"{result.instructions:,} instructions")
    print(f"{result.ram_bytes:,} bytes of RAM, {result.flash_bytes:,} bytes of flash")


if __name__ == "__main__":
    main()
