import io

import pytest
from PIL import Image

from search.analysis.points import TicketDetails
from search.reporting import plots
from search.spec.objective import Objective
from tests.support.samples import create_point

pytestmark = pytest.mark.filterwarnings("error")


def read_size(png):
    return Image.open(io.BytesIO(png)).size


def test_a_single_point_and_no_effects_are_plotted_without_warnings():
    assert read_size(plots.plot_front([create_point(score=1, round=0)], Objective())) == (800, 520)
    assert read_size(plots.plot_effects({}, Objective())) == (800, 270)


@pytest.mark.parametrize("names", [["$a^{$ \\x", "健康\n" * 40], list(map(str, range(500)))])
def test_markup_in_names_and_many_rows_give_plots_of_bounded_height(names):
    layers = {name: (index % 2, 10**7) for index, name in enumerate(names)}
    details = TicketDetails(layers=layers, confusion=[(0, 1, 3)])
    assert read_size(plots.plot_confusion(details, names, "a"))[1] < 1400
    assert read_size(plots.plot_layer_density(details, "a"))[1] < 1400
