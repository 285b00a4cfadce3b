import errno
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch

import lottery
from lottery.export import EXPORT_FORMATS, exporter
from lottery.export.c import requirements
from lottery.tickets.card import METADATA_KEY
from tests.support.compilers import STORED_TICKET
from tests.support.samples import (
    are_tensors_equal,
    create_image,
    create_untrained_ticket,
    read_digits,
    train_digits_ticket,
)

WEIGHTS_ORIGIN = {"weights_tag": "network.tag_in1k", "weights_license": "apache-2.0"}


def export_to(out, ticket=None, data=None, **options):
    return lottery.export_ticket(
        ticket or train_digits_ticket(), lottery.Request(out, **options), data
    )


@pytest.fixture(scope="module")
def resnet_ticket():
    return create_untrained_ticket("resnet18", (64, 64), 0.002)


@pytest.mark.parametrize("suffix", EXPORT_FORMATS)
def test_each_format_has_the_tickets_accuracy_and_no_local_path(suffix, tmp_path):
    report = export_to(tmp_path / "new" / f"digits{suffix}", data=read_digits())
    assert report.test.accuracy == train_digits_ticket().card.figures.test_accuracy > 0.8
    assert report.difference < 1e-4
    assert report.files == sorted((tmp_path / "new").iterdir())
    assert report.own.macs < report.dense.macs / 3
    for content in map(Path.read_bytes, report.files):
        for directory in (tmp_path, sys.prefix, Path(lottery.__file__).parent, "site-packages"):
            assert str(directory).encode() not in content


def test_a_safetensors_export_keeps_the_card_and_the_masks(tmp_path):
    export_to(tmp_path / "t.safetensors")
    loaded = lottery.Ticket.read(tmp_path / "t.safetensors")
    assert loaded.card == train_digits_ticket().card
    assert are_tensors_equal(loaded.weights.masks, train_digits_ticket().weights.masks)


def test_a_sparse_onnx_file_is_small_and_runs_any_batch_size_in_the_stock_runtime(
    resnet_ticket, tmp_path
):
    path = tmp_path / "resnet.onnx"
    report = export_to(path, resnet_ticket)
    assert path.stat().st_size == report.own.bytes < report.dense.bytes / 200
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["classes"]), json.loads(metadata["size"])) == (
        list("56789"),
        [64, 64],
    )
    for count in (1, 3):
        images = torch.rand(count, 3, 64, 64)
        (logits,) = session.run(["logits"], {"image": images.numpy()})
        np.testing.assert_allclose(logits, resnet_ticket.model()(images).detach(), atol=1e-3)


def test_plain_onnx_has_nothing_to_unpack(tmp_path):
    export_to(tmp_path / "t.onnx", plain=True)
    assert "ScatterND" not in {node.op_type for node in onnx.load(tmp_path / "t.onnx").graph.node}


