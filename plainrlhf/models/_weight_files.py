"""The files that hold a model's weights: where they are, what they hold, and their checksums."""

import contextlib
import functools
import json
from pathlib import Path

import huggingface_hub
import transformers
from torch import Tensor

from plainrlhf import data
from plainrlhf._checksum import checksum

Shapes = dict[str, tuple[int, ...]]  # by a tensor's name in its file


def paths(name: str) -> list[Path]:
    """The files that `from_pretrained` reads for a full model. Empty unless all of them are on this machine."""
    with contextlib.suppress(OSError, ValueError, KeyError):  # `from_pretrained` will report a damaged index
        for file in ("model.safetensors", "pytorch_model.bin"):
            if single := _on_this_machine(name, file):
                return [single]
            if index := _on_this_machine(name, f"{file}.index.json"):
                shard_names = set(json.loads(index.read_bytes())["weight_map"].values())
                shards = [index.parent / shard for shard in sorted(shard_names)]
                return shards if all(shard.is_file() for shard in shards) else []
    return []


def _on_this_machine(name: str, file: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    cached = huggingface_hub.try_to_load_from_cache(name, file)
    return Path(cached) if isinstance(cached, str) else None


def tensors(name: str, device: str = "cpu") -> dict[str, Tensor]:
    """The stored tensors. They are mapped from their files, so they take no memory until they are read."""
    from transformers.modeling_utils import load_state_dict

    return {key: tensor for path in paths(name) for key, tensor in load_state_dict(path, device).items()}


def shapes(name: str) -> Shapes:
    """The shapes of the stored tensors, without downloading any. Empty if they cannot be known."""
    try:
        if Path(name).is_dir() or paths(name):
            return {key: tuple(tensor.shape) for key, tensor in tensors(name, "meta").items()}
        return _shapes_on_the_hub(name)
    except Exception:  # a damaged file, or no network. `from_pretrained` will report either
        return {}


@functools.cache
def _shapes_on_the_hub(name: str) -> Shapes:
    files = huggingface_hub.get_safetensors_metadata(name).files_metadata.values()
    return {key: tuple(tensor.shape) for file in files for key, tensor in file.tensors.items()}


def checksums(name: str) -> list[int]:
    """A checksum of each weight file of a full model."""
    return [_checksum(path) for path in paths(name)]


def fingerprint(name: str) -> str:
    """What run.json records of a model that has been loaded: checksums of an adapter's base, and of its own files."""
    base = data.base_model(name)
    if not base:
        return str([_checksums_beside(name, "config.json")])
    return str([_checksums_beside(base, "config.json"), _checksums_beside(name, "adapter_config.json")])


def _checksums_beside(name: str, config: str) -> list[int]:
    folder = Path(transformers.utils.cached_file(name, config)).parent
    files = sorted(folder.glob("*model*.safetensors")) or sorted(folder.glob("*model*.bin"))
    return [_checksum(file) for file in files]


def _checksum(path: Path) -> int:
    """A large file is read once, however often a run asks, for as long as the file is unchanged."""
    status = path.stat()
    return _cached_checksum(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@functools.cache
def _cached_checksum(path: Path, version: tuple[int, ...]) -> int:
    return checksum(path)
