import pytest

from benchmarks.harness import workload
from lottery.data import list_data
from search.spec.parsing import read_spec
from search.spec.schema import DEFAULT_SPACE
from tests.support.samples import create_image_directory, open_tiny_network


def test_both_sides_get_the_default_space_on_a_subset(tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "open_networks", lambda spec: {"tiny": open_tiny_network()})
    counts = {"train": 3, "val": 50, "test": 2}
    data = create_image_directory(
        tmp_path / "x", {f"{s}/{c}": n for s, n in counts.items() for c in "ab"}
    )
    subset = workload.copy_subset(data, tmp_path / "subset", {"train": 5, "val": 8, "test": 2})

    spec = read_spec(str(workload.write_spec(workload.build_spec(subset, []), tmp_path / "run")))

    assert all(spec.space[name] == DEFAULT_SPACE[name] for name in ("rewind", "freeze"))
    assert list_data(spec.target.data).split_sizes == {"train": 6, "val": 16, "test": 4}


def test_an_output_directory_with_other_files_is_refused(tmp_path, capsys):
    (tmp_path / "images").mkdir()
    with pytest.raises(SystemExit):
        workload.create_parser("").parse_args(["data", "--out", str(tmp_path)])
    assert "holds other files" in capsys.readouterr().err
