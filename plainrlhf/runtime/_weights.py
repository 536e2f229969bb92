"""Tensors to files: gathered from their shards, and written as stock `from_pretrained` reads them."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from plainrlhf import models, parallel
from plainrlhf.console import UserError
from plainrlhf.runtime import _safe_writes

Save = Callable[[Any, Any, Path], None]  # as common.save_model
_SMALL = 2**16  # bytes


def whole(tensors: dict[str, Tensor], keep: bool, scratch: Path | None) -> dict[str, Tensor]:
    """Tensors on the CPU, gathered one at a time if they are sharded. Every process must call it; one keeps them.

    With `scratch`, each waits in a file there, since all of them may not fit in memory.
    """
    gathered: dict[int, Tensor] = {}  # by identity, so that tied weights stay tied
    for tensor in tensors.values():
        if id(tensor) not in gathered:
            full = parallel.unsharded(tensor.detach())
            gathered[id(tensor)] = _mapped(full.cpu().contiguous(), scratch) if keep else torch.empty(0)
    return {name: gathered[id(tensor)] for name, tensor in tensors.items()}


def _mapped(tensor: Tensor, folder: Path | None) -> Tensor:
    if not folder or tensor.nbytes < _SMALL:
        return tensor
    with _safe_writes.explained(folder), tempfile.NamedTemporaryFile(dir=folder, prefix=".") as file:
        file.write(tensor.flatten().view(torch.uint8).numpy().data)
        file.flush()
        # The mapping outlives the file's name.
        return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def write_model(model: models.Model, weights: dict[str, Tensor] | None, folder: Path, save: Save | None) -> None:
    """Through the script's `save`, if it gave one. `weights` stand in for a sharded model's own."""
    trained = {name: weight for name, weight in model.hf.named_parameters() if weight.requires_grad}
    if not all((weights or trained)[name].isfinite().all() for name in trained):
        raise UserError("The weights are no longer finite, so they were not saved. Lower --learning-rate.")
    options: dict[str, object] = {"state_dict": weights}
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
    if not model.hf.is_text_part:
        for name, content in model.tokenizer.processor_files.items():
            (folder / name).write_bytes(content)
    elif (adapter := folder / "adapter_model.safetensors").exists():
        _add_other_names(adapter)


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


def merge_adapter(model: models.Model, folder: Path, trust_remote_code: bool, save: Save | None) -> None:
    """Replace the adapter that was saved in `folder` with the merged model."""
    merged = models.merged(folder, model.tokenizer, model.hf, trust_remote_code)
    for path in folder.glob("adapter_*"):
        path.unlink()
    _save(merged, model.tokenizer.hf, folder, save)


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """safetensors refuses shared memory, such as the one table of an 8-bit optimizer, so that is copied."""
    apart = {}
    storages = set()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    safetensors.torch.save_file(apart, path)
