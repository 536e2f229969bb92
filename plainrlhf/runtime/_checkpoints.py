"""Writing checkpoints, going on from one, and pruning the old ones."""

import math
from pathlib import Path

from torch import Tensor

from plainrlhf import console
from plainrlhf.parallel import Workers
from plainrlhf.runtime import _overwriting, _safe_writes, _weights
from plainrlhf.runtime._folder import Folder
from plainrlhf.runtime._outputs import Outputs
from plainrlhf.runtime._overwriting import Json
from plainrlhf.runtime._progress import Progress
from plainrlhf.runtime._safe_writes import Checkpoint
from plainrlhf.runtime._training_state import TrainingState


class Checkpoints:
    """Every process calls `write` and `restore`, since sharded tensors need all the processes."""

    def __init__(
        self, folder: Folder, outputs: Outputs, kept: TrainingState, progress: Progress, workers: Workers
    ) -> None:
        self._folder = folder
        self._outputs = outputs
        self._kept = kept
        self._progress = progress
        self._workers = workers
        self._keep = folder.record["flags"]["keep_checkpoints"]
        self._saved_step = progress.at.step
        self._not_ours: set[Path] = set()

    def restore(self, checkpoint: Checkpoint) -> None:
        self._kept.restore(checkpoint.tensors, checkpoint.state.get("kept"))
        self._workers.scaler.load_state_dict(checkpoint.state["scaler"])
        console.say(f"resuming after step {self._saved_step}")

    def most_to_add(self, every: int, total_steps: int) -> int:
        """How many more checkpoints the disk must hold at once. An old one is deleted after the next is written."""
        if not every or self._saved_step == total_steps:
            return 0
        to_come = math.ceil(total_steps / every) - self._saved_step // every
        held = len(_safe_writes.checkpoints(self._folder.path))
        return max(1, min(to_come, max(self._keep, 2) + 1 - held))

    def write(self, log_sizes: dict[str, int], may_fail: bool = False) -> None:
        if self._progress.at.step == self._saved_step:
            return
        tensors: dict[str, Tensor] = {}
        state = {"run": self._folder.record, "log_sizes": log_sizes, "scaler": self._workers.scaler.state_dict()}
        state["kept"] = self._kept.pack(tensors)
        state |= self._progress.packed(tensors)
        weights = self._outputs.whole_weights()
        tensors = self._outputs.whole(tensors)
        if self._workers.is_main:
            try:
                self._publish(state, weights, tensors)
            except _safe_writes.WriteError:
                if not may_fail:
                    raise
                console.warn(
                    f"the last checkpoint does not fit in {self._folder.path}, so this run cannot be made longer."
                )
            # The newest weights have not yet been shown to give a finite gradient, so an older checkpoint stays too.
            self.prune(at_least=3 if self._progress.skips.in_a_row else 2)
        # All wait until the checkpoint is written. If one process exited earlier, the launcher would kill the writer.
        self._workers.gather(None)
        self._saved_step = self._progress.at.step

    def _publish(self, state: Json, weights: dict[str, Tensor] | None, tensors: dict[str, Tensor]) -> None:
        with _safe_writes.staging(self._folder.path) as stage:
            self._outputs.write_model(weights, stage)
            _weights.write_tensors(tensors, stage / "state.safetensors")
            written = _overwriting.checksums(stage, _overwriting.files_in(stage))
            _safe_writes.write_json(stage / "state.json", state | {"written": written})
            place = self._folder.path / f"checkpoint-{state['step']}"
            if place.exists():
                _overwriting.set_aside(place, "is not this run's")
            _safe_writes.publish_folder(stage, place)

    def prune(self, at_least: int = 1) -> None:
        """Delete all but the newest --keep-checkpoints checkpoints, and keep `at_least` so many."""
        candidates = [path for path in _safe_writes.checkpoints(self._folder.path) if path not in self._not_ours]
        for old in candidates[: -max(self._keep, at_least)]:
            if _safe_writes.is_as_written(old / "state.json", self._folder.record["id"]):
                _safe_writes.delete(old)
            else:
                self._not_ours.add(old)
                console.warn(f"{old} is not as this run wrote it, so it is not deleted.")

    def last_sound(self) -> Path | None:
        """A diverged run's newest checkpoint from before its last update, after which no gradient was finite."""
        last_update = self._progress.at.step - self._progress.skips.in_a_row
        earlier = [
            path for path in _safe_writes.checkpoints(self._folder.path) if _safe_writes.step_of(path) < last_update
        ]
        return earlier[-1] if earlier else None
