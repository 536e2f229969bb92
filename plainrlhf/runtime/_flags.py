"""The flags that say where a run's results go, and how often."""

import os
from dataclasses import dataclass
from pathlib import Path

from plainrlhf import console, data, models
from plainrlhf.console import Count, UserError, Whole
from plainrlhf.runtime import _hub, _past_runs


@dataclass
class Flags:
    """The run folder, and where results go."""

    output_dir: str | None = None
    """The run folder; runs/SCRIPT-TIMESTAMP by default."""
    eval_every: Whole = 100
    """Steps between evaluations. There is always one at the start and one at the end."""
    save_every: Whole = 500
    """Steps between checkpoints, with one more at the end. 0 saves one only when the run is stopped."""
    keep_checkpoints: Count | None = None
    """How many checkpoints stay: 2, or on --resume as many as before."""
    resume: bool = False
    """Go on from the last checkpoint in --output-dir, or start afresh if there is none."""
    dry_run: bool = False
    """Read and tokenize, show what the model would see, and load no weights."""
    track: bool = False
    """Send the flags, metrics and samples to wandb."""
    push_to_hub: str | None = None
    """Upload the final model to this Hub repository."""
    hub_public: bool = False
    """Create that repository as public, or upload to one that is."""
    keep_best: str | None = None
    """Keep the model with the best value of this evaluation metric in best/, as in: loss, accuracy, score."""
    num_samples: Whole = 3
    """Prompts whose answers are logged: at each evaluation, or in RL at each step, the first with its whole group."""
    sample_tokens: Count = 48
    """The longest answer that sft and dpo sample for the log."""


def check(flags: Flags, model_flags: models.Flags, evaluates: bool) -> None:
    if flags.resume and not flags.output_dir:
        raise UserError("--resume needs --output-dir, to know which run to continue.")
    if flags.hub_public and not flags.push_to_hub:
        raise UserError("--hub-public needs --push-to-hub REPO.")
    base = data.base_model(model_flags.model) or ""  # of the adapter that is trained, if one is
    if model_flags.lora_rank and not base:
        base = model_flags.model
    if base and _past_runs.is_inside_a_run(Path(base)):
        console.warn(
            f"the adapter is no use without its base, and the run that wrote {base} may delete or replace that. "
            "Copy it out of the run folder, and give the copy as --model."
        )
    if flags.push_to_hub and not flags.dry_run:
        if os.path.exists(base) and not model_flags.merge_lora:
            raise UserError("--push-to-hub: an adapter is no use without its base, which is local. Add --merge-lora.")
        _hub.check_repo(flags.push_to_hub, flags.hub_public)
    if flags.keep_best and not evaluates:
        raise UserError("--keep-best needs an evaluation. Add --eval-fraction 0.1, or --eval-dataset.")
    if not evaluates:
        console.say("Nothing is evaluated, so this run cannot show whether it helps. --eval-fraction 0.1 would.")
