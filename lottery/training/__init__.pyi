from .hardware import diagnose_gpu as diagnose_gpu
from .recipe import Recipe as Recipe
from .step_timings import StepTimings as StepTimings
from .trainer import Curve as Curve
from .trainer import Task as Task
from .work import TrainingWork as TrainingWork
