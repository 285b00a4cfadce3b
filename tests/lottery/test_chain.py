import gc
import itertools
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import lottery
from lottery import Chain, Settings
from lottery.models.weights import Weights
from lottery.pruning import CHOICES
from lottery.training.step import TrainingStep
from tests.lottery.tasks import BATCH_SIZE, create_small_task
from tests.support.samples import (
    MemoryCache,
    are_tensors_equal,
    collect_tickets,
    create_task,
    open_tiny_network,
    replace_split,
)


@dataclass
class RecordedTraining:
    """One training: its start, and the state dict and learning rate at each of its steps."""

    start: Weights
    states: list
    rates: list


@pytest.fixture
def trainings(monkeypatch):
    recorded, begin, call = [], TrainingStep.begin_stage, TrainingStep.__call__

    def record_begin(step, start):
        begin(step, start)
        recorded.append(RecordedTraining(start, [start.tensors], []))

    def record_call(step, draws, lr):
        loss = call(step, draws, lr)
        recorded[-1].states.append(
            {k: v.cpu().clone() for k, v in step._model.state_dict().items()}
        )
        recorded[-1].rates.append(lr)
        return loss

    monkeypatch.setattr(TrainingStep, "begin_stage", record_begin)
    monkeypatch.setattr(TrainingStep, "__call__", record_call)
    return recorded


def is_started_from(training, state, exclude=()):
    """Return whether every value that is not frozen started at its value in `state`."""
    start = training.start
    return all(
        torch.equal(value[mask], state[name][mask])
        for name, value in start.tensors.items()
        if not name.startswith(exclude)
        for mask in [start.masks.get(name, ...)]
    )


def get_fingerprints(tickets):
    return [ticket.weights.fingerprint for ticket in tickets]


@pytest.mark.parametrize(("rewind", "j"), [(0, 0), (1, 1), (3, 3), ("40%", 2), (5, 5)])
def test_theta_j_is_the_weights_after_exactly_j_steps(trainings, rewind, j):
    collect_tickets(Chain(open_tiny_network(), create_small_task()), rewind=rewind)
    dense, *rounds = trainings
    assert len(rounds) == 2
    for training in rounds:
        assert [k for k, state in enumerate(dense.states) if is_started_from(training, state)] == [
            j
        ]
        assert training.start.tensors["bn1.num_batches_tracked"] == j
        assert len(training.rates) == 5  # The whole schedule, whatever j is.


def test_a_step_that_was_not_recorded_is_replayed_exactly():
    chain = Chain(open_tiny_network(), create_small_task(), cache=MemoryCache(), device="cpu")
    collect_tickets(chain, rewind="end", keep_ratio=1)
    direct = Chain(open_tiny_network(), create_small_task(), device="cpu")
    assert get_fingerprints(collect_tickets(chain, rewind=3)) == get_fingerprints(
        collect_tickets(direct, rewind=3)
    )


def test_rewinding_to_the_end_replays_only_the_learning_rate(trainings):
    collect_tickets(
        Chain(open_tiny_network(), create_small_task(lr=0.03)), rewind="end", retrain_lr=0.2
    )
    for before, after in itertools.pairwise(trainings):
        assert is_started_from(after, before.states[-1])
    dense, first, second = (np.array(training.rates) for training in trainings)
    assert (dense.max(), first.max()) == (0.03, 0.2)
    assert first == pytest.approx(dense * 0.2 / 0.03) == second


@pytest.mark.parametrize(
    "settings",
    [
        # Every value of every choice appears at least once.
        {name: list(values)[index % len(values)] for name, values in CHOICES.items()}
        | {"granularity": "weight"}
        for index in range(max(map(len, CHOICES.values())))
    ],
    ids=str,
)
def test_every_choice_gives_nested_masks_and_constant_frozen_values(settings):
    source = create_small_task("digits-0-4") if settings["finetune"] == "head" else None
    tickets = collect_tickets(
        Chain(open_tiny_network(), create_small_task(), source),
        keep_ratio=0.3,
        rewind=1,
        **settings,
    )
    total = open_tiny_network().prunable_count
    assert [t.weights.kept_count for t in tickets] == [total, round(total / 2), round(total * 0.3)]
    assert [t.card.params["keep_ratio"] for t in tickets] == [
        t.weights.kept_count / total for t in tickets
    ]
    before, after = tickets[1].weights, tickets[2].weights
    for name, mask in before.masks.items():
        assert after.masks[name].any()
        assert not (after.masks[name] & ~mask).any()
        assert torch.equal(after.tensors[name][~mask], before.tensors[name][~mask])


