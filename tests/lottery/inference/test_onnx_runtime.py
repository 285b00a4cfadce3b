import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import lottery
from lottery.storage.checksums import CHECKSUM_KEY, CHECKSUM_WAIVER
from lottery.tickets.card import METADATA_KEY
from tests.support.samples import train_digits_ticket


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "t.onnx"
    lottery.export_ticket(train_digits_ticket(), lottery.Request(path))
    return path.read_bytes()


def create_editor(change):
    """Return a function that applies `change` to an ONNX file and waives its checksum."""

    def corrupt(content):
        model = onnx.load_from_string(content)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, metadata | {CHECKSUM_KEY: CHECKSUM_WAIVER})
        change(model)
        return model.SerializeToString()

    return corrupt


def create_card_editor(checksum=CHECKSUM_WAIVER, **fields):
    def set_card(model):
        card = json.dumps(train_digits_ticket().card.model_dump() | fields)
        metadata = {METADATA_KEY: card} | ({CHECKSUM_KEY: checksum} if checksum else {})
        onnx.helper.set_model_props(model, metadata)

    return create_editor(set_card)


def enlarge_unpacked_tensor(model):
    (name, *_) = (node.input[0] for node in model.graph.node if node.op_type == "ConstantOfShape")
    (size,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    size.CopyFrom(numpy_helper.from_array(np.array([2**40]), name))


def refer_to_external_data(model):
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "other.bin")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "not a ticket"),
        (lambda content: content[:-9], "truncated"),
        (lambda content: content[: len(content) // 2], "truncated"),
        (
            lambda content: train_digits_ticket().to_bytes(),
            "not from `lottery export`|not a ticket",
        ),
        (create_editor(lambda model: model.ClearField("metadata_props")), "not a ticket"),
        (create_card_editor(checksum=None), "has no checksum"),
        (create_card_editor(format=99), "format 99.*Upgrade"),
        (create_card_editor(classes=["a", "b"]), "logit for each class"),
        (create_card_editor(size=[9, 9]), "damaged"),
        (create_editor(enlarge_unpacked_tensor), "would unpack to more"),
        (create_editor(refer_to_external_data), "refers to other files"),
    ],
)
def test_an_invalid_onnx_file_is_rejected_with_the_cause(content, corrupt, message, tmp_path):
    (tmp_path / "t.onnx").write_bytes(corrupt(content))
    with pytest.raises(lottery.InputError, match=message):
        lottery.open_classifier(tmp_path / "t.onnx")


def test_zeroed_bytes_anywhere_in_an_onnx_file_give_a_checksum_error(content, tmp_path):
    for start in [*range(0, len(content) - 4096, 499), len(content) - 4096]:
        (tmp_path / "t.onnx").write_bytes(content[:start] + bytes(4096) + content[start + 4096 :])
        with pytest.raises(lottery.InputError, match="checksum"):
            lottery.open_classifier(tmp_path / "t.onnx")


def test_a_changed_class_name_in_an_onnx_file_gives_a_checksum_error(content, tmp_path):
    (tmp_path / "t.onnx").write_bytes(content.replace(b'["5",', b'["4",'))
    with pytest.raises(lottery.InputError, match="does not match its SHA-256 checksum"):
        lottery.open_classifier(tmp_path / "t.onnx")


def test_an_edited_onnx_file_runs_in_the_stock_runtime_and_opens_with_a_waiver(content, tmp_path):
    model, path = onnx.load_from_string(content), tmp_path / "t.onnx"
    model.doc_string = "Edited for the greenhouse."
    onnx.save(model, path)
    images = np.ones((1, 3, 8, 8), np.float32)
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"image": images})
    with pytest.raises(lottery.InputError, match=f'"{CHECKSUM_KEY}" to "{CHECKSUM_WAIVER}"'):
        lottery.open_classifier(path)
    path.write_bytes(create_editor(lambda model: None)(path.read_bytes()))
    np.testing.assert_allclose(lottery.open_classifier(path).forward(images), logits, atol=1e-5)
