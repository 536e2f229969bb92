"""`plainrlhf merge`: write an adapter's merged model to a new folder."""

from pathlib import Path
from typing import Any

import filelock

from plainrlhf import console, data
from plainrlhf.console import UserError
from plainrlhf.runtime import _folder, _overwriting, _past_runs, _safe_writes, _weights
from plainrlhf.runtime._trained_rows import TrainedRows


def merge(adapter: str, output: Path, trust_remote_code: bool) -> None:
    tokenizer = data.load_tokenizer(adapter, "ADAPTER", trust_remote_code=trust_remote_code)
    if not (Path(adapter).is_dir() and data.base_model(adapter)):
        raise UserError(f"{adapter} is no adapter's folder. A model that is already merged can be used as it is.")
    _past_runs.warn_of_newer_weights(adapter)
    left_by_a_kill = (_safe_writes.STAGE, _folder.LOCK)
    if output.is_file() or any(path.name not in left_by_a_kill for path in output.glob("*")):
        raise UserError(f"{output} is not empty. Name a new folder.")
    lock = filelock.FileLock(output / _folder.LOCK, timeout=0)
    with _safe_writes.explained(output, "Name another folder."):
        output.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another command is writing to {output}. Name a new folder.") from None

    try:
        with _safe_writes.staging(output, "Free some space, and repeat the command.") as stage:
            _weights.write_merged(Path(adapter), stage, tokenizer, trust_remote_code, _save)
            TrainedRows([adapter]).write(stage)
            _safe_writes.move_in(stage, _overwriting.files_in(stage))
    except (RuntimeError, MemoryError) as error:
        if not console.is_out_of_memory(error):
            raise
        raise UserError("out of memory. A merge needs 4 bytes of host memory for each weight of the model.") from None
    finally:
        lock.release()
        (output / _folder.LOCK).unlink(missing_ok=True)
    console.say(f"model: {output}")


def _save(model: Any, tokenizer: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
