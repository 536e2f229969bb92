"""Calls that earlier copies of the scripts make, written with today's. No script here uses them."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import console
import models
from data import Dataset
from parallel import Workers
from runtime import _state
from runtime._batches import Batches
from runtime._record import with_earlier_defaults
from runtime._run import TrainingRun


class Run(TrainingRun):
    """A run that reads its settings from the config, and seeds, logs, saves and stops between the script's steps."""

    def __init__(
        self,
        script: str,
        config: Any,
        workers: Workers,
        train: Dataset,
        evals: dict[str, Dataset],
        rows_per_step: int | None = None,
    ) -> None:
        vars(config).update(vars(with_earlier_defaults(config, config.run)))
        flags, size = console.flags(config), rows_per_step or config.batch_size
        model_flags = {each.name: flags[each.name] for each in dataclasses.fields(models.Flags) if each.name in flags}
        batches = Batches(train, size, config.seed, config.epochs, config.max_steps, bool(rows_per_step))
        super().__init__(script, config, config.run, models.Flags(**model_flags), batches, evals, workers)

    def steps(self) -> Iterator[list[Any]]:
        with self.stoppable():
            for step, rows in self.batches():
                self.seed(step)
                yield rows
                self.check_gradient(math.nan if self._log.pending().get("grad_norm", 0) is None else 0)
                self.report()
                if self.save_due(step):
                    self.save()
                if self.stop_requested():
                    self.save_and_exit()

    def evaluations(self) -> Iterator[list[Any]]:
        if self.step == 0 or (self.step != self._saved_step and self.eval_due(self.step)):
            for name, held_out in self._evals.items():
                self.seed(0)
                with self.evaluating(name):
                    yield list(held_out)
            self.save_if_best()


def training_tensors(trained: dict[str, Tensor], optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Each trained weight under its name, and its optimizer state under NAME/exp_avg and so on."""
    states = {name: optimizer.state.get(weight, {}) for name, weight in trained.items()}
    return trained | {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}


def restore(path: Path, trained: dict[str, Tensor], optimizer: torch.optim.Optimizer) -> None:
    """Load a file of `training_tensors`."""
    _state.Kept({"optimizer": optimizer}, trained).restore(path, None)
