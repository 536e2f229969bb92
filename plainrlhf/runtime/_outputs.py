"""What a run is for: the final model with its model card, and the curves."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil
from torch import Tensor

from plainrlhf import console, data, models
from plainrlhf.console import UserError
from plainrlhf.parallel import Workers
from plainrlhf.runtime import _curves, _model_card, _overwriting, _safe_writes, _trained_rows, _weights
from plainrlhf.runtime._folder import Folder
from plainrlhf.runtime._trained_rows import TrainedRows

_ADAPTER = "adapter"
_CARD = "README.md"


class Outputs:
    """Every process calls these, since sharded weights have to be gathered. The main one writes."""

    def __init__(
        self,
        folder: Folder,
        model: models.Model,
        flags: models.Flags,
        workers: Workers,
        save: _weights.Save,
        rows: TrainedRows,
    ) -> None:
        self.model = model
        self._save = save
        self._rows = rows
        self._folder = folder
        self._path = folder.path
        self._flags = flags
        self._workers = workers
        is_adapter = hasattr(model.hf, "peft_config")
        self.merges = flags.merge_lora or (
            is_adapter and not flags.adapter_only and not models.stands_alone(model, flags)
        )

    def whole(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return _weights.whole(tensors, self._workers.is_main, self._path) if self._workers.flags.fsdp else tensors

    def whole_weights(self) -> dict[str, Tensor] | None:
        """None where the model's own are whole."""
        return self.whole(self.model.hf.state_dict(keep_vars=True)) if self._workers.flags.fsdp else None

    def write_model(self, weights: dict[str, Tensor] | None, folder: Path) -> None:
        _weights.write_model(self.model, weights, folder, self._save)
        self._rows.write(folder)

    def for_a_server(self, folder: Path) -> None:
        """Full weights go in the dtype of the computation, which for bf16 halves the time."""
        weights = self.whole_weights() or self.model.hf.state_dict()
        if self._workers.is_main:
            if not hasattr(self.model.hf, "peft_config"):
                weights = {name: each.to("cpu", self._workers.compute_dtype) for name, each in weights.items()}
            with _safe_writes.explained(folder, "Name another with --vllm-sync-dir."):
                _weights.write_model(self.model, weights, folder, save=None)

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
        free = shutil.disk_usage(self._path).free
        merged = 4 * sum(getattr(each, "quant_state", each).shape.numel() for each in self.model.parameters())
        room = min(free - model - checkpoints * checkpoint, psutil.virtual_memory().total / 1.5)
        if self.merges and not self._flags.merge_lora and merged > room:
            self.merges = False
            console.warn(
                f"stock tools cannot use this adapter alone, and the merged model's {merged / 1e9:.1f} GB do not fit "
                "the disk or the memory. Only the adapter will be saved: merge it elsewhere, with `plainrlhf merge`."
            )
        model += merged * self.merges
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
            self._write_final_model(weights, stage)
            self._rows.write(stage)
            _trained_rows.move_up(stage)
            (stage / _CARD).unlink(missing_ok=True)  # peft's own
            written = dict(self._folder.record["written"])
            theirs = []
            if self._has_their_card():
                console.say(f"{self._path / _CARD} is not as we wrote it, so it stays as it is.")
                theirs = [_CARD]
            else:
                with _optional("the model card"):
                    base = data.base_model(self._flags.model) or self._flags.model
                    _model_card.write(stage, self._folder.record, datasets, base, self.model)

            outdated = [name for name in self._folder.record["model_files"] if name != _CARD]
            new = _safe_writes.make_way(stage, written, outdated)
            self._folder.write_record(written=written | new, model_files=[*theirs, *new])
            _safe_writes.move_in(stage, new)

    def _write_final_model(self, weights: dict[str, Tensor] | None, stage: Path) -> None:
        if self.merges:
            (stage / _ADAPTER).mkdir()
            self.write_model(weights, stage / _ADAPTER)
            (stage / _ADAPTER / _CARD).unlink(missing_ok=True)  # peft's own, which names the base by its path
            try:
                trusted = self._flags.trust_remote_code
                return _weights.write_merged(stage / _ADAPTER, stage, self.model.tokenizer, trusted, self._save)
            except UserError as error:
                console.warn(f"{error} The adapter is saved instead.")
                shutil.rmtree(stage / _ADAPTER)
        self.write_model(weights, stage)

    def _has_their_card(self) -> bool:
        return (self._path / _CARD).exists() and not _overwriting.is_ours(
            self._path, _CARD, self._folder.record["written"]
        )


@contextlib.contextmanager
def _optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever it is, it must not cost the model
        console.warn(f"could not write {what} ({console.first_line(error)}).")


def merge(adapter: str, output: Path, trust_remote_code: bool) -> None:
    """`plainrlhf merge`: write a finished adapter's merged model to a new folder."""
    tokenizer = data.load_tokenizer(adapter, "ADAPTER", trust_remote_code=trust_remote_code)
    if not (Path(adapter).is_dir() and data.base_model(adapter)):
        raise UserError(f"{adapter} is no adapter's folder. A model that is already merged can be used as it is.")
    if output.is_file() or any(output.glob("*")):
        raise UserError(f"{output} is not empty. Name a new folder.")
    with _safe_writes.explained(output, "Name another folder."):
        output.mkdir(parents=True, exist_ok=True)
    with _safe_writes.staging(output, "Free some space, and repeat the command.") as stage:
        _weights.write_merged(Path(adapter), stage, tokenizer, trust_remote_code, save=None)
        TrainedRows([adapter]).write(stage)
        _safe_writes.move_in(stage, _overwriting.files_in(stage))
    console.say(f"model: {output}")