def test_weights_frozen_at_a_value_count_as_nonzero_but_not_as_trainable():
    chain = Chain(open_tiny_network(), create_small_task(), cache=MemoryCache())
    zero, trend, initial = (
        collect_tickets(chain, freeze=freeze)[-1].card.figures
        for freeze in ("zero", "trend", "initial")
    )
    assert zero.trainable == trend.trainable == initial.trainable == zero.nonzero
    assert zero.nonzero < trend.nonzero < initial.nonzero == initial.parameters


@pytest.mark.parametrize("rewind", [2, "end"])
def test_every_round_on_the_source_is_transferred_with_a_new_head(trainings, rewind):
    source = create_small_task("digits")
    tickets = collect_tickets(
        Chain(open_tiny_network(), create_small_task(), source), rewind=rewind, freeze="trend"
    )
    on_source, transfers = trainings[0::2], trainings[1::2]

    assert is_started_from(transfers[0], on_source[0].states[-1], exclude="fc.")
    for pruned, transfer in zip(on_source[1:], transfers[1:], strict=True):
        expected = pruned.states[-1] if rewind == "end" else on_source[0].states[2]
        assert is_started_from(transfer, expected, exclude="fc.")
        assert are_tensors_equal(transfer.start.masks, pruned.start.masks)
        for name, mask in pruned.start.masks.items():
            assert torch.equal(transfer.states[-1][name][~mask], pruned.states[-1][name][~mask])
    assert [len(t.start.tensors["fc.bias"]) for t in trainings] == [10, 5] * 3
    assert all(
        are_tensors_equal(t.weights.tensors, w.states[-1])
        for t, w in zip(tickets, transfers, strict=True)
    )
    assert all(ticket.card.figures.source_accuracy is not None for ticket in tickets)


def test_finetuning_the_head_still_trains_all_of_the_dense_baseline(trainings):
    collect_tickets(
        Chain(open_tiny_network(), create_small_task(), create_small_task("digits-0-4")),
        finetune="head",
    )
    is_body_trained = [not is_started_from(t, t.states[-1], exclude="fc.") for t in trainings[1::2]]
    assert is_body_trained == [True, False, False]


def test_finetuning_the_head_needs_source_data():
    with pytest.raises(lottery.InputError, match="finetune"):
        collect_tickets(Chain(open_tiny_network(), create_small_task()), finetune="head")


def test_a_ticket_as_starting_weights_keeps_its_mask_and_frozen_values(tmp_path, trainings):
    source_ticket = collect_tickets(
        Chain(open_tiny_network(), create_small_task("digits")), freeze="trend"
    )[-1]
    source_ticket.save(tmp_path / "ticket.safetensors")
    trainings.clear()

    network = lottery.open_network(weights=tmp_path / "ticket.safetensors")
    tickets = collect_tickets(Chain(network, create_small_task()), keep_ratio=0.1)

    assert (
        network.frozen_nonzero_count
        == source_ticket.card.figures.nonzero - source_ticket.card.figures.trainable
        > 0
    )
    assert is_started_from(trainings[0], source_ticket.weights.tensors, exclude="fc.")
    assert are_tensors_equal(tickets[0].weights.masks, source_ticket.weights.masks)
    assert [t.card.params["keep_ratio"] for t in tickets] == pytest.approx([0.25, 0.125, 0.1], 1e-3)
    for name, mask in source_ticket.weights.masks.items():
        assert torch.equal(
            tickets[-1].weights.tensors[name][~mask], source_ticket.weights.tensors[name][~mask]
        )


