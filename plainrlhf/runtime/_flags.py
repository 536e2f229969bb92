"""The flags that say where a run's results go, and how often."""

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from plainrlhf import console, data, models
from plainrlhf.console import FREE_ON_RESUME, NOT_INHERITED, Count, UserError, Whole
from plainrlhf.runtime import _past_runs


@dataclass
class Flags:
    """The run folder, and where results go."""

    output_dir: Annotated[str | None, FREE_ON_RESUME, NOT_INHERITED] = None
    """The run folder. By default it is runs/SCRIPT-TIMESTAMP."""
    eval_every: Annotated[Whole, FREE_ON_RESUME] = 100
    """Steps between evaluations. There is always one at the start and one at the end."""
    save_every: Annotated[Whole, FREE_ON_RESUME] = 500
    """Steps between checkpoints, with one more at the end. 0 saves one only when the run is stopped."""
    keep_checkpoints: Annotated[Count | None, FREE_ON_RESUME] = None
    """How many checkpoints to keep. By default 2, and on --resume as many as the run kept before."""
    resume: Annotated[bool, FREE_ON_RESUME, NOT_INHERITED] = False
    """Go on from the last checkpoint in --output-dir, or start afresh if there is none."""
    dry_run: bool = False
    """Read and tokenize the data, show what the model would see, and stop without loading any weights."""
    try_answer: str | None = None
    """A correct answer, which --dry-run has the rewards score. In it, {name} stands for that column of the row."""
    tensorboard: Annotated[bool, FREE_ON_RESUME] = False
    """Also write the metrics for TensorBoard, in the run folder."""
    track: Annotated[bool, FREE_ON_RESUME, NOT_INHERITED] = False
    """Send the flags, metrics and samples to wandb."""
    push_to_hub: Annotated[str | None, FREE_ON_RESUME, NOT_INHERITED] = None
    """Upload the final model to this Hub repository."""
    hub_public: Annotated[bool, FREE_ON_RESUME, NOT_INHERITED] = False
    """Create the --push-to-hub repository as a public one, or allow an upload to one that is already public."""
    hub_replace: Annotated[bool, FREE_ON_RESUME, NOT_INHERITED] = False
    """Upload even if the --push-to-hub repository holds another model, and delete that model's files."""
    keep_best: Annotated[str | None, FREE_ON_RESUME] = None
    """Keep the model with the best value of this evaluation metric in best/, as in: loss, accuracy, score."""
    num_samples: Annotated[Whole, FREE_ON_RESUME] = 3
    """How many prompts have their answers logged at each evaluation. RL logs at each step, with one whole group."""
    sample_tokens: Annotated[Count, FREE_ON_RESUME] = 48
    """The most tokens in an answer that is sampled only for the log, in an evaluation."""


def check(flags: Flags, model_flags: models.Flags, evaluates: bool) -> None:
    if flags.resume and not flags.output_dir:
        raise UserError("--resume needs --output-dir, to know which run to continue.")
    if (flags.hub_public or flags.hub_replace) and not flags.push_to_hub:
        raise UserError("--hub-public and --hub-replace need --push-to-hub REPO.")
    if flags.try_answer is not None and not flags.dry_run:
        raise UserError("--try-answer needs --dry-run.")
    if flags.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("--tensorboard needs its package: pip install tensorboard")
    if model_flags.merge_lora and model_flags.adapter_only:
        raise UserError("--merge-lora and --adapter-only do not combine. Drop one.")
    _past_runs.warn_of_newer_weights(model_flags.model)
    if base := _adapters_base(model_flags):
        _check_adapters_base(base, flags, model_flags)
    if flags.keep_best and not evaluates:
        raise UserError("--keep-best needs an evaluation. Add --eval-fraction 0.1, or --eval-dataset.")
    if not evaluates:
        console.say("Nothing is evaluated, so this run cannot show whether it helps. --eval-fraction 0.1 would.")


def _adapters_base(model_flags: models.Flags) -> str | None:
    """The model under the adapter that this run trains, or None if the run trains all weights."""
    if base := data.base_model(model_flags.model):
        return base
    return model_flags.model if model_flags.lora_rank else None


def _check_adapters_base(base: str, flags: Flags, model_flags: models.Flags) -> None:
    if _past_runs.is_inside_a_run(Path(base)):
        console.warn(
            f"the adapter is no use without its base, and the run that wrote {base} may delete or replace that. "
            "Copy it out of the run folder, and give the copy as --model."
        )
    if flags.push_to_hub and not flags.dry_run and os.path.exists(base) and not model_flags.merge_lora:
        raise UserError("--push-to-hub: an adapter is no use without its base, which is local. Add --merge-lora.")
