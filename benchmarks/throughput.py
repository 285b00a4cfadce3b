"""Compare the training images per second of lottery-search and the peer on identical chains.

Each side uses the whole machine as it does in a search: the peer runs a copy of the chain on each
of its workers.
"""

import statistics

import torch

from benchmarks.harness import workload
from benchmarks.harness.measurement import run_peer, run_product
from search.formatting import format_columns

IMAGE_COUNTS = {"train": 32, "val": 4, "test": 4}
"""Images per class. The time of a step does not depend on them."""
CHAINS = {
    "mobilenetv3_large_100": (
        {"image_size": 96, "depth_ratio": 0.75, "prune_rate": 0.6, "keep_ratio": 0.065},
        7,
    ),
    "resnet18": ({"image_size": 64, "depth_ratio": 1, "prune_rate": 0.75, "keep_ratio": 0.001}, 1),
}
"""The settings and the epochs of a stage. The first is a default search's short chain, whose
stages have at least 2,000 images."""
_SHARED_SETTINGS = {"recovery": "retrain", "rewind": "end", "freeze": "zero", "retrain_lr": 0.001}
_GPU_EPOCH_FACTOR = 4


def main() -> None:
    parser = workload.create_parser(__doc__)
    parser.add_argument("--network", choices=CHAINS, help="measure only this network")
    options = parser.parse_args()
    directory = options.out / "throughput"
    data = workload.copy_subset(options.data, directory / "images", IMAGE_COUNTS)
    workload.compile_kernels()
    lines = [("training images a second", "peer", "lottery-search", "ratio")]
    for network in [options.network] if options.network else CHAINS:
        settings, epochs = CHAINS[network]
        epochs *= _GPU_EPOCH_FACTOR if torch.cuda.is_available() else 1
        dimensions = _SHARED_SETTINGS | settings | {"network": network, "train.epochs": epochs}
        overrides = [f"space.{name}={value}" for name, value in dimensions.items()]
        # A grid has neither screening nor stopping rules.
        spec = workload.build_spec(
            data, [*overrides, "search.sampler=grid", "budget.trials=1", *options.set]
        )
        rates = []
        for seed in range(1 if options.short else 3):
            path = workload.write_spec(spec.model_copy(update={"seed": seed}), directory / network)
            print(f"\n{network}, seed {seed}: the peer, then lottery-search.")
            rates.append([run(path).images_per_second for run in (run_peer, run_product)])
        peer, product = map(statistics.median, zip(*rates, strict=True))
        lines.append((network, f"{peer:,.0f}", f"{product:,.0f}", f"{product / peer:.1f}"))
        print("", *format_columns(lines, "<>>>"), sep="\n")


if __name__ == "__main__":
    main()
