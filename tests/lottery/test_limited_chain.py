"""Chains under limits on their costs."""

import pytest

import lottery
from lottery.int8.quantization import quantize_model
from lottery.metrics import Limits
from tests.lottery.tasks import create_small_task
from tests.support.samples import open_tiny_network


def run_chain(limits, epochs_within_limits=None, **settings):
    chain = lottery.Chain(open_tiny_network(), create_small_task(step_count=2), limits=limits)
    return list(chain.run(lottery.Settings(**settings), 0, (), epochs_within_limits))


@pytest.mark.parametrize("granularity", ["weight", "channel"])
def test_the_first_round_within_the_limits_is_close_to_them_and_trains_longer(granularity):
    results = run_chain(Limits(nonzero=50_000), 3, keep_ratio=0.2, granularity=granularity)

    counts = [result.ticket.card.figures.nonzero for result in results]
    assert counts[1] > 50_000 >= counts[2] > 44_000
    assert [result.curves["target"][-1][0] for result in results] == [2, 2, 6, 6]
    assert [result.ticket.card.recipe["epochs"] for result in results] == [1, 1, 3, 3]
    assert results[-1].ticket.card.params["keep_ratio"] < 0.2001


def test_within_a_flash_limit_the_scores_are_those_of_the_int8_network():
    pruned = run_chain(Limits(), keep_ratio=0.5)[-1].ticket
    assert not pruned.card.figures.is_int8
    limits = Limits(flash=pruned.card.figures.flash_bytes + 100)

    dense, ticket = (result.ticket for result in run_chain(limits, keep_ratio=0.5)[:2])

    splits = create_small_task().data.splits
    logits = quantize_model(ticket.model(), splits["train"].images).compute_logits(
        splits["val"].images
    )
    assert (dense.card.figures.is_int8, ticket.card.figures.is_int8) == (False, True)
    assert ticket.card.figures.val_accuracy == (logits.argmax(1) == splits["val"].labels).mean()
