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

docs/modify.md explains every call, and docs/runs.md what is promised. `Report` is where compare.py's results go.
"""

from runtime._batches import Batches
from runtime._flags import Flags
from runtime._optimizers import OnShards, Optimizers, learning_rates
from runtime._past_runs import past_runs
from runtime._record import with_earlier_defaults
from runtime._released import Run
from runtime._report import Report
from runtime._run import TrainingRun

__all__ = [
    "Batches",
    "Flags",
    "OnShards",
    "Optimizers",
    "Report",
    "Run",
    "TrainingRun",
    "learning_rates",
    "past_runs",
    "with_earlier_defaults",
]
