"""Tensors to files: gathered from their shards, and written as stock `from_pretrained` reads them."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from plainrlhf import data, models, parallel
from plainrlhf.console import UserError
from plainrlhf.runtime import _safe_writes

Save = Callable[[Any, Any, Path], None]  # a function like common.save_model
_SMALL = 2**16  # bytes. A smaller tensor stays in memory


def whole(tensors: dict[str, Tensor], keep: bool, scratch: Path) -> dict[str, Tensor]:
    """Gather sharded tensors onto the CPU, one at a time. Every process calls this, and one process `keep`s them.

    Each large tensor is mapped from a temporary file in `scratch`, since together they may not fit in memory.
    """
    gathered: dict[int, Tensor] = {}  # by identity, so that tied weights stay tied
    for tensor in tensors.values():
        if id(tensor) not in gathered:
            full = parallel.unsharded(tensor.detach())
            gathered[id(tensor)] = _mapped(full.cpu().contiguous(), scratch) if keep else torch.empty(0)
    return {name: gathered[id(tensor)] for name, tensor in tensors.items()}


def cast(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Tensors on the CPU, in `dtype`. Tied weights stay tied, so that they are written once."""
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    copies = {identity: tensor.detach().to("cpu", dtype) for identity, tensor in distinct.items()}
    return {name: copies[id(tensor)] for name, tensor in tensors.items()}


def _mapped(tensor: Tensor, folder: Path) -> Tensor:
    if tensor.nbytes < _SMALL:
        return tensor
    with _safe_writes.explained(folder), tempfile.NamedTemporaryFile(dir=folder, prefix=".") as file:
        file.write(_as_bytes(tensor))
        file.flush()
        # The mapping outlives the file's name.
        return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def write_model(model: models.Model, weights: dict[str, Tensor] | None, folder: Path, save: Save) -> None:
    """Write a model or an adapter through `save`. `weights` stand in for the model's own, which may be sharded."""
    trained = {name: weight for name, weight in model.hf.named_parameters() if weight.requires_grad}
    # A sum is finite only if all its terms are, and it is much faster than a test of each term.
    if not all((weights or trained)[name].sum(dtype=torch.float32).isfinite() for name in trained):
        raise UserError("The weights are no longer finite, so they were not saved. Lower --learning-rate.")
    is_adapter = hasattr(model.hf, "peft_config")
    if is_adapter and isinstance(model, models.Policy):  # peft does not save the generation config, with the stop ids
        model.core.generation_config.save_pretrained(folder)
    with _saving(model.hf, weights):
        save(model.hf, model.tokenizer.hf, folder)
    if not is_adapter:
        _put_back_unused_parts(model.origin, folder)
    elif model.origin.whole_config:
        _add_multimodal_names(folder / "adapter_model.safetensors")
    _add_side_files(model.origin, model.tokenizer, folder)


@contextlib.contextmanager
def _saving(model: Any, weights: dict[str, Tensor] | None) -> Iterator[None]:
    """In this block `save_pretrained` writes `weights`, so that common.save_model needs to know nothing of FSDP."""
    # The host holds one file's tensors at a time, so the files are kept small.
    vars(model)["save_pretrained"] = functools.partial(model.save_pretrained, state_dict=weights, max_shard_size="2GB")
    try:
        yield
    finally:
        del vars(model)["save_pretrained"]


def write_merged(adapter: Path, folder: Path, tokenizer: data.Tokenizer, trusted: bool, save: Save) -> None:
    merged, origin = models.merged(adapter, tokenizer, trusted)
    save(merged, tokenizer.hf, folder)
    _put_back_unused_parts(origin, folder)
    _add_side_files(origin, tokenizer, folder)


def _add_side_files(origin: models.Origin, tokenizer: data.Tokenizer, folder: Path) -> None:
    origin.write(folder)
    for name, content in tokenizer.processor_files.items():
        (folder / name).write_bytes(content)


def _add_multimodal_names(adapter: Path) -> None:
    """Store each tensor under the multimodal class's name too, since peft skips a name that it cannot place."""
    if not adapter.exists():
        return
    short = "base_model.model.model."
    long = f"{short}language_model."
    tensors = safetensors.torch.load(adapter.read_bytes())
    twins = {key.replace(short, long): tensor.clone() for key, tensor in tensors.items() if short in key}
    safetensors.torch.save_file(tensors | twins, adapter, {"format": "pt"})


def _put_back_unused_parts(origin: models.Origin, folder: Path) -> None:
    """Make a saved language model whole again, with the base's tensors that it never ran, under the base's names."""
    if not origin.stored_names or not (origin.carried or origin.whole_config):
        return
    saved_files = sorted(folder.glob("model*.safetensors"))
    stored_name = {name.replace("language_model.", ""): name for name in origin.stored_names}
    tensors = dict(origin.carried)
    for path in saved_files:
        for name, tensor in safetensors.torch.load_file(path).items():
            tensors[stored_name.get(name.replace("language_model.", ""), name)] = tensor
    write_tensors(tensors, folder / "whole")
    for path in saved_files:
        path.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    (folder / "whole").rename(folder / "model.safetensors")

    if origin.whole_config:
        text_config = json.loads((folder / "config.json").read_text("utf-8"))
        del text_config["architectures"]
        shared = {key: text_config[key] for key in ("dtype", "tie_word_embeddings")}
        config = origin.whole_config | shared | {"text_config": text_config}
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file with one tensor on the host at a time. The library's writer needs all there at once."""
    # With the widest dtypes first, each tensor starts at a multiple of its item size.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end + tensor.nbytes]
        header[name] = {"dtype": _dtype_name(tensor.dtype), "shape": tensor.shape, "data_offsets": offsets}
        end += tensor.nbytes
    spelled = json.dumps(header).encode()
    spelled += b" " * (-len(spelled) % 8)
    with path.open("wb") as file:
        file.write(len(spelled).to_bytes(8, "little") + spelled)
        for tensor in tensors.values():
            file.write(_as_bytes(tensor))


def _dtype_name(dtype: torch.dtype) -> str:
    """The name that safetensors has for a dtype, such as BF16 for torch.bfloat16."""
    name = str(dtype).removeprefix("torch.")
    return name.replace("float", "f").replace("uint", "u").replace("int", "i").upper()


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
