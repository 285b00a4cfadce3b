import pytest

from search.analysis import tables
from search.analysis.replicates import group_replicates
from search.reporting import plots
from search.spec.objective import Objective
from tests.support.samples import create_params, create_point


def create_round(ticket, score, trial=0, round=1, freeze="zero", **fields):
    params = create_params(freeze=freeze, keep_ratio=0.5**round)
    return create_point(ticket, score, trial=trial, round=round, params=params, **fields)


POINTS = [
    create_round("a", 0.9, round=0),
    create_round("b", 0.7, round=0, replicate=1),
    create_round("c", 0.5, trial=1, freeze="trend"),
    create_round("d", 0.8),
    create_round("e", 0.2, control="reinit"),
    create_round("f", 0.6, replicate=1),
    create_round("g", 0.4, round=2),
]


def test_groups_have_the_mean_and_standard_deviation_of_their_replicates():
    summaries = [
        (
            group.label,
            group.row["round"],
            group.row["replicates"],
            group.get_mean_and_std("val_accuracy"),
        )
        for group in group_replicates(POINTS)
    ]
    assert summaries == [
        ("baseline", 0, 2, pytest.approx((0.8, 0.02**0.5))),
        ("freeze=zero", 1, 2, pytest.approx((0.7, 0.02**0.5))),
        ("freeze=zero", 2, 1, (0.4, None)),
        ("freeze=zero reinit", 1, 1, (0.2, None)),
        ("freeze=trend", 1, 1, (0.5, None)),
    ]


def test_the_baseline_belongs_to_no_setting():
    baseline, first, *_ = (group.row["params"] for group in group_replicates(POINTS))
    assert (baseline["freeze"], baseline["keep_ratio"], first["freeze"]) == (None, 1, "zero")


def test_the_table_names_each_setting_once():
    lines = tables.format_means_table(group_replicates(POINTS), Objective())
    assert lines.count("freeze=zero") == 1
    assert lines[lines.index("freeze=zero") + 1].split()[:8] == [
        *("1", "50.00%", "2", "100", "100", "70.00", "±", "14.14")
    ]


@pytest.mark.parametrize(
    ("metric", "expected"), [("balanced_accuracy", "50.00"), ("accuracy", "99.00")]
)
def test_the_test_column_of_the_table_is_the_metric_of_the_objective(metric, expected):
    point = create_round("a", 0.5, test_accuracy=0.99, test_balanced_accuracy=0.5)
    lines = tables.format_means_table(group_replicates([point]), Objective(metric=metric))
    assert lines[2].split()[-1] == expected


@pytest.mark.parametrize("count", [1, len(POINTS)])
def test_the_plot_is_drawn_from_the_first_point_on(count):
    assert plots.plot_means(group_replicates(POINTS[:count]), Objective()).startswith(b"\x89PNG")


def test_a_setting_that_a_stored_point_lacks_has_its_default():
    old_params = {k: v for k, v in create_params(keep_ratio=0.5).items() if k != "freeze"}
    points = [create_point("old", params=old_params), create_round("new", 0.5, freeze="trend")]
    groups = group_replicates(points)
    assert [group.label for group in groups] == ["freeze=zero", "freeze=trend"]
    assert tables.format_csv([group.row for group in groups]).endswith(",trend\n")
