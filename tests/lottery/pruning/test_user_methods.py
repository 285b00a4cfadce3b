import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lottery
from lottery import InputError, Settings
from lottery.models.inputs import to_inputs
from lottery.pruning.allocations import LayerScores, allocate_by_erk
from tests.lottery.tasks import create_small_task
from tests.support.samples import open_tiny_network

VALUES = np.arange(4, dtype=np.float32)
LAYERS = [LayerScores((count,), np.ones(count, np.float32)) for count in (10, 20, 30)]


def run_chain(controls=(), **settings):
    chain = lottery.Chain(open_tiny_network(), create_small_task(step_count=2))
    results = chain.run(Settings(prune_rate=0.7, keep_ratio=0.09, **settings), 0, controls)
    return [result.ticket for result in results]


@pytest.mark.parametrize("recovery", ["retrain", "reconstruct"])
def test_copies_of_built_in_methods_give_the_same_weights_even_if_they_modify_inputs(recovery):
    def score_taylor(initial, final, *, gradient):
        final *= gradient
        return torch.from_numpy(final).abs()

    def freeze_at_initial(initial, final):
        final[:] = initial
        return final

    built_in, copied, other = (
        [t.weights.fingerprint for t in run_chain(["random_mask"], recovery=recovery, **methods)]
        for methods in (
            {"criterion": "taylor", "freeze": "initial"},
            {"criterion": score_taylor, "freeze": freeze_at_initial},
            {"criterion": "magnitude", "freeze": "initial"},
        )
    )
    assert copied == built_in
    assert other[1] != built_in[1]


def test_copies_of_built_in_methods_remove_the_same_channels():
    built_in, copied = (
        run_chain(granularity="channel", criterion=criterion, allocation=allocation)[-1]
        for criterion, allocation in [
            ("taylor", "erk"),
            (lambda _, final, gradient: abs(final * gradient), lambda *a: allocate_by_erk(*a)),
        ]
    )
    assert copied.card.channels
    assert copied.weights.fingerprint == built_in.weights.fingerprint


def test_a_criterion_gets_the_gradient_of_the_training_loss_at_the_kept_weights():
    gradients = []

    def record_gradient(initial, final, gradient):
        gradients.append(gradient)
        return abs(final)

    _, first_round, _ = run_chain(criterion=record_gradient)
    model, train = first_round.model(), create_small_task().data.splits["train"]
    logits = model.requires_grad_()(to_inputs(torch.tensor(train.images)))
    F.cross_entropy(
        logits * (first_round.card.temperature or 1), torch.tensor(train.labels)
    ).backward()
    layers = first_round.weights.body
    for (name, layer), gradient in zip(layers.items(), gradients[len(layers) :], strict=True):
        expected = model.get_parameter(name).grad[layer.mask].numpy()
        np.testing.assert_allclose(gradient, expected, rtol=1e-3, atol=1e-5)
    assert np.any(gradients[-1])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (VALUES[:, None], r"returned \w+ of shape \(4, 1\)\. Expected shape \(4,\)"),
        (1.0, r"of shape \(\)"),
        ([0, np.nan, np.nan, 1], "returned 2 NaN"),
        ([0, np.inf, 1, 1], "returned 1 infinite"),
        (None, "returned None"),
        ([[1], [1, 2]], r"returned \[\[1\], \[1, 2\]\]"),
    ],
)
def test_invalid_scores_and_frozen_values_are_refused_by_name(result, message):
    def compute_result(initial, final):
        return result

    with pytest.raises(InputError, match=f"criterion .*:compute_result .*{message}"):
        Settings(criterion=compute_result).get_criterion()(VALUES, VALUES, None)
    with pytest.raises(InputError, match=f"freeze .*:compute_result .*{message}"):
        Settings(freeze=compute_result).get_freezing_policy()(VALUES, VALUES)


def allocate_counts(counts):
    return Settings(allocation=lambda layers, total, rng: counts).get_allocation()(LAYERS, 20, None)


def test_an_allocation_is_corrected_only_for_rounding_and_empty_layers():
    assert allocate_counts([2, 8, 10]) == [2, 8, 10]
    assert allocate_counts([0, 10, 10]) in ([1, 9, 10], [1, 10, 9])
    assert sorted(allocate_counts([20 / 3] * 3)) == [6, 7, 7]
    for counts, message in [
        ([11, 4, 5], "the count 11 for layer 0, which has 10 weights left"),
        ([1, 2, 3], "sum is 6, but total is 20"),
        ([10, 10], "one finite number for each layer"),
    ]:
        with pytest.raises(InputError, match=message):
            allocate_counts(counts)


def test_a_chain_never_imports_the_name_in_its_settings():
    with pytest.raises(InputError, match="criterion: numpy:add is your own code"):
        run_chain(criterion="numpy:add")


@pytest.mark.parametrize(
    "draw",
    [np.random.rand, torch.rand, lambda count: [random.random() for _ in range(count)]],
)
def test_a_criterion_draws_reproducibly_from_global_generators(draw):
    criterion = Settings(criterion=lambda initial, final: draw(len(final))).get_criterion()
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    first, repeated, other = (
        criterion(VALUES, v, None).tolist() for v in (VALUES, VALUES, -VALUES)
    )
    assert first == repeated != other
    assert torch.get_rng_state().equal(torch_state)
    assert random.getstate() == python_state
