import time
from unittest.mock import Mock

import pytest
import torch

import lottery
from lottery.pruning.head import prune_head
from lottery.training import trainer as trainer_module
from lottery.training.step import TrainingStep
from lottery.training.trainer import Trainer
from tests.lottery.tasks import create_small_task
from tests.support.samples import (
    are_tensors_equal,
    collect_tickets,
    create_image_directory,
    create_task,
    open_tiny_network,
    train_digits_ticket,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_non_finite_loss_raises_diverged():
    trainer = Trainer(open_tiny_network().architecture, create_task(lr=1e30))
    with pytest.raises(lottery.Diverged, match="learning rate"):
        trainer.train_stage(open_tiny_network().architecture.create_initial_weights(5, 0), 0)


@pytest.mark.parametrize("batch", [128, 4])
def test_training_works_with_a_partial_batch_or_a_remainder_of_one(tmp_path, batch):
    counts = {"train/a": 3, "train/b": 2, "val/a": 1, "test/a": 1}
    data = lottery.read_data(create_image_directory(tmp_path, counts))
    recipe = lottery.Recipe(epochs=10, batch=batch)
    trainer = Trainer(open_tiny_network().architecture, lottery.Task(data, recipe))
    curve = trainer.train_stage(
        open_tiny_network().architecture.create_initial_weights(2, 0), 0
    ).curve
    assert curve[-1][1] < curve[0][1]


def test_quarter_turns_need_square_images():
    with pytest.raises(lottery.InputError, match=r"turns.*8×6"):
        lottery.Task(lottery.read_data("digits", (8, 6)), lottery.Recipe(turns=True))


def test_a_class_with_a_fiftieth_of_anothers_images_is_learned(tmp_path):
    counts = {"train/a": 150, "train/b": 3, "val/a": 9, "val/b": 9, "test/a": 1, "test/b": 1}
    data = lottery.read_data(create_image_directory(tmp_path, counts))
    chain = lottery.Chain(
        open_tiny_network(), lottery.Task(data, lottery.Recipe(epochs=4, batch=32))
    )
    assert collect_tickets(chain, keep_ratio=0.5)[-1].card.figures.val_least_recall > 0.8


def list_changed_tensors(initial, **recipe):
    trainer = Trainer(open_tiny_network().architecture, create_small_task(**recipe))
    trained = trainer.train_stage(initial, 0).weights.tensors
    return [key for key, tensor in initial.tensors.items() if not torch.equal(tensor, trained[key])]


@pytest.mark.parametrize("freeze_norm", [False, True])
def test_freeze_norm_keeps_the_running_statistics_and_trains_the_affine_parameters(freeze_norm):
    initial = open_tiny_network().architecture.create_initial_weights(5, 0)
    changed = list_changed_tensors(initial, freeze_norm=freeze_norm)
    assert any("running_" in key for key in changed) is not freeze_norm
    assert {"bn1.weight", "bn1.bias"} <= set(changed)


def test_cropping_changes_the_inputs_of_training():
    architecture = open_tiny_network().architecture
    initial = architecture.create_initial_weights(5, 0)
    trainers = (Trainer(architecture, create_small_task(step_count=1, crop=c)) for c in (1, 0.3))
    whole, cropped = (trainer.train_stage(initial, 0).curve for trainer in trainers)
    assert whole != cropped


def test_refitting_the_head_raises_the_score_and_changes_no_mask_or_other_weight():
    ticket = train_digits_ticket()
    trainer = Trainer(ticket.architecture, create_task())
    counts = {"fc.weight": 16}
    pruned = prune_head(ticket.weights, counts)
    refitted = trainer.refit_head(pruned)
    assert are_tensors_equal(refitted.masks, pruned.masks)
    assert not refitted.tensors["fc.weight"][~pruned.masks["fc.weight"]].any()
    changed = {k for k, v in pruned.tensors.items() if not v.equal(refitted.tensors[k])}
    assert changed == {"fc.weight", "fc.bias"}
    before, after = (trainer.score_split(w, "train").accuracy for w in (pruned, refitted))
    assert after > before


@pytest.mark.parametrize(
    "error_type", [torch.OutOfMemoryError, torch.AcceleratorError, RuntimeError]
)
def test_a_step_that_does_not_fit_is_split_into_micro_batches(error_type, monkeypatch):
    counts = []

    def create_step(*arguments, micro_batch_count, **options):
        counts.append(micro_batch_count)
        if micro_batch_count < 4:
            raise error_type("allocation failed")
        return TrainingStep(*arguments, micro_batch_count=micro_batch_count, **options)

    monkeypatch.setattr(trainer_module, "TrainingStep", create_step)
    trainer = Trainer(open_tiny_network().architecture, create_small_task())
    assert trainer.train_stage(trainer.create_initial_weights(0), 0).curve
    assert counts == [1, 2, 4]


def test_an_error_that_micro_batches_do_not_remedy_leaves_later_stages_unsplit(monkeypatch):
    create_step = Mock(side_effect=RuntimeError("unsupported operator"))
    monkeypatch.setattr(trainer_module, "TrainingStep", create_step)
    trainer = Trainer(open_tiny_network().architecture, create_small_task())
    for _ in range(2):
        create_step.reset_mock()
        with pytest.raises(RuntimeError, match="unsupported operator"):
            trainer.train_stage(trainer.create_initial_weights(0), 0)
        assert [call.kwargs["micro_batch_count"] for call in create_step.mock_calls][:2] == [1, 2]


@needs_gpu
def test_a_batch_that_exceeds_the_gpu_share_trains():
    data = lottery.read_data("digits", 128)
    trainer = Trainer(
        lottery.open_network("resnet50", "none").architecture,
        lottery.Task(data, lottery.Recipe(epochs=0.3, batch=256)),
    )
    total_bytes = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(2e9 / total_bytes)
    try:
        assert trainer.train_stage(trainer.create_initial_weights(0), 0).curve
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer._micro_batch_count > 1


@needs_gpu
def test_stages_train_uncompiled_until_the_background_compilation_ends():
    trainer = Trainer(open_tiny_network().architecture, create_task(), compile=True)
    start, deadline, curves = trainer.create_initial_weights(0), time.monotonic() + 240, []
    while not trainer.is_compiled and time.monotonic() < deadline:
        curves.append(trainer.train_stage(start, 0).curve)
        time.sleep(1)
    assert trainer.is_compiled and len(curves) > 1
    assert curves[-1][-1][1] == pytest.approx(curves[0][-1][1], rel=0.2)
