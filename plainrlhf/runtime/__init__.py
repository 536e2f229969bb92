"""What surrounds a training loop: the run folder, the order of the batches, the log, and saving and resuming.

The script owns the loop, and each call does what its name says:

    with run.stoppable():                    # Ctrl-C and SIGTERM wait for the step's end
        for step, rows in run.batches():     # after the checkpoint, if there is one
            run.seed(step)
            ...
            run.log(metrics)                 # adds to this step's line
            run.report()                     # writes the line
            if run.save_due(step):
                run.save()
            if run.stop_requested():
                run.save_and_exit()
    run.finish()                             # the final model

docs/modify.md explains every call, and docs/runs.md what is promised.

compare.py reads run folders with `model_in`, `metrics_of` and `past_runs`, and writes to a `ReportFolder`.
"""

from plainrlhf.runtime._batches import Batches
from plainrlhf.runtime._flags import Flags
from plainrlhf.runtime._health import is_lower_better
from plainrlhf.runtime._optimizers import OnShards, Optimizers, learning_rates
from plainrlhf.runtime._past_runs import metrics_of, model_in, past_runs
from plainrlhf.runtime._record import with_earlier_defaults
from plainrlhf.runtime._report import ReportFolder
from plainrlhf.runtime._run import TrainingRun

__all__ = [
    "Batches",
    "Flags",
    "OnShards",
    "Optimizers",
    "ReportFolder",
    "TrainingRun",
    "is_lower_better",
    "learning_rates",
    "metrics_of",
    "model_in",
    "past_runs",
    "with_earlier_defaults",
]
