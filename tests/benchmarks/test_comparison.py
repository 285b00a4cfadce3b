import math

import pytest
from PIL import Image

from benchmarks.comparison import Comparison, plot_hypervolumes
from benchmarks.harness.measurement import Measurement, TimedPoint


def create_measurement(worker_count, *points):
    return Measurement([TimedPoint(*point, 0) for point in points], 1000, 6000, 60, worker_count)


def test_speedup_compares_the_times_to_99_percent_of_the_peers_final_hypervolume(tmp_path):
    peer = create_measurement(2, (900, 100_000, 0.902), (100, 100_000, 0.6), (400, 100_000, 0.9))
    product = create_measurement(
        1, (20, 10**6, 1.0), (30, 10_000, 0.6), (50, 10_000, 0.75), (70, 10_000, 0.9)
    )
    comparison = Comparison(peer, product, class_count=2)

    assert comparison.target_hypervolume == pytest.approx(0.99 * 0.804 * math.log(50, 500))
    assert comparison.speedup == 400 / 50
    assert Comparison(product, peer, 2).get_time_to_target(peer) == math.inf
    plot_hypervolumes([comparison, comparison], tmp_path / "plot.png")
    assert Image.open(tmp_path / "plot.png").width > 500
