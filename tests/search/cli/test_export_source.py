import json
import shutil

import pytest

from lottery import InputError, Request, read_card
from lottery.int8.footprint import compute_footprint
from search.analysis.selection import TicketSelector
from search.cli.export_source import export_from_source
from search.runs.run import Run


def test_the_selector_chooses_the_exported_ticket(run, tmp_path):
    def export_ticket_id(source, **options):
        request = Request(tmp_path / "t.safetensors")
        export_from_source(source, request, TicketSelector.from_options(**options), None, print)
        return read_card(request.out).ticket

    smallest, *_, dense = Run(run).rows()
    assert export_ticket_id(run, within=100) == smallest["ticket"]
    assert export_ticket_id(run, max_nonzero=smallest["nonzero"]) == smallest["ticket"]
    assert export_ticket_id(run, ticket=dense["ticket"]) == dense["ticket"]
    assert export_ticket_id(run / smallest["file"]) == smallest["ticket"]


def test_a_run_with_missing_data_is_measured_only_if_data_is_given(run, workspace, tmp_path):
    copy, messages = shutil.copytree(run, tmp_path / "run"), []
    manifest = json.loads((copy / "run.json").read_text())
    manifest["spec"]["target"]["data"] = str(tmp_path / "missing")
    (copy / "run.json").write_text(json.dumps(manifest))

    def export_file(name, data=None, **options):
        request = Request(tmp_path / name, **options)
        return export_from_source(copy, request, TicketSelector(), data, messages.append)[0]

    assert export_file("t.onnx").test is None
    with pytest.raises(InputError, match=r"missing does not exist.*--data"):
        export_file("t.onnx", int8=True)
    report = export_file("t.onnx", str(workspace / "leaves"))
    assert report.test.accuracy == report.card.figures.test_accuracy
    assert not messages


@pytest.mark.parametrize("name", [".", "tickets/a9a25fbe6548.safetensors"])
def test_limits_apply_to_a_run_and_to_a_ticket_file_of_format_1(name, tmp_path, pytestconfig):
    stored = pytestconfig.rootpath / "tests/lottery/data/format1/stored/run"
    run, request = shutil.copytree(stored, tmp_path / "run"), Request(tmp_path / "t.safetensors")
    ram_bytes = compute_footprint(Run(run).ticket().model(), (12, 12)).ram_bytes

    def export_ticket(**options):
        export_from_source(run / name, request, TicketSelector.from_options(**options), None, print)

    with pytest.raises(InputError, match=f"{ram_bytes:,}, which is 7 more"):
        export_ticket(max_ram=ram_bytes - 7)
    assert not request.out.exists()
    export_ticket(max_ram=ram_bytes, max_flash="1MB")
    assert read_card(request.out).ticket == "a9a25fbe6548"
