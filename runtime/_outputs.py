"""Where a model goes: into checkpoints, into best/, and in the end into the run folder itself."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

import console
import data
import models
from console import UserError
from parallel import Workers
from runtime import _saving, _sharing, _written
from runtime._folder import Folder


class Outputs:
    """Every process calls these, since sharded weights have to be gathered. The main one writes."""

    def __init__(self, folder: Folder, model: Any, flags: models.Flags, workers: Workers) -> None:
        self._folder, self._path, self._model, self._flags, self._workers = folder, folder.path, model, flags, workers

    def rehearse(self, checkpoints: int) -> None:
        """Fail now, and not after the training, at what can be known now. So many `checkpoints` will be added."""
        trained = sum(weight.numel() for weight in self._model.parameters() if weight.requires_grad)
        saved = sum(weight.numel() for weight in self._model.parameters()) if self._flags.merge_lora else trained
        model, checkpoint = 4 * saved, 16 * trained  # in fp32: the model, the weights again, and Adam's two moments
        if (free := shutil.disk_usage(self._path).free) < model + checkpoints * checkpoint:
            message = f"--output-dir {self._path} has {free / 1e9:.2f} GB free. The model needs {model / 1e9:.2f}"
            if free < model:
                raise UserError(f"{message}. Free some space.")
            raise UserError(
                f"{message}, and {checkpoints} checkpoints need {checkpoint / 1e9:.2f} each. Free some space, lower "
                "--keep-checkpoints, or add --save-every 0."
            )
        with _saving.staging(self._path) as stage:
            try:
                for part in (self._model.tokenizer.hf, self._model.core.config):
                    part.save_pretrained(stage)
            except (ValueError, TypeError) as error:
                raise UserError(
                    f"--model {self._flags.model} could not be saved ({console.first_line(error)})."
                ) from None

    def checkpoint(self, state: dict[str, Any], tensors: dict[str, Tensor], may_fail: bool = False) -> None:
        weights, tensors = self._whole_weights(), self._whole(tensors)
        if self._workers.is_main:
            try:
                self._write_checkpoint(state, weights, tensors)
            except _saving.WriteError:
                if not may_fail:
                    raise
                console.warn(f"the last checkpoint does not fit in {self._path}, so this run cannot be made longer.")
        self._workers.gather(None)  # nobody exits, and so has the launcher kill the rest, before it is written

    def _write_checkpoint(
        self, state: dict[str, Any], weights: dict[str, Tensor] | None, tensors: dict[str, Tensor]
    ) -> None:
        with _saving.staging(self._path) as stage:
            _saving.write_model(self._model, weights, stage)
            _saving.write_tensors(tensors, stage / "state.safetensors")
            written = _written.checksums(stage, _written.files_in(stage))
            needed = {name: checksum for name, checksum in written.items() if name.endswith(".safetensors")}
            _saving.write_json(stage / "state.json", state | {"checksums": needed, "written": written})
            _saving.publish_checkpoint(stage, state["step"])

    def curves(self) -> None:
        def draw() -> None:
            written = self._folder.record["written"]
            _written.clear(self._path, "curves.png", written)
            _sharing.draw_curves(self._path)
            if drawn := _written.checksums(self._path, ["curves.png"]):
                self._folder.write_record(written=written | drawn)

        if self._workers.is_main:
            _optionally("the curves", draw)

    def best(self, facts: dict[str, Any], beats_the_last: bool) -> None:
        """The best/ that is there goes only if it is ours and this model has beaten it."""
        weights = self._whole_weights()
        if not self._workers.is_main:
            return
        best, aside = self._path / "best", self._path / ".best"
        with _saving.staging(self._path) as stage:
            _saving.write_model(self._model, weights, stage)
            written = _written.checksums(stage, _written.files_in(stage))
            _saving.write_json(stage / "best.json", facts | {"written": written})
            for path in stage.iterdir():
                _saving.sync(path)
            shutil.rmtree(aside, ignore_errors=True)
            if best.exists() and not _saving.is_as_written(best / "best.json"):
                _written.set_aside(best, "is not as we wrote it")
            elif best.exists() and not beats_the_last:
                _written.set_aside(best, "was picked by another metric, reward or evaluation set")
            elif best.exists():
                best.rename(aside)
            stage.rename(best)
            shutil.rmtree(aside, ignore_errors=True)

    def final(self, datasets: list[str]) -> None:
        weights, record = self._whole_weights(), self._folder.record
        if not self._workers.is_main:
            return
        with _saving.staging(self._path) as stage:
            _saving.write_model(self._model, weights, stage)
            try:
                if self._flags.merge_lora:
                    _saving.merge_adapter(self._model, stage, self._flags.trust_remote_code)
            except UserError as error:
                console.warn(f"{error} The adapter is saved instead.")
            card, is_adapter = stage / "README.md", (stage / "adapter_config.json").exists()
            card.unlink(missing_ok=True)  # peft's own
            written = dict(record["written"])
            if is_theirs := self._has_their_card():
                console.say(f"{self._path / card.name} is not as we wrote it, so it stays as it is.")
            else:
                written |= _written.checksums(self._path, [card.name])
                _optionally("the model card", lambda: self._write_card(stage, datasets, is_adapter))
            new = _saving.make_way(stage, written, [name for name in record["model_files"] if name != card.name])
            self._folder.write_record(written=written | new, model_files=[card.name] * is_theirs + list(new))
            _saving.move_in(stage, new)

    def _has_their_card(self) -> bool:
        card, record = self._path / "README.md", self._folder.record
        if not card.exists() or _written.is_ours(self._path, card.name, record["written"]):
            return False
        if card.name in record["written"]:
            return True
        # Stored runs list the card's checksums apart, or not at all.
        if "card" in record:
            return console.checksum(card) not in record["card"]
        return not _sharing.is_our_card(card.read_text("utf-8", "replace"))

    def _write_card(self, stage: Path, datasets: list[str], is_adapter: bool) -> None:
        record, base = self._folder.record, data.base_model(self._flags.model) or self._flags.model
        tag = "reward-model" if isinstance(self._model, models.Scorer) else record["algorithm"]
        _sharing.write_card(stage, record["script"], record["flags"], datasets, base, is_adapter, tag)

    def _whole_weights(self) -> dict[str, Tensor] | None:
        return self._whole(self._model.hf.state_dict(keep_vars=True)) if self._workers.flags.fsdp else None

    def _whole(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return _saving.whole(tensors, self._workers.is_main, self._path if self._workers.flags.fsdp else None)


def _optionally(what: str, write: Callable[[], None]) -> None:
    try:
        write()
    except Exception as error:  # whatever it is, it must not cost the model
        console.warn(f"could not write {what} ({console.first_line(error)}).")
