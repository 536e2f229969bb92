"""What surrounds a training loop: the run folder, the order of the batches, the log, and saving and resuming.

The script owns the loop, and each call does what its name says:

    run = runtime.begin("dpo", config, train, evals, workers, plan)    # claims the run folder
    run.start(optimizer, model, common.save_model)               # loads the last checkpoint
    with run:                                    # saves the model at the end, or a checkpoint on Ctrl-C
        for step, rows in run.batches():
            ...
            run.log(metrics)                     # adds to this step's line
            run.log_speed(tokens)                # adds tokens_per_second
            for held_out in run.evaluations():   # none, unless one is due
                ...
            run.end_step()                       # writes the line, and a checkpoint if one is due

docs/modify.md explains every call, and docs/runs.md what is promised.

compare.py reads run folders with `model_in`, `metrics_of`, `record_of` and `trained_prompts`, and writes to a
`ReportFolder`.
"""

from plainrlhf.runtime._batches import Batches
from plainrlhf.runtime._curves import series
from plainrlhf.runtime._flags import Flags
from plainrlhf.runtime._health import ZeroGradientError, eval_key, is_lower_better
from plainrlhf.runtime._merge_command import merge
from plainrlhf.runtime._optimizers import OnShards, Optimizers, learning_rates
from plainrlhf.runtime._past_runs import metrics_of, model_in, record_of
from plainrlhf.runtime._report_folder import ReportFolder
from plainrlhf.runtime._run import TrainingRun, begin
from plainrlhf.runtime._run_json import with_earlier_defaults
from plainrlhf.runtime._trained_rows import trained_prompts
