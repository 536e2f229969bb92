"""Where a model goes: into checkpoints, into best/, and in the end into the run folder itself."""

import re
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
from runtime import _saving, _sharing
from runtime._folder import Folder

# A card as we write it, for a run.json that has no checksum of it.
_OUR_CARD = r"---\n((base_model|library_name|pipeline_tag): .*\n|tags:\n- plainrlhf\n- .*\n)+---\n\n"
_OUR_CARD += r"Trained with .*\n\n```json\n[^`]*```\n"


class Outputs:
    """Every process calls these, since sharded weights have to be gathered. The main one writes."""

    def __init__(self, folder: Folder, model: Any, flags: models.Flags, workers: Workers) -> None:
        self._folder, self._path, self._model, self._flags, self._workers = folder, folder.path, model, flags, workers

    def rehearse(self) -> None:
        """Fail now, and not after the training, at what can be known now."""
        needed = sum(4 * weight.numel() for weight in self._model.parameters() if weight.requires_grad)
        if (free := shutil.disk_usage(self._path).free) < needed:
            raise UserError(
                f"--output-dir {self._path} has {free / 1e9:.2f} GB free, and the model needs {needed / 1e9:.2f}."
            )
        with _saving.staging(self._path) as stage:
            try:
                for part in (self._model.tokenizer.hf, self._model.core.config):
                    part.save_pretrained(stage)
            except (ValueError, TypeError) as error:
                raise UserError(
                    f"--model {self._flags.model} could not be saved ({console.first_line(error)})."
                ) from None

    def checkpoint(self, state: dict[str, Any], tensors: dict[str, Tensor], keep: int) -> None:
        weights, tensors = self._whole_weights(), self._whole(tensors)
        if self._workers.is_main:
            with _saving.staging(self._path) as stage:
                _saving.write_model(self._model, weights, stage)
                _saving.write_tensors(tensors, stage / "state.safetensors")
                checksums = {path.name: console.checksum(path) for path in stage.glob("*.safetensors")}
                _saving.write_json(stage / "state.json", state | {"checksums": checksums})
                _saving.publish_checkpoint(stage, state["step"], keep)
            _optionally("the curves", lambda: _sharing.draw_curves(self._path))
        self._workers.gather(None)  # nobody exits, and so has the launcher kill the rest, before it is written

    def best(self, facts: dict[str, Any]) -> None:
        weights = self._whole_weights()
        if self._workers.is_main:
            best, aside = self._path / "best", self._path / ".best"
            with _saving.staging(self._path) as stage:
                _saving.write_model(self._model, weights, stage)
                _saving.write_json(stage / "best.json", facts)
                for path in stage.iterdir():
                    _saving.sync(path)
                shutil.rmtree(aside, ignore_errors=True)
                if best.exists():
                    best.rename(aside)
                stage.rename(best)
                shutil.rmtree(aside, ignore_errors=True)

    def final(self, dataset: str) -> None:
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
            if is_theirs := self._has_their_card():
                console.say(f"{self._path / card.name} is not as we wrote it, so it stays as it is.")
            else:
                _optionally("the model card", lambda: self._write_card(stage, dataset, is_adapter))
                self._folder.write_record(card=[*record.get("card", []), *map(console.checksum, stage.glob(card.name))])
            replaced = [name for name in record["model_files"] if name != card.name]
            files = _saving.publish_model(stage, replaced)
        self._folder.write_record(model_files=["README.md"] * is_theirs + files, finished=True)
        _optionally("the curves", lambda: _sharing.draw_curves(self._path))

    def _has_their_card(self) -> bool:
        if not (card := self._path / "README.md").exists():
            return False
        is_old_card = "card" not in self._folder.record and re.fullmatch(_OUR_CARD, card.read_text("utf-8", "replace"))
        return not is_old_card and console.checksum(card) not in self._folder.record.get("card", [])

    def _write_card(self, stage: Path, dataset: str, is_adapter: bool) -> None:
        record, base = self._folder.record, data.base_model(self._flags.model) or self._flags.model
        tag = "reward-model" if isinstance(self._model, models.Scorer) else record["algorithm"]
        _sharing.write_card(stage, record["script"], record["flags"], dataset, base, is_adapter, tag)

    def _whole_weights(self) -> dict[str, Tensor] | None:
        return self._whole(self._model.hf.state_dict(keep_vars=True)) if self._workers.flags.fsdp else None

    def _whole(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return _saving.whole(tensors, self._workers.is_main, self._path if self._workers.flags.fsdp else None)


def _optionally(what: str, write: Callable[[], None]) -> None:
    try:
        write()
    except Exception as error:  # whatever it is, it must not cost the model
        console.warn(f"could not write {what} ({console.first_line(error)}).")
