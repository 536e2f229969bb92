"""What a run produces: the final model with its model card, and the curves."""

import contextlib
import shlex
import shutil
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor

from plainrlhf import console, data, models
from plainrlhf.console import UserError
from plainrlhf.parallel import Workers
from plainrlhf.runtime import _curves, _model_card, _overwriting, _safe_writes, _trained_rows, _weights
from plainrlhf.runtime._folder import Folder
from plainrlhf.runtime._past_runs import ADAPTER
from plainrlhf.runtime._trained_rows import TrainedRows

_CARD = "README.md"


class Outputs:
    """Every process calls these methods, since sharded weights have to be gathered. Only the main one writes."""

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
        self._history = _curves.History(folder.path)
        self._flags = flags
        self._workers = workers
        self._is_adapter = hasattr(model.hf, "peft_config")
        self.merges = flags.merge_lora
        if self._is_adapter and not (flags.merge_lora or flags.adapter_only):
            self.merges = not models.stands_alone(model, flags)

    def whole(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors, gathered from their shards under FSDP."""
        if not self._workers.flags.fsdp:
            return tensors
        return _weights.whole(tensors, self._workers.is_main, self._path)

    def whole_weights(self) -> dict[str, Tensor] | None:
        """The model's weights gathered from their shards, or None if they are not sharded."""
        return self.whole(self.model.hf.state_dict(keep_vars=True)) if self._workers.flags.fsdp else None

    def write_model(self, weights: dict[str, Tensor] | None, folder: Path) -> None:
        _weights.write_model(self.model, weights, folder, self._save)
        self._rows.write(folder)

    def for_a_server(self, folder: Path) -> None:
        """Write the weights for vLLM. Full weights go in the compute dtype, which for bf16 halves the time."""
        weights = self.whole_weights() or self.model.hf.state_dict(keep_vars=True)
        if not self._workers.is_main:
            return
        if not self._is_adapter:
            weights = _weights.cast(weights, self._workers.compute_dtype)
        with _safe_writes.explained(folder, "Name another with --vllm-sync-dir."):
            _weights.write_model(self.model, weights, folder, _save_for_a_server)

    def rehearse(self, checkpoints: int) -> None:
        """Before training, check that the model can be saved, and that it and so many more `checkpoints` will fit."""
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
        # A 4-bit weight is packed, and its `quant_state` has the true shape.
        merged = 4 * sum(getattr(each, "quant_state", each).shape.numel() for each in self.model.parameters())
        room = min(free - model - checkpoints * checkpoint, psutil.virtual_memory().total / 1.5)
        if self.merges and not self._flags.merge_lora and merged > room:
            self.merges = False
            console.warn(
                f"stock tools cannot use this adapter alone, and the merged model's {merged / 1e9:.1f} GB do not fit "
                "the disk or the memory. Only the adapter will be saved: merge it elsewhere, with `plainrlhf merge`."
            )
        if self.merges:
            model += merged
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
            _curves.draw(self._history)
            if drawn := _overwriting.checksums(self._path, ["curves.png"]):
                self._folder.write_record(written=written | drawn)

    def final(self, step: int, datasets: list[str]) -> None:
        """Write the final model. An adapter is on disk before a merge begins, since a merge may run out of memory."""
        weights = self.whole_weights()
        if not self._workers.is_main:
            return
        if not self.merges:
            self._publish_trained(weights, step, datasets)
            if self._is_adapter:
                self._check_base(self._path)
            return

        adapter = self._path / ADAPTER
        with _safe_writes.staging(self._path) as stage:
            (stage / ADAPTER).mkdir()
            self.write_model(weights, stage / ADAPTER)
            (stage / ADAPTER / _CARD).unlink(missing_ok=True)  # peft's own card, which names the base by its path
            self._publish(stage, step)
        console.say(f"The adapter is in {adapter}. Merging it into its base.")
        try:
            self._publish_merged(step, datasets)
        except Exception as error:  # whatever it is, the run folder gets the adapter as its model
            traceback.clear_frames(error.__traceback__)  # which frees the half-merged model
            self._publish_trained(weights, step, datasets)
            self._check_base(self._path)
            self._report_failed_merge(error)

    def _publish_trained(self, weights: dict[str, Tensor] | None, step: int, datasets: list[str]) -> None:
        with _safe_writes.staging(self._path) as stage:
            self.write_model(weights, stage)
            self._write_card(stage, datasets)
            self._publish(stage, step, keeps_adapter=self.merges)

    def _publish_merged(self, step: int, datasets: list[str]) -> None:
        with _safe_writes.staging(self._path, advice="") as stage:
            trusted = self._flags.trust_remote_code
            _weights.write_merged(self._path / ADAPTER, stage, self.model.tokenizer, trusted, self._save)
            self._rows.write(stage)
            self._write_card(stage, datasets)
            self._publish(stage, step, keeps_adapter=True)

    def _check_base(self, adapter: Path) -> None:
        try:
            models.check_base(str(adapter))
        except UserError as error:
            raise UserError(f"The base changed during this run, which has saved its adapter. {error}") from None

    def _report_failed_merge(self, error: Exception) -> None:
        """The run fails only if the user asked for the merged model."""
        cause = "out of memory" if console.is_out_of_memory(error) else console.first_line(error).rstrip(". ")
        message = (
            f"The merge failed ({cause}). The adapter is saved instead. To merge it later or on another machine: "
            f"plainrlhf merge {shlex.quote(str(self._path))} NEW_FOLDER"
        )
        if self._flags.merge_lora:
            raise UserError(message) from None
        console.warn(message)

    def _write_card(self, stage: Path, datasets: list[str]) -> None:
        (stage / _CARD).unlink(missing_ok=True)  # peft's own card
        if self._has_their_card():
            console.say(f"{self._path / _CARD} is not as we wrote it, so it stays as it is.")
            return
        with _optional("the model card"):
            base = data.base_model(self._flags.model) or self._flags.model
            _model_card.write(stage, self._folder.record, datasets, base, self.model)

    def _publish(self, stage: Path, step: int, keeps_adapter: bool = False) -> None:
        """Move the staged files into the run folder, in the place of the earlier model's. An edited card stays."""
        record = self._folder.record
        kept = [_CARD] if self._has_their_card() else []
        if keeps_adapter:
            kept += [name for name in record["model_files"] if name.startswith(f"{ADAPTER}/")]
        outdated = [name for name in record["model_files"] if name not in kept]
        _trained_rows.move_up(stage)
        new = _safe_writes.make_way(stage, record["written"], outdated)
        self._folder.write_record(written=record["written"] | new, model_files=[*kept, *new], model_step=step)
        _safe_writes.move_in(stage, new)

    def _has_their_card(self) -> bool:
        return (self._path / _CARD).exists() and not _overwriting.is_ours(
            self._path, _CARD, self._folder.record["written"]
        )


def _save_for_a_server(model: Any, tokenizer: Any, folder: Path) -> None:
    """The server has its own tokenizer, and of an adapter it takes the LoRA matrices alone."""
    if hasattr(model, "peft_config"):
        model.save_pretrained(folder, save_embedding_layers=False)
    else:
        model.save_pretrained(folder)


@contextlib.contextmanager
def _optional(what: str) -> Iterator[None]:
    """Turn any failure in this block into a warning, so that it does not cost the model."""
    try:
        yield
    except Exception as error:
        console.warn(f"could not write {what} ({console.first_line(error)}).")
