import csv
import io

from lottery import load
from tests.support.commands import invoke_lottery, read_front_rows
from tests.support.sample_search import TRIALS


def test_the_table_fits_in_80_columns(run):
    assert max(map(len, invoke_lottery("front", run).stdout.splitlines())) < 80


def test_all_lists_every_round_once_by_size(run):
    rows = read_front_rows(run, "--all")
    assert [row["nonzero"] for row in rows] == sorted(row["nonzero"] for row in rows)
    assert [row["trial"] for row in rows if row["round"] == 0] == [0]
    assert [row["round"] for row in rows if row["trial"] == 0] == [4, 3, 2, 1, 0]
    assert len({row["ticket"] for row in rows}) == len(rows) > TRIALS
    assert rows[0].keys() >= {
        *("ticket", "file", "on_front", "trial", "round", "replicate", "control", "params"),
        *("val_accuracy", "val_balanced_accuracy", "test_accuracy", "test_balanced_accuracy"),
        *("test_interval", "source_accuracy", "nonzero", "trainable", "parameters", "macs"),
    }


def test_the_front_and_the_baseline_are_listed_with_their_ticket_files(run):
    rows, all_rows = read_front_rows(run), read_front_rows(run, "--all")
    assert rows == [row for row in all_rows if row["on_front"] or row["round"] == 0]
    files = {run / row["file"] for row in all_rows if row["file"]}
    assert files == set((run / "tickets").iterdir())
    for row in rows:
        parameters = load(run / row["file"]).parameters()
        assert sum(parameter.count_nonzero() for parameter in parameters) == row["nonzero"]


def test_csv_has_the_same_values_as_json(run):
    output = invoke_lottery("front", run, "--csv").stdout
    assert output == (run / "front.csv").read_text()
    rows = csv.DictReader(io.StringIO(output))
    assert [(row["ticket"], float(row["keep_ratio"]), float(row["test_low"])) for row in rows] == [
        (row["ticket"], row["params"]["keep_ratio"], row["test_interval"][0])
        for row in read_front_rows(run)
    ]
