"""Measurement of the latency for one image on one core."""

import statistics
import time

import torch

from lottery.inference.forward import Batch, Forward

_MIN_SAMPLE_COUNT = 3


def measure_latency(forward: Forward, images: Batch, seconds: float = 0.1) -> float:
    """Return the median latency in seconds, cycling through `images` for `seconds`.

    Torch is limited to one thread here. An ONNX session must have been created with one.
    """
    thread_count, latencies = torch.get_num_threads(), list[float]()
    torch.set_num_threads(1)
    try:
        forward(images[:1])
        deadline = time.perf_counter() + seconds
        while len(latencies) < _MIN_SAMPLE_COUNT or time.perf_counter() < deadline:
            image = images[len(latencies) % len(images)][None]
            start_time = time.perf_counter()
            forward(image)
            latencies.append(time.perf_counter() - start_time)
    finally:
        torch.set_num_threads(thread_count)
    return statistics.median(latencies)