@pytest.mark.parametrize("split", ["val", "test"])
def test_held_out_labels_change_no_weight(split):
    original = create_small_task()
    relabelled = replace_split(original, split, labels=(original.data.splits[split].labels + 1) % 5)
    first, second = (
        collect_tickets(Chain(open_tiny_network(), t, device="cpu"), rewind=1)
        for t in (original, relabelled)
    )
    assert get_fingerprints(first) == get_fingerprints(second)
    assert [t.card.ticket for t in first] == [t.card.ticket for t in second]


def test_no_stage_is_trained_twice(trainings):
    cache = MemoryCache()

    def count_trainings(target=None, source=None, seed=0, **settings):
        trainings.clear()
        collect_tickets(
            Chain(
                open_tiny_network(), target or create_small_task(), source, cache=cache, rewinds=[2]
            ),
            seed,
            **settings,
        )
        return len(trainings)

    assert count_trainings() == 3
    assert count_trainings() == 0
    assert count_trainings(keep_ratio=0.125) == 1
    assert count_trainings(prune_rate=0.9, keep_ratio=0.5) == 0  # The same count by another rate.
    assert (
        count_trainings(rewind=2)
        == count_trainings(freeze="trend")
        == count_trainings(retrain_lr=0.01)
        == 2
    )
    assert count_trainings(seed=1) == count_trainings(create_small_task(momentum=0.5)) == 3
    assert (
        count_trainings(
            replace_split(
                create_small_task(),
                "train",
                images=255 - create_small_task().data.splits["train"].images,
            )
        )
        == 3
    )
    assert (
        count_trainings(create_small_task("digits-0-4"), source=create_small_task()) == 3
    )  # Only the transfers.


def test_another_code_version_misses_the_cache_and_keeps_the_ticket_name(monkeypatch):
    cache, names = MemoryCache(), set()

    def is_trained(version):
        monkeypatch.setattr("lottery.stages.cache.get_code_version", lambda: version)
        chain = Chain(open_tiny_network(), create_small_task(step_count=1), cache=cache)
        names.add(collect_tickets(chain, keep_ratio=1)[0].card.ticket)
        return chain.work.images > 0

    assert [is_trained(version) for version in "aaba"] == [True, False, True, False]
    assert len(names) == 1


@pytest.mark.parametrize("corrupt", [Path.unlink, lambda path: path.write_bytes(b"damaged")])
def test_a_deleted_or_corrupt_cache_entry_is_recomputed_with_the_same_result(tmp_path, corrupt):
    def run_chain():
        chain = Chain(
            open_tiny_network(),
            create_small_task(step_count=2),
            cache=lottery.DiskCache(tmp_path),
            device="cpu",
        )
        tickets = collect_tickets(chain, rewind=1, keep_ratio=0.5)
        return [ticket.to_bytes() for ticket in tickets], chain.work.images // BATCH_SIZE

    expected, steps = run_chain()
    reruns = []
    for path in list(tmp_path.glob("stages/*")):
        corrupt(path)
        reruns.append(run_chain())
    assert all(tickets == expected for tickets, _ in reruns)
    # Four scores, two sets of costs, θj, the dense training and the round.
    assert (steps, sorted(steps for _, steps in reruns)) == (4, [*[0] * 6, 1, 2, 2])


def test_two_workers_on_one_stage_both_continue_from_the_first_write():
    class SecondWriterCache(MemoryCache):
        """Misses on every read, and on a write returns the entry of an earlier writer."""

        def get(self, key):
            return None

        def put(self, key, content):
            return dict.get(self, key)

    cache = MemoryCache()
    first = collect_tickets(Chain(open_tiny_network(), create_small_task(), cache=cache), rewind=2)
    second = Chain(open_tiny_network(), create_small_task(), cache=SecondWriterCache(cache))
    train = second._trainer.target.train_stage
    second._trainer.target.train_stage = lambda start, seed, **options: train(
        start, seed + 1, **options
    )
    assert get_fingerprints(collect_tickets(second, rewind=2)) == get_fingerprints(first)


