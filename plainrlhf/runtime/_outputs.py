"""What a run is for: the final model with its model card, and the curves."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from plainrlhf import console, data, models
from plainrlhf.console import UserError
from plainrlhf.parallel import Workers
from plainrlhf.runtime import _curves, _model_card, _overwriting, _safe_writes, _weights
from plainrlhf.runtime._folder import Folder

_CARD = "README.md"


class Outputs:
    """Every process calls these, since sharded weights have to be gathered. The main one writes."""

    def __init__(
        self, folder: Folder, model: models.Model, flags: models.Flags, workers: Workers, save: _weights.Save | None
    ) -> None:
        self.model = model
        self._save = save
        self._folder = folder
        self._path = folder.path
        self._flags = flags
        self._workers = workers

    def whole(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        scratch = self._path if self._workers.flags.fsdp else None
        return _weights.whole(tensors, self._workers.is_main, scratch)

    def whole_weights(self) -> dict[str, Tensor] | None:
        """None where the model's own are whole."""
        if self._workers.flags.fsdp:
            return self.whole(self.model.hf.state_dict(keep_vars=True))
        return None

    def write_model(self, weights: dict[str, Tensor] | None, folder: Path) -> None:
        _weights.write_model(self.model, weights, folder, self._save)

    def rehearse(self, checkpoints: int) -> None:
        """Fail now, and not after the training, at what can be known now. So many `checkpoints` will be added."""
        self._check_room(checkpoints)
        with _safe_writes.staging(self._path) as stage:
            try:
                self.model.tokenizer.hf.save_pretrained(stage)
                self.model.core.config.save_pretrained(stage)
            except (ValueError, TypeError) as error:
                raise UserError(
                    f"--model {self._flags.model} could not be saved ({console.first_line(error)})."
                ) from None

    def _check_room(self, checkpoints: int) -> None:
        trained = sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)
        checkpoint = 16 * trained  # in fp32: the model, the weights again, and Adam's two moments
        model = 4 * trained
        if self._flags.merge_lora:
            model = 4 * sum(weight.numel() for weight in self.model.parameters())
        free = shutil.disk_usage(self._path).free
        message = f"--output-dir {self._path} has {free / 1e9:.2f} GB free. The model needs {model / 1e9:.2f}"
        if free < model:
            raise UserError(f"{message}. Free some space.")
        if free < model + checkpoints * checkpoint:
            raise UserError(
                f"{message}, and {checkpoints} checkpoints need {checkpoint / 1e9:.2f} each. Free some space, lower "
                "--keep-checkpoints, or add --save-every 0."
            )

    def curves(self) -> None:
        if not self._workers.is_main:
            return
        written = self._folder.record["written"]
        with _optional("the curves"):
            _overwriting.clear(self._path, "curves.png", written)
            _curves.draw(self._path)
            if drawn := _overwriting.checksums(self._path, ["curves.png"]):
                self._folder.write_record(written=written | drawn)

    def final(self, datasets: list[str]) -> None:
        weights = self.whole_weights()
        if not self._workers.is_main:
            return
        with _safe_writes.staging(self._path) as stage:
            self.write_model(weights, stage)
            if self._flags.merge_lora:
                try:
                    _weights.merge_adapter(self.model, stage, self._flags.trust_remote_code, self._save)
                except UserError as error:
                    console.warn(f"{error} The adapter is saved instead.")

            (stage / _CARD).unlink(missing_ok=True)  # peft's own
            written = dict(self._folder.record["written"])
            theirs = []
            if self._has_their_card():
                console.say(f"{self._path / _CARD} is not as we wrote it, so it stays as it is.")
                theirs = [_CARD]
            else:
                written |= _overwriting.checksums(self._path, [_CARD])
                with _optional("the model card"):
                    base = data.base_model(self._flags.model) or self._flags.model
                    _model_card.write(stage, self._folder.record, datasets, base, self.model)

            outdated = [name for name in self._folder.record["model_files"] if name != _CARD]
            new = _safe_writes.make_way(stage, written, outdated)
            self._folder.write_record(written=written | new, model_files=[*theirs, *new])
            _safe_writes.move_in(stage, new)

    def _has_their_card(self) -> bool:
        record = self._folder.record
        if not (now := _overwriting.checksums(self._path, [_CARD])):
            return False
        if _CARD in record["written"]:
            return now[_CARD] != record["written"][_CARD]
        # Stored runs list the model card's checksums apart, or not at all.
        if "card" in record:
            return now[_CARD] not in record["card"]
        return not _model_card.is_ours(self._path / _CARD)


@contextlib.contextmanager
def _optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever it is, it must not cost the model
        console.warn(f"could not write {what} ({console.first_line(error)}).")
