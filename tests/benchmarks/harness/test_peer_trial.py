"""The comparison is only valid if the peer runs the same method."""

import pytest
import torch

from benchmarks.harness.peer_trial import PeerTrial
from lottery import Recipe, Settings
from lottery.pruning.rounds import prune_weights
from tests.support.samples import open_tiny_network, read_digits

RECIPE = Recipe(optimizer="adamw", epochs=1, batch=32, lr=0.003, flip=False)


@pytest.mark.parametrize("freeze", ["zero", "trend"])
def test_the_peer_prunes_and_freezes_the_weights_that_the_product_does(freeze):
    initial, final = (
        open_tiny_network().architecture.create_initial_weights(5, seed) for seed in (0, 1)
    )
    trial = PeerTrial(open_tiny_network(), read_digits(), RECIPE, 0)
    initial_state = trial.copy_state()
    trial.model.load_state_dict(final.tensors)
    for conv in trial.convs.values():
        torch.nn.utils.prune.identity(conv, "weight")

    for kept in (40_000, 9000):
        trial.prune_weights(kept, initial_state, freeze)
        final = prune_weights(initial, final, kept, Settings(freeze=freeze), 0)
    trial.predict_labels("val")

    for name, conv in trial.convs.items():
        assert torch.equal(conv.weight.cpu(), final.tensors[f"{name}.weight"])


@pytest.mark.parametrize("rewind", ["50%", "end"])
def test_the_peer_trains_every_stage_for_the_whole_schedule_and_learns(rewind):
    trial = PeerTrial(open_tiny_network(), read_digits(), RECIPE, 0)
    settings = Settings(rewind=rewind, prune_rate=0.5, keep_ratio=0.26, retrain_lr=0.003)
    results = list(trial.run_chain(settings))
    step_count = RECIPE.get_step_count(len(read_digits().splits["train"].labels))
    assert [result["images"] for result in results] == [0, *3 * [step_count * 32]]
    prunable_count = open_tiny_network().prunable_count
    assert results[-1]["nonzero"] == 133_701 - prunable_count + round(0.26 * prunable_count)
    assert results[-1]["val_accuracy"] > 0.4  # Twice the chance level.
    expected_steps = {"50%": round(step_count / 2) + step_count, "end": 3 * step_count}
    assert trial.model.bn1.num_batches_tracked == expected_steps[rewind]
