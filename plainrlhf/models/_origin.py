"""Where a model's weights came from. Every saved model records its base, and an adapter is refused on any other."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from plainrlhf import data
from plainrlhf.console import UserError
from plainrlhf.models import _weight_files

BASE_FILE = "base_weights.json"
_EARLIER_FILES = ("adapter_base.json", "run.json", "state.json")  # where earlier releases recorded --load-in-4bit


@dataclass(frozen=True)
class Origin:
    """What saving a model has to know of its base. It is all read at the start, since the base may change or go."""

    fingerprint: list[int] = field(default_factory=list)  # a checksum of each of the base's weight files
    is_4bit: bool = False  # the base was quantized to 4 bits as it was loaded
    whole_config: dict[str, Any] | None = None  # of a multimodal base, if only its language model was loaded
    stored_names: list[str] = field(default_factory=list)  # of the base's tensors, if the model is saved in full
    carried: dict[str, Tensor] = field(default_factory=dict)  # those of them that are saved without being used

    def write(self, folder: Path) -> None:
        facts = {"fingerprint": self.fingerprint, "load_in_4bit": self.is_4bit}
        (folder / BASE_FILE).write_text(json.dumps(facts), encoding="utf-8")


def _text_of(model: str, file: str) -> str | None:
    with contextlib.suppress(OSError):
        return Path(transformers.utils.cached_file(model, file)).read_text("utf-8")
    return None


def has_4bit_base(adapter: str) -> bool:
    """True if the adapter was trained with --load-in-4bit."""
    for file in (BASE_FILE, *_EARLIER_FILES):
        if text := _text_of(adapter, file):
            return '"load_in_4bit": true' in text
    return False


def check_base(adapter: str) -> None:
    """Refuse an adapter whose base has other weights than it was trained on. Other trainers record no fingerprint."""
    text = _text_of(adapter, BASE_FILE)
    if text is None:
        return
    try:
        recorded = json.loads(text)["fingerprint"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{adapter}: its {BASE_FILE} is damaged. Copy the adapter again.") from None
    base = str(data.base_model(adapter))
    now = _weight_files.checksums(base)
    awaits_download = not now and not Path(base).is_absolute()
    if recorded and now != recorded and not awaits_download:
        raise UserError(
            f"The adapter {adapter} was trained on other weights than its base {base} holds now. Put those weights "
            "back, or write where a copy of them is as base_model_name_or_path in its adapter_config.json."
        )
