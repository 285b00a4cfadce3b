import numpy as np
import pytest

from lottery.export.onnx.packing import encode_gaps


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize(
    "indices",
    [[], [0], [255], [256], [0, 255, 510, 766], [65535], [65536, 199_999], range(0, 200_000, 7)],
)
def test_gap_encoding_round_trips_and_repeats_no_index(indices, dtype):
    flat = np.zeros(200_000, dtype)
    flat[list(indices)] = np.arange(len(indices)) % 100 + 1
    gaps, values = encode_gaps(flat)
    decoded = np.zeros_like(flat)
    decoded[np.cumsum(gaps, dtype=int)] = values
    assert np.array_equal(decoded, flat)
    assert gaps[1:].all()


@pytest.mark.parametrize(("density", "gap_bytes"), [(0.3, 1), (0.02, 1), (0.0005, 2)])
def test_a_weight_costs_its_value_and_one_short_gap(density, gap_bytes):
    flat = (np.random.default_rng(0).random(10**6) < density).astype(np.float32)
    gaps, values = encode_gaps(flat)
    assert gaps.nbytes + values.nbytes <= 1.01 * (4 + gap_bytes) * flat.sum()
