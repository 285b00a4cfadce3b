import numpy as np
import pytest
import torch

import lottery
from lottery.metrics.probabilities import compute_top_probabilities
from lottery.models.inputs import to_inputs
from lottery.screening import Screener
from lottery.training.features import FeatureExtractor
from tests.support.samples import MemoryCache, open_pretrained_network, read_digits

NETWORK = "test_resnet"


@pytest.mark.parametrize("depth_ratio", [0.25, 1])
def test_a_screening_ticket_scores_as_its_card_says_without_training(depth_ratio, tmp_path):
    network, data = open_pretrained_network(NETWORK), read_digits()
    initial = Screener(network, data, (0.25, 1)).fit_head(depth_ratio)
    chain = lottery.Chain(network.truncate_blocks(depth_ratio), lottery.Task(data), initial=initial)
    (result,) = chain.run(lottery.Settings(recovery="reconstruct", keep_ratio=1))
    result.ticket.save(path := tmp_path / "t.safetensors")

    model, card = lottery.load(path), lottery.read_card(path)
    for name in ("val", "test"):
        split = data.splits[name]
        predicted = model(to_inputs(torch.tensor(split.images))).argmax(1).numpy()
        accuracy = (predicted == split.labels).mean()
        assert accuracy == pytest.approx(getattr(card.figures, f"{name}_accuracy"))
        assert accuracy > 0.5
    logits, is_accepted = lottery.open_classifier(path).classify_images(data.splits["val"].images)
    assert is_accepted.mean() == pytest.approx(0.97, abs=0.015)
    mean_probability = compute_top_probabilities(logits).mean()
    assert mean_probability == pytest.approx(card.figures.val_accuracy, abs=0.01)
    assert sum(p.count_nonzero() for p in model.parameters()) == card.figures.nonzero
    assert (card.depth_ratio, chain.work.images) == (depth_ratio, 0)
    assert (card.weights_tag, card.weights_license) == ("test_resnet.r160_in1k", "apache-2.0")
    assert lottery.open_network(weights=path).weights_license == "apache-2.0"


def test_a_cached_screening_extracts_no_features(monkeypatch):
    def fit_head():
        return Screener(open_pretrained_network(NETWORK), read_digits(), cache=cache).fit_head()

    cache = MemoryCache()
    first = fit_head()
    monkeypatch.delattr(FeatureExtractor, "extract_features")
    second = fit_head()
    assert first.digest == second.digest
    assert first.scores["val"].accuracy == second.scores["val"].accuracy


def create_shape_data(shapes):
    """Return noisy images of each shape, with the shape's index as their label."""
    labels = np.arange(180) % len(shapes)
    noise = np.random.default_rng(0).integers(50, size=(len(labels), 16, 16, 3))
    images = (noise + 200 * np.array(shapes)[labels, :, :, None]).astype(np.uint8)
    return lottery.data_from(*zip(np.split(images, 3), np.split(labels, 3), strict=True))


ROWS, COLUMNS = np.indices((16, 16))
LEFT_ARROW = 2 * abs(ROWS - 7.5) < COLUMNS


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        pytest.param([LEFT_ARROW, LEFT_ARROW[:, ::-1]], False, id="left and right"),
        pytest.param([LEFT_ARROW.T, LEFT_ARROW.T[::-1]], True, id="up and down"),
    ],
)
def test_arrows_are_mirrored_only_if_that_preserves_their_direction(shapes, expected):
    screener = Screener(open_pretrained_network(NETWORK), create_shape_data(shapes))
    stage = screener.fit_head()
    assert stage.scores["val"].accuracy > 0.9
    assert screener.detect_mirror_symmetry(stage) is expected
