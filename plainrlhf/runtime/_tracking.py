"""--track: a run's flags, metrics and samples, and nothing else, to wandb."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from plainrlhf import console
from plainrlhf.runtime import _model_card
from plainrlhf.runtime._overwriting import Json

# By default wandb also takes the console's output, the host's name, the command line, the git state and more.
_NOTHING_ELSE = {
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "host": "hidden",
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class Tracker:
    """One wandb run. A failure of wandb turns tracking off, and never ends training."""

    def __init__(self, folder: Path, record: Json) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._run = None
        with self._until_it_fails():
            import wandb

            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "plainrlhf"),
                id=record["id"],
                name=folder.name,
                dir=folder,
                config=_model_card.shown(record),
                resume="allow",
                settings=wandb.Settings(**_NOTHING_ELSE),
            )
            # wandb ignores its own step unless it grows, and so would drop steps that are redone after a resume.
            self._run.define_metric("*", step_metric="step")

    def log(self, metrics: Json, samples: list[Json]) -> None:
        if not self._run:
            return
        import wandb

        with self._until_it_fails():
            if samples:  # without the rows' other columns, which may be private
                columns = list(dict.fromkeys(key for sample in samples for key in sample if key != "columns"))
                rows = [list(map(sample.get, columns)) for sample in samples]
                metrics = metrics | {"samples": wandb.Table(columns, rows, allow_mixed_types=True)}
            self._run.log(metrics)

    def finish(self) -> None:
        if self._run:
            with self._until_it_fails():
                self._run.finish()

    @contextlib.contextmanager
    def _until_it_fails(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            console.warn(f"wandb failed, so training goes on without it: {console.first_line(error)}")
