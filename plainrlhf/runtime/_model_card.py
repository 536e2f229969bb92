"""The model card, and a run's flags as others may see them."""

import json
import os
import re
from pathlib import Path

import huggingface_hub

from plainrlhf import data, models
from plainrlhf.runtime._overwriting import Json

_OURS = (  # a card as we write it
    r"---\n((base_model|library_name|pipeline_tag): .*\n|tags:\n- plainrlhf\n- .*\n)+---\n\n"
    r"Trained with `.*` from plainrlhf\.\n\n```json\n[^`]*```\n"
    r"(\nIn transformers, .* this adapter .*`\.\n)?"  # earlier releases added this line
)


def _without_paths(value: object, is_path: bool = False) -> object:
    """A flag's value with local paths cut to their last part. A path flag stays whole only if it is a Hub id."""
    if isinstance(value, list):
        return [_without_paths(item, is_path) for item in value]
    if not isinstance(value, str):
        return value
    is_local = os.path.isabs(value) or os.path.exists(value.rpartition(":")[0] or value)
    if is_local or (is_path and not data.is_hub_id(value)):
        return Path(os.path.abspath(value)).name
    return value


def shown(record: Json) -> Json:
    """A run's flags without anything that would show its machine's folders or addresses."""
    return {
        name: _without_paths(value, name in record["paths"])
        for name, value in record["flags"].items()
        if not re.match("output_dir|vllm_", name)
    }


def is_ours(card: Path) -> bool:
    """True if a card is as we write it. This is for a card on the Hub, of which we have no checksum."""
    return bool(re.fullmatch(_OURS, card.read_text("utf-8", "replace")))


def write(folder: Path, record: Json, datasets: list[str], base: str, model: models.Model) -> None:
    is_scorer = isinstance(model, models.Scorer)
    is_adapter = (folder / "adapter_config.json").exists()
    metadata = huggingface_hub.ModelCardData(
        base_model=None if os.path.exists(base) else base,  # the Hub refuses a base that it does not have
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-classification" if is_scorer else "text-generation",
        tags=["plainrlhf", "reward-model" if is_scorer else record["algorithm"]],
    )
    facts = {
        "base_model": _without_paths(base),
        "data": ", ".join(str(_without_paths(name, is_path=True)) for name in datasets),
        "flags": shown(record),
    }
    # The facts are written as JSON, where no name can close the code block or start any markup.
    listing = json.dumps(facts, indent=1, ensure_ascii=False)
    script = re.sub(r"[`\r\n]", "_", record["script"])
    text = f"---\n{metadata.to_yaml()}\n---\n\nTrained with `{script}.py` from plainrlhf.\n\n```json\n{listing}\n```\n"
    (folder / "README.md").write_text(text, "utf-8", "backslashreplace")
