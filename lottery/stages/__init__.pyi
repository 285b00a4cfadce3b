from .evaluation import TrainedRound as TrainedRound
from .smallest_network import estimate_smallest_costs as estimate_smallest_costs
from .timing import measure_step_timings as measure_step_timings
