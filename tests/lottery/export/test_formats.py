import subprocess
import sys
from dataclasses import replace

import pytest

import lottery
from lottery.export import EXPORT_FORMATS, describe_suffixes
from lottery.export.formats import ExportFormat
from lottery.export.safetensors import build_safetensors
from tests.support.compilers import STORED_TICKET


def build_with_labels(inputs):
    built = build_safetensors(inputs)
    labels = "\n".join(inputs.ticket.card.classes).encode()
    return replace(built, files={".weights": built.files[".safetensors"], ".labels": labels})


def test_one_registry_entry_adds_a_format_to_validation_help_and_export(tmp_path, monkeypatch):
    with pytest.raises(lottery.InputError, match=r"ends in \.safetensors, \.onnx or \.c\."):
        lottery.Request(tmp_path / "t.weights")
    entry = ExportFormat(
        suffix=".weights",
        builder=f"{__name__}:build_with_labels",
        signature=b"lottery",
        companion_suffixes=(".labels",),
    )
    monkeypatch.setitem(EXPORT_FORMATS, entry.suffix, entry)
    assert describe_suffixes().endswith(".c or .weights")
    ticket = lottery.Ticket.read(STORED_TICKET)
    report = lottery.export_ticket(ticket, lottery.Request(tmp_path / "t.weights"))
    assert report.files == [tmp_path / "t.labels", tmp_path / "t.weights"]
    assert (tmp_path / "t.labels").read_text().split() == ticket.card.classes


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("t.safetensors", {"int8": True}, r"--int8 is for \.onnx or \.c files"),
        ("t.c", {"plain": True}, r"--plain is for \.safetensors or \.onnx files"),
        ("t.onnx", {"accept_loss": True}, "--accept-loss requires --int8"),
    ],
)
def test_an_option_that_the_format_does_not_support_is_rejected(name, options, message, tmp_path):
    with pytest.raises(lottery.InputError, match=message):
        lottery.Request(tmp_path / name, **options)


def test_validating_a_request_in_any_format_imports_no_torch(tmp_path):
    code = """
import sys
from pathlib import Path
import lottery
from lottery.export import EXPORT_FORMATS
for suffix in EXPORT_FORMATS:
    request = lottery.Request(Path(sys.argv[1], f"model{suffix}"))
    request.validate_ticket(lottery.read_card(sys.argv[2]))
print("torch" in sys.modules)
"""
    command = [sys.executable, "-c", code, tmp_path, STORED_TICKET]
    assert subprocess.check_output(command, text=True) == "False\n"