def test_a_plain_state_dict_loads_strictly_in_timm_and_has_a_checksum(resnet_ticket, tmp_path):
    export_to(tmp_path / "t.safetensors", resnet_ticket, plain=True)
    model = timm.create_model("resnet18", num_classes=5)
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "t.safetensors"), strict=True)
    assert are_tensors_equal(model.state_dict(), resnet_ticket.weights.tensors)
    with (tmp_path / "t.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"1234")
    with pytest.raises(lottery.InputError, match="checksum"):
        lottery.open_network("resnet18", tmp_path / "t.safetensors")
    with pytest.raises(lottery.InputError, match="lacks resnet_tiny"):
        export_to(tmp_path / "tiny.safetensors", plain=True)


def test_int8_carries_its_own_accuracy_and_sees_training_images_only(tmp_path):
    report = export_to(tmp_path / "a.onnx", data=read_digits(), int8=True, accept_loss=True)
    classifier = lottery.open_classifier(tmp_path / "a.onnx")
    figures = classifier.card.figures
    assert figures.test_accuracy == report.test.accuracy > 0.8
    assert figures.val_accuracy == classifier.score_split(read_digits().splits["val"]).accuracy

    inverted = {n: replace(s, images=255 - s.images) for n, s in read_digits().splits.items()}
    altered_data = replace(
        read_digits(), splits=inverted | {"train": read_digits().splits["train"]}
    )
    export_to(tmp_path / "b.onnx", data=altered_data, int8=True, accept_loss=True)
    first, second = (onnx.load(tmp_path / name).graph for name in ("a.onnx", "b.onnx"))
    assert first == second
    assert "DequantizeLinear" in {node.op_type for node in first.node}


def test_int8_refuses_a_loss_of_more_than_a_point_and_needs_data(tmp_path):
    train = read_digits().splits["train"]
    black_data = replace(
        read_digits(),
        splits=read_digits().splits | {"train": replace(train, images=0 * train.images)},
    )
    with pytest.raises(lottery.InputError, match=r"loses \d+\.\d+ points.*--accept-loss"):
        export_to(tmp_path / "t.onnx", data=black_data, int8=True)
    with pytest.raises(lottery.InputError, match="--data"):
        export_to(tmp_path / "t.onnx", int8=True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("error", [0.01, np.nan])
def test_an_export_that_disagrees_with_pytorch_leaves_the_old_file(error, tmp_path, monkeypatch):
    def build_faulty_export(*arguments):
        built = build_export(*arguments)
        return replace(built, forward=lambda images: built.forward(images) + error)

    build_export, path = exporter.build_export, tmp_path / "t.safetensors"
    monkeypatch.setattr(exporter, "build_export", build_faulty_export)
    shutil.copy(STORED_TICKET, path)
    with pytest.raises(lottery.ExportFailed, match="differ from PyTorch's"):
        export_to(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [STORED_TICKET.read_bytes()]


def test_c_replaces_only_its_own_files(tmp_path):
    for name in ("model.c", "model.h"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(lottery.InputError, match=f"{name} exists"):
            export_to(tmp_path / "model.c")
        (tmp_path / name).write_bytes(b"/* Written by lottery-search: an earlier ticket. */")
    export_to(tmp_path / "model.c")
    assert "void model_predict(const float *image" in (tmp_path / "model.h").read_text()


def test_c_that_cannot_be_built_or_named_is_refused_with_the_cause(tmp_path, monkeypatch):
    with pytest.raises(lottery.InputError, match="would name C functions"):
        export_to(tmp_path / 'a"b.c')
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(lottery.InputError, match="CC is no-such-compiler"):
        export_to(tmp_path / "model.c")
    monkeypatch.setenv("CC", "false")
    with pytest.raises(lottery.ExportFailed, match="false could not build"):
        export_to(tmp_path / "model.c")
    monkeypatch.setattr(requirements, "MAX_NONZERO", 100)
    with pytest.raises(lottery.InputError, match="takes up to 100"):
        export_to(tmp_path / "model.c")
    assert not any(tmp_path.iterdir())


def test_a_network_that_onnx_cannot_hold_is_refused_before_it_is_traced(tmp_path, monkeypatch):
    monkeypatch.setitem(
        EXPORT_FORMATS, ".onnx", replace(EXPORT_FORMATS[".onnx"], max_parameters=100)
    )
    with pytest.raises(lottery.InputError, match=r"Export to \.safetensors"):
        export_to(tmp_path / "model.onnx")


@pytest.mark.parametrize("suffix", EXPORT_FORMATS)
def test_a_foreign_file_is_not_replaced_even_through_a_link(suffix, tmp_path):
    create_image(0).save(tmp_path / "leaf.png")
    (tmp_path / f"link{suffix}").symlink_to("leaf.png")
    (tmp_path / f"own{suffix}").write_text("my own model")
    for stem in ("link", "own"):
        with pytest.raises(lottery.InputError, match=f"--out .*{stem}.* not an earlier output"):
            lottery.Request(tmp_path / f"{stem}{suffix}")


def test_a_foreign_file_that_appears_during_the_export_is_not_replaced(tmp_path):
    request = lottery.Request(tmp_path / "t.safetensors")
    request.out.write_text("mine")
    with pytest.raises(lottery.InputError, match="not an earlier output"):
        lottery.export_ticket(train_digits_ticket(), request)
    assert request.out.read_text() == "mine"


def test_exports_without_a_checksum_are_recognised_and_replaced(tmp_path):
    card = train_digits_ticket().card
    model = onnx.ModelProto()
    onnx.helper.set_model_props(model, {METADATA_KEY: card.model_dump_json()})
    onnx.save(model, tmp_path / "old.onnx")
    shutil.copy(STORED_TICKET, tmp_path / "old.safetensors")
    plain_path = tmp_path / "plain.safetensors"
    safetensors.torch.save_file({"weight": torch.ones(1)}, plain_path, card.usage_metadata)
    for path in list(tmp_path.iterdir()):
        export_to(path)
        assert lottery.open_classifier(path).card == card


def test_a_link_to_a_c_file_updates_its_target_and_the_header_in_both_directories(tmp_path):
    (tmp_path / "firmware").mkdir()
    for name in ("net.c", "net.h"):
        (tmp_path / "firmware" / name).write_text("/* Written by lottery-search: old. */")
    (tmp_path / "current.c").symlink_to("firmware/net.c")
    export_to(tmp_path / "current.c")
    assert (tmp_path / "current.c").is_symlink()
    assert '#include "net.h"' in (tmp_path / "firmware/net.c").read_text()
    assert "void net_predict(" in (tmp_path / "firmware/net.h").read_text()
    assert (tmp_path / "net.h").read_text() == (tmp_path / "firmware/net.h").read_text()


def test_a_disk_that_fills_after_the_header_leaves_the_old_pair(tmp_path, monkeypatch):
    def fail_second_sync(descriptor):
        synced.append(descriptor)
        if len(synced) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    old_files = dict.fromkeys(("model.c", "model.h"), "/* Written by lottery-search: old. */")
    for name, text in old_files.items():
        (tmp_path / name).write_text(text)
    synced = []
    monkeypatch.setattr(os, "fsync", fail_second_sync)
    with pytest.raises(OSError, match="No file was replaced"):
        export_to(tmp_path / "model.c")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == old_files


@pytest.fixture(scope="module")
def truncated_ticket():
    ticket = create_untrained_ticket("mobilenetv3_small_050", (32, 32), 0.3, depth_ratio=0.2)
    return add_weights_origin(ticket)


def add_weights_origin(ticket):
    return replace(ticket, card=ticket.card.model_copy(update=WEIGHTS_ORIGIN))


def test_a_truncated_network_exports_to_onnx_with_its_license(truncated_ticket, tmp_path):
    assert export_to(tmp_path / "t.onnx", truncated_ticket).difference < 1e-4
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "t.onnx").metadata_props}
    assert metadata.items() >= WEIGHTS_ORIGIN.items()


def test_a_truncated_network_exports_to_c_with_its_license(truncated_ticket, tmp_path):
    assert export_to(tmp_path / "t.c", truncated_ticket).difference < 1e-4
    assert "from network.tag_in1k (license apache-2.0)" in (tmp_path / "t.h").read_text()


def test_a_truncated_network_has_no_plain_state_dict(truncated_ticket, tmp_path):
    with pytest.raises(lottery.InputError, match=r"--plain .* depth_ratio 0\.2"):
        export_to(tmp_path / "t.safetensors", truncated_ticket, plain=True)
    assert not any(tmp_path.iterdir())


def test_a_plain_state_dict_has_the_license_of_its_pretrained_weights(tmp_path):
    ticket = add_weights_origin(create_untrained_ticket("test_resnet", (16, 16), 1))
    export_to(tmp_path / "t.safetensors", ticket, plain=True)
    with safetensors.safe_open(tmp_path / "t.safetensors", "numpy") as file:
        assert file.metadata().items() >= WEIGHTS_ORIGIN.items()
