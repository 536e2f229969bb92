"""--keep-best: the model that did best in an evaluation, in best/."""

import shutil

from plainrlhf.console import UserError
from plainrlhf.parallel import Workers
from plainrlhf.runtime import _health, _overwriting, _safe_writes
from plainrlhf.runtime._folder import Folder
from plainrlhf.runtime._health import Line
from plainrlhf.runtime._outputs import Outputs
from plainrlhf.runtime._overwriting import Json


class Best:
    """Keeps best/ up to date. Two values of a metric are compared only if they come from the same test.

    A test is the metric, the evaluation data, and the `inputs`: the fingerprints of the models and reward functions.
    """

    def __init__(self, folder: Folder, outputs: Outputs, inputs: list[str], workers: Workers) -> None:
        self._path = folder.path / "best"
        self._outputs = outputs
        self._workers = workers
        self._test = {"eval_data": folder.record["eval_data"], "inputs": inputs}
        self._last: Json = workers.gather(_safe_writes.json_if_ours(self._path / "best.json"))[0] or {}

    def consider(self, metric: str, line: Line, step: int) -> None:
        line = self._workers.gather(line)[0]  # all processes have to decide alike
        if not (key := _health.eval_key(metric, line)):
            known = ", ".join(key.removeprefix("eval/") for key in line if key.startswith("eval/"))
            raise UserError(f"--keep-best {metric}: the evaluation has no such metric. It has: {known}.")
        if (value := line[key]) is None:
            return
        test = self._test | {"metric": key}
        is_same_test = all(self._last.get(name) == test[name] for name in test)
        if not is_same_test or _health.merit(key, value) > _health.merit(key, self._last["value"]):
            self._last = test | {"value": value, "step": step}
            self._write(beats_the_last=is_same_test)

    def _write(self, beats_the_last: bool) -> None:
        """Write best/. An earlier one is deleted only if we wrote it and this model has beaten it."""
        weights = self._outputs.whole_weights()
        if not self._workers.is_main:
            return
        beaten = self._path.with_name(".best")
        with _safe_writes.staging(self._path.parent) as stage:
            self._outputs.write_model(weights, stage)
            written = _overwriting.checksums(stage, _overwriting.files_in(stage))
            _safe_writes.write_json(stage / "best.json", self._last | {"written": written})
            shutil.rmtree(beaten, ignore_errors=True)
            if self._path.exists():
                if not _safe_writes.is_as_written(self._path / "best.json"):
                    _overwriting.set_aside(self._path, "is not as we wrote it")
                elif not beats_the_last:
                    _overwriting.set_aside(self._path, "was picked by another metric, reward or evaluation set")
                else:
                    self._path.rename(beaten)
            _safe_writes.publish_folder(stage, self._path)
            shutil.rmtree(beaten, ignore_errors=True)
