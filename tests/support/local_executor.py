"""An executor that runs real chains sequentially in the calling process, without Ray."""

from lottery.storage import DiskCache
from lottery.training import StepTimings, TrainingWork
from search.execution.chain_runner import ChainRunner
from search.execution.events import TrialEnded


class LocalExecutor:
    slot_count, has_gpus = 1, False

    def measure_timings(self, architecture, shape, recipe, settings, get_seconds_left):
        """Return constants, so that a fitted schedule does not depend on the machine's load."""
        return StepTimings(train=1e-3, score=3e-4, stage=0.05)

    def run_trials(self, job, coordinator):
        runner, recorded_work = ChainRunner(job, DiskCache(), "cpu", lambda: None), TrainingWork()
        while not coordinator.is_out_of_time and (trial := coordinator.queue.take_trial()):
            coordinator.record_trial_start(trial.number)
            for event in runner.run_trial(trial.number, trial.params):
                coordinator.record_work(work := runner.work - recorded_work)
                recorded_work += work
                if isinstance(event, TrialEnded):
                    coordinator.record_trial_end(trial.number, event.error)
                elif not coordinator.record_round(event) or coordinator.is_out_of_time:
                    break
                else:
                    coordinator.callbacks.on_heartbeat([trial.number], self.slot_count)
