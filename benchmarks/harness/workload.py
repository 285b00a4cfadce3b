"""The benchmarks' shared options, output directory and spec."""

import argparse
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import tomli_w
import torch

from lottery.data import list_data
from lottery.models.architecture import Architecture
from lottery.models.weights import MaskedTensor
from lottery.training.fused.network import FusedNetwork
from lottery.training.sparse.convolution import SparseConv2d
from search.preparation.backbones import open_networks
from search.spec.backbone_space import add_backbone_defaults
from search.spec.parsing import read_spec
from search.spec.schema import Spec

SPEC_PATH = Path(__file__).parents[1] / "tomato.toml"
DEFAULT_OUTPUT_DIRECTORY = "results/bench"


def claim_output_directory(text: str) -> Path:
    """Create the output directory. Refuse one with other files, which benchmarks would delete."""
    directory = Path(text)
    marker = directory / ".benchmarks"
    if directory.exists() and any(directory.iterdir()) and not marker.exists():
        raise argparse.ArgumentTypeError(f"{directory} holds other files. Give a new directory.")
    directory.mkdir(parents=True, exist_ok=True)
    marker.touch()
    return directory


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="images in train, val and test directories")
    parser.add_argument("--out", type=claim_output_directory, default=DEFAULT_OUTPUT_DIRECTORY)
    parser.add_argument("--short", action="store_true", help="one seed, not three")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def build_spec(data: Path, overrides: Sequence[str]) -> Spec:
    """Return tomato.toml on `data`, with the default of every dimension that it omits.

    This also downloads the weights, so that no measurement includes the download.
    """
    spec = read_spec(str(SPEC_PATH), overrides, {})
    spec = spec.model_copy(update={"target": spec.target.model_copy(update={"data": str(data)})})
    return add_backbone_defaults(spec, open_networks(spec), list_data(data))


def compile_kernels() -> None:
    """Fill Numba's disk cache, which an installation does once, or a timed step would."""
    conv = torch.nn.Conv2d(2, 2, 1)
    sparse_conv = SparseConv2d(conv, MaskedTensor.from_tensor(conv.weight.detach()), (2, 2))
    sparse_conv(torch.ones(2, 2, 2, 2, requires_grad=True)).sum().backward()
    model = Architecture("mobilenetv3_small_050").build_model(2)
    FusedNetwork(model, (2, 2))
    model(torch.ones(1, 3, 2, 2)).sum().backward()


def clear_directory(directory: Path) -> Path:
    """Create `directory` or delete its content, and return it."""
    if directory.exists():
        shutil.rmtree(directory)
    directory.mkdir(parents=True)
    return directory


def write_spec(spec: Spec, directory: Path) -> Path:
    """Empty `directory`, write `spec` to spec.toml in it, and return that path."""
    path = clear_directory(directory) / "spec.toml"
    path.write_text(tomli_w.dumps(spec.to_table()), "utf-8")
    return path


def copy_subset(data: Path, subset: Path, image_counts: Mapping[str, int]) -> Path:
    """Copy `image_counts` evenly spaced images of each class and split, and return their path."""
    data, subset = data.expanduser().resolve(), subset.resolve()
    if missing := [split for split in image_counts if not (data / split).is_dir()]:
        sys.exit(
            f"{data} has no directory {missing[0]}. Give images in train, val and test directories."
        )
    if data.is_relative_to(subset):
        return data
    clear_directory(subset)
    for split, image_count in image_counts.items():
        for directory in filter(Path.is_dir, (data / split).iterdir()):
            paths, target = sorted(directory.iterdir()), subset / split / directory.name
            target.mkdir(parents=True)
            for path in {paths[index * len(paths) // image_count] for index in range(image_count)}:
                shutil.copyfile(path, target / path.name)
    return subset