def test_the_cards_figures_match_the_saved_file(tmp_path):
    target = create_task(epochs=2)
    ticket = collect_tickets(Chain(open_tiny_network(), target), keep_ratio=0.5)[-1]
    ticket.save(tmp_path / "t.safetensors")
    model, test = lottery.load(tmp_path / "t.safetensors"), target.data.splits["test"]
    predicted = model(torch.tensor(test.images).permute(0, 3, 1, 2) / 255).argmax(1).numpy()
    assert ticket.card.figures.test_accuracy == (predicted == test.labels).mean() > 0.8
    assert ticket.card.figures.nonzero == sum(p.count_nonzero() for p in model.parameters())


def test_memory_does_not_grow_over_twenty_rounds():
    def count_tensor_bytes():
        gc.collect()
        return sum(o.nbytes for o in gc.get_objects() if type(o) is torch.Tensor and not o.is_meta)

    chain = Chain(open_tiny_network(), create_small_task(step_count=1))
    memory_usage = [
        (count_tensor_bytes(), psutil.Process().memory_info().rss)
        for result in chain.run(Settings(prune_rate=0.2, keep_ratio=0.8**20, rewind=1))
        if result.ticket.card.round in (3, 20)
    ]
    (tensors_early, process_early), (tensors_late, process_late) = memory_usage
    assert tensors_late <= tensors_early
    assert process_late - process_early < 20 * 2**20


