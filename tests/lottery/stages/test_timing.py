from lottery.stages import measure_step_timings
from tests.support.samples import open_tiny_network


def test_each_part_of_a_stage_is_timed():
    timings = measure_step_timings(open_tiny_network().architecture, (8, 8), 4, seconds=0.05)
    assert min(timings.train, timings.score, timings.stage, timings.get_relative_time(0.01)) > 0
    assert timings.get_relative_time(1) == 1
