"""Tensors to files: gathered from their shards, and written as stock `from_pretrained` reads them."""

import functools
import json
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

from plainrlhf import data, models, parallel
from plainrlhf.console import UserError
from plainrlhf.runtime import _safe_writes

Save = Callable[[Any, Any, Path], None]  # as common.save_model
_SMALL = 2**16  # bytes


def whole(tensors: dict[str, Tensor], keep: bool, scratch: Path) -> dict[str, Tensor]:
    """Tensors on the CPU, gathered one at a time if they are sharded. Every process must call it; one keeps them.

    Each waits in a file in `scratch`, since all of them may not fit in memory.
    """
    gathered: dict[int, Tensor] = {}  # by identity, so that tied weights stay tied
    for tensor in tensors.values():
        if id(tensor) not in gathered:
            full = parallel.unsharded(tensor.detach())
            gathered[id(tensor)] = _mapped(full.cpu().contiguous(), scratch) if keep else torch.empty(0)
    return {name: gathered[id(tensor)] for name, tensor in tensors.items()}


def _mapped(tensor: Tensor, folder: Path) -> Tensor:
    if tensor.nbytes < _SMALL:
        return tensor
    with _safe_writes.explained(folder), tempfile.NamedTemporaryFile(dir=folder, prefix=".") as file:
        file.write(_as_bytes(tensor))
        file.flush()
        # The mapping outlives the file's name.
        return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def write_model(model: models.Model, weights: dict[str, Tensor] | None, folder: Path, save: Save | None) -> None:
    """Through the script's `save`, if it gave one. `weights` stand in for a sharded model's own."""
    trained = {name: weight for name, weight in model.hf.named_parameters() if weight.requires_grad}
    if not all((weights or trained)[name].isfinite().all() for name in trained):
        raise UserError("The weights are no longer finite, so they were not saved. Lower --learning-rate.")
    options: dict[str, object] = {"state_dict": weights, "max_shard_size": "2GB"}  # each is on the host at once
    if hasattr(model.hf, "peft_config"):
        if isinstance(model, models.Policy):  # which holds the stop ids
            model.core.generation_config.save_pretrained(folder)
        # It holds the embedding rows that it trained, and the whole matrix only if it came with one.
        options["save_embedding_layers"] = getattr(model.hf, "has_own_embeddings", False)
    # The options go onto the model, so that a `save` that knows nothing of shards still writes whole weights.
    vars(model.hf)["save_pretrained"] = functools.partial(model.hf.save_pretrained, **options)
    try:
        _save(model.hf, model.tokenizer.hf, folder, save)
    finally:
        del vars(model.hf)["save_pretrained"]
    _add_other_parts(model.hf, model.tokenizer, folder)
    if model.hf.has_rounded_base:
        (folder / models.BASE_FILE).write_text(json.dumps({"load_in_4bit": True}))


def _save(model: Any, tokenizer: Any, folder: Path, save: Save | None) -> None:
    if save:
        save(model, tokenizer, folder)
    else:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def _add_other_names(adapter: Path) -> None:
    """A multimodal model's classes name the layers in two ways, and peft silently skips names that it does not know."""
    inner = "base_model.model.model."
    tensors = safetensors.torch.load(adapter.read_bytes())
    twins = {key.replace(inner, f"{inner}language_model."): tensors[key].clone() for key in tensors if inner in key}
    safetensors.torch.save_file(tensors | twins, adapter, {"format": "pt"})


def write_merged(adapter: Path, folder: Path, tokenizer: data.Tokenizer, trusted: bool, save: Save | None) -> None:
    merged = models.merged(adapter, tokenizer, trusted)
    _save(merged, tokenizer.hf, folder, save)
    _add_other_parts(merged, tokenizer, folder)


def _add_other_parts(model: Any, tokenizer: data.Tokenizer, folder: Path) -> None:
    """Where only the language model was loaded, put its saved weights back among the others, under their own names."""
    for name, content in tokenizer.processor_files.items():
        (folder / name).write_bytes(content)
    if model.is_text_part and (adapter := folder / "adapter_model.safetensors").exists():
        return _add_other_names(adapter)
    if not (model.is_text_part and model.can_generate()):
        return None
    original = Path(transformers.utils.cached_file(model.name_or_path, "config.json"))
    ours = sorted(folder.glob("*.safetensors"))
    tensors = _read_mapped(original.parent.glob("model*.safetensors"))
    own_names = {name.replace("language_model.", ""): name for name in tensors}
    for name, tensor in _read_mapped(ours).items():
        tensors[own_names.get(name.replace("language_model.", ""), name)] = tensor
    write_tensors(tensors, folder / "whole")
    for path in [*ours, *folder.glob("*.safetensors.index.json")]:
        path.unlink()
    (folder / "whole").rename(folder / "model.safetensors")

    text = json.loads((folder / "config.json").read_text("utf-8"))
    text.pop("architectures")
    config = json.loads(original.read_text("utf-8")) | {key: text[key] for key in ("dtype", "tie_word_embeddings")}
    (folder / "config.json").write_text(json.dumps(config | {"text_config": text}, indent=2))


def _read_mapped(paths: Iterable[Path]) -> dict[str, Tensor]:
    return {name: tensor for path in paths for name, tensor in safetensors.torch.load_file(path).items()}


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """A safetensors file, with one tensor on the host at a time. The library's writer wants them all there at once."""
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        kind = str(tensor.dtype).removeprefix("torch.").replace("float", "f").replace("uint", "u").replace("int", "i")
        header[name] = {"dtype": kind.upper(), "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    spelled = json.dumps(header).encode()
    spelled += b" " * (-len(spelled) % 8)
    with path.open("wb") as file:
        file.write(len(spelled).to_bytes(8, "little") + spelled)
        for tensor in tensors.values():
            file.write(_as_bytes(tensor))


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