def test_a_chain_runs_without_ray_optuna_or_the_search():
    code = """
import sys, lottery
task = lottery.Task(lottery.read_data("digits"), lottery.Recipe(epochs=0.1))
chain = lottery.Chain(lottery.open_network("resnet_tiny", "none"), task)
assert len(list(chain.run(lottery.Settings(keep_ratio=0.5)))) == 2
assert all(hasattr(lottery, name) for name in lottery.__all__)
print({"ray", "optuna", "search"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def run_with_controls(chain, controls, **settings):
    results = chain.run(Settings(**{"keep_ratio": 0.25} | settings), 0, controls)
    return {(r.ticket.card.round, r.ticket.card.control): r.ticket for r in results}


@pytest.mark.parametrize("source", [None, "digits-0-4"])
def test_controls_branch_from_their_rounds_and_change_no_later_round(source):
    chain = Chain(
        open_tiny_network(), create_small_task(), source and create_small_task(source), device="cpu"
    )
    tickets = run_with_controls(chain, ["random_mask", "scratch", "reinit"], rewind=1)
    control_keys = [(index, name) for index in (1, 2) for name in (None, "reinit", "random_mask")]
    assert list(tickets) == [(0, None), (0, "scratch"), *control_keys]
    assert len({ticket.card.ticket for ticket in tickets.values()}) == 8
    assert get_fingerprints(tickets[index, None] for index in range(3)) == get_fingerprints(
        collect_tickets(chain, rewind=1)
    )
    assert tickets[0, "scratch"].card.figures.source_accuracy is None


@pytest.mark.parametrize("rewind", [2, "end"])
def test_reinit_has_the_mask_and_the_zeros_but_none_of_the_weights(trainings, rewind):
    run_with_controls(
        Chain(open_tiny_network(), create_small_task()),
        ["reinit"],
        rewind=rewind,
        freeze="trend",
        keep_ratio=0.5,
    )
    dense, pruned, control = trainings
    assert are_tensors_equal(control.start.masks, pruned.start.masks)
    assert control.start.tensors["bn1.num_batches_tracked"] == 0
    for name in pruned.start.masks:
        start = control.start.tensors[name]
        assert torch.equal(start == 0, pruned.start.tensors[name] == 0)
        assert not any((start == state[name]).any() for state in dense.states)


@pytest.mark.parametrize(("rewind", "j"), [(2, 2), ("end", 5)])
def test_random_mask_has_each_layers_count_at_other_indices(trainings, rewind, j):
    run_with_controls(
        Chain(open_tiny_network(), create_small_task()), ["random_mask"], rewind=rewind
    )
    dense, *_, pruned, control = trainings
    assert is_started_from(control, dense.states[j])
    overlap_count = 0
    for name, mask in pruned.start.masks.items():
        assert control.start.masks[name].sum() == mask.sum()
        overlap_count += (control.start.masks[name] & mask).sum()
    assert overlap_count < 0.6 * pruned.start.kept_count


def test_controls_of_a_custom_module_start_from_random_weights(trainings):
    module = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 8), torch.nn.Flatten(), torch.nn.Linear(4, 5)
    )
    module.bare = torch.nn.Parameter(torch.rand(4))
    run_with_controls(
        Chain(lottery.open_network(module), create_small_task()),
        ["scratch", "reinit"],
        keep_ratio=0.5,
    )
    assert [torch.equal(t.start.tensors["bare"], module.bare) for t in trainings] == [1, 0, 1, 0]
    is_inherited = [(t.start.tensors["0.weight"] == module[0].weight).any() for t in trainings]
    assert is_inherited == [True, False, False, False]


def test_an_unknown_control_is_rejected():
    with pytest.raises(lottery.InputError, match="'shuffle' is not one of"):
        run_with_controls(Chain(open_tiny_network(), create_small_task()), ["shuffle"])


def test_a_stage_is_the_same_whether_its_data_is_a_source_or_a_target():
    network, cache = lottery.open_network("resnet_tiny", "none", "3x3", False), MemoryCache()
    settings = {"prune_rate": 1, "keep_ratio": 0.005}
    collect_tickets(
        Chain(
            network, create_small_task("digits-0-4"), create_small_task(), cache=cache, device="cpu"
        ),
        **settings,
    )
    warm, cold = (
        Chain(network, create_small_task(), cache=chain_cache, device="cpu")
        for chain_cache in (cache, None)
    )
    assert get_fingerprints(tickets := collect_tickets(warm, **settings)) == get_fingerprints(
        collect_tickets(cold, **settings)
    )
    assert warm.work.images == 0
    assert tickets[-1].card.figures.nonzero < tickets[-1].card.figures.trainable


def test_a_transfer_reinitializes_channels_that_were_dead_on_the_source(trainings):
    collect_tickets(
        Chain(open_tiny_network(), create_small_task(), create_small_task("digits-0-4")),
        prune_rate=1,
        keep_ratio=0.005,
    )
    start = trainings[-1].start.tensors
    scales = [name for name in start if ".bn" in name and name.endswith("weight")]
    assert all((start[n].abs() + start[n.replace("weight", "bias")].abs()).all() for n in scales)


def test_a_cpu_chain_seeds_no_gpu_and_restores_the_cpu_generator(monkeypatch):
    cuda_seeds = []
    for name in ("manual_seed", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, cuda_seeds.append)
    state = torch.get_rng_state()
    collect_tickets(Chain(open_tiny_network(), create_small_task(), device="cpu"), keep_ratio=0.5)
    assert cuda_seeds == []
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_chain_leaves_the_callers_cuda_random_state_unchanged(device):
    states = torch.cuda.get_rng_state_all()
    collect_tickets(Chain(open_tiny_network(), create_small_task(), device=device), keep_ratio=0.5)
    torch.testing.assert_close(torch.cuda.get_rng_state_all(), states, atol=0, rtol=0)


def test_dropout_depends_on_the_seed_and_not_on_the_callers_random_state():
    layers = torch.nn.Flatten(), torch.nn.Linear(192, 8), torch.nn.Dropout(), torch.nn.Linear(8, 5)
    network, fingerprints = lottery.open_network(torch.nn.Sequential(*layers)), []
    for caller_seed in (0, 1):
        torch.manual_seed(caller_seed)
        chain = Chain(network, create_small_task(), device="cpu")
        fingerprints.append(get_fingerprints(collect_tickets(chain, keep_ratio=1)))
    assert fingerprints[0] == fingerprints[1]
