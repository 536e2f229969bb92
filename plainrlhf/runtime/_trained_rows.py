"""The hashes of the prompts and rows that a model was trained on, in all its stages. They travel with its weights."""

from pathlib import Path

import numpy as np

from plainrlhf import console, data
from plainrlhf.runtime import _past_runs

FILE = "trained_prompts.npy"


def trained_prompts(model: str | Path) -> np.ndarray | None:
    """The hashes for a folder of weights, with those of an adapter's base. None if none are known."""
    folder = Path(model).expanduser()
    found = [_read(_folder_with_hashes(folder))]
    if (folder / "adapter_config.json").is_file():  # another trainer may have made the adapter, on a model of ours
        found.append(_read(Path(data.base_model(str(folder)) or folder)))
    return _union(found)


def _folder_with_hashes(model: Path) -> Path:
    """Earlier releases kept the hashes in the run folder alone, and not in its checkpoints, best/ or adapter/."""
    if (model / FILE).exists():
        return model
    run = _past_runs.run_folder_of(model)
    own_record = _past_runs.record_of(str(model)) or {}
    run_record = _past_runs.record_of(str(run)) or {}
    return run if own_record.get("id") == run_record.get("id") else model


def _read(folder: Path) -> np.ndarray | None:
    if not (folder / FILE).exists():
        return None
    try:
        return np.load(folder / FILE)
    except (OSError, ValueError, EOFError):
        console.warn(f"{folder / FILE} is damaged, so the rows that this model was trained on are not known.")
        return None


def _union(hashes: list[np.ndarray | None]) -> np.ndarray | None:
    known = [each for each in hashes if each is not None]
    return np.unique(np.concatenate(known)) if known else None


class TrainedRows:
    """The rows of `train`, and all that the `earlier` models were trained on."""

    def __init__(self, earlier: list[str | Path], train: data.Dataset | None = None) -> None:
        self._earlier = [trained_prompts(model) for model in earlier]  # read now, since those folders may go
        self._train = train

    def write(self, folder: Path) -> None:
        own = None if self._train is None else self._train.row_hashes  # a stream's grow as it is read
        hashes = _union([*self._earlier, own])
        if hashes is not None:
            np.save(folder / FILE, hashes)


def move_up(stage: Path) -> None:
    """Move staged hashes into the run folder. They are not listed among the model's files, so no upload has them."""
    if (stage / FILE).exists():
        (stage / FILE).replace(stage.parent / FILE)


def are_other_rows(folder: Path, train: data.Dataset) -> bool:
    """True if the run in `folder` knows neither the prompt nor the source row of most examples in `train`."""
    known = _read(folder)
    if known is None or train.streaming:
        return False
    return bool(train.is_among(known).mean() < 0.5)
