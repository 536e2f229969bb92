"""All that training changes, to and from a checkpoint: tensors for state.safetensors, and the rest as JSON.

A trained weight is stored under its name, and its optimizer state under NAME/exp_avg and so on.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import numbers
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from plainrlhf import console, models, records
from plainrlhf.console import UserError
from plainrlhf.parallel import Workers
from plainrlhf.runtime._optimizers import Optimizers, numbered
from plainrlhf.runtime._overwriting import Json

_RECORDS: dict[str, type] = {name: getattr(records, name) for name in ("Tokens", "Pair", "Labelled", "Prompt", "Batch")}
_NEWEST = 1000


def pack(value: object, path: str, tensors: dict[str, Tensor]) -> object:
    """`value` as JSON. Its tensors go into `tensors`, under names that start with `path`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, numbers.Integral):  # numpy's
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, Tensor):
        while path in tensors:
            path += "+"
        tensors[path] = value
        return {"__tensor__": path}
    if isinstance(value, list):
        return [pack(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
    if isinstance(value, tuple):
        return {"__tuple__": pack(list(value), path, tensors)}
    if isinstance(value, dict):
        packed = {key: pack(item, f"{path}/{key}", tensors) for key, item in value.items()}
        if all(isinstance(key, str) for key in packed):
            return packed
        return {"__items__": [[pack(key, path, tensors), item] for key, item in packed.items()]}
    if type(value) in _RECORDS.values():
        return {"__record__": type(value).__name__, "fields": pack(vars(value), path, tensors)}
    raise UserError(f"a checkpoint cannot hold {path}, a {type(value).__name__}. Use tensors, numbers, lists or dicts.")


def check(value: object, path: str = "run.state") -> None:
    """Refuse now what `pack` would refuse at a checkpoint. In a long list or dict, only the newest items are read."""
    if isinstance(value, dict):
        for key in itertools.islice(reversed(value), _NEWEST):
            check(value[key], f"{path}/{key}")
    else:
        pack(value[-_NEWEST:] if isinstance(value, list) else value, path, {})


def unpack(value: object, load: Callable[[str], Tensor]) -> Any:
    if isinstance(value, list):
        return [unpack(item, load) for item in value]
    if not isinstance(value, dict):
        return value
    if "__tensor__" in value:
        return load(value["__tensor__"])
    if "__tuple__" in value:
        return tuple(unpack(value["__tuple__"], load))
    if "__record__" in value:
        record: object = object.__new__(_RECORDS[value["__record__"]])
        vars(record).update(unpack(value["fields"], load))
        return record
    if "__items__" in value:
        return dict(unpack(value["__items__"], load))
    return {key: unpack(item, load) for key, item in value.items()}


class _File:
    """An open state.safetensors."""

    def __init__(self, opened: safetensors.safe_open) -> None:
        self._opened = opened
        self.names = set(opened.keys())

    def load(self, name: str) -> Tensor:
        return self._opened.get_tensor(name).clone()

    def load_like(self, weight: Any, name: str) -> Tensor:
        """Load a tensor onto the weight's device. If it has the weight's shape, it is also sharded as the weight is."""
        saved = self.load(name).to(weight.device)
        if not hasattr(weight, "placements") or saved.shape != weight.shape:
            return saved
        return torch.distributed.tensor.distribute_tensor(
            saved, weight.device_mesh, weight.placements, src_data_rank=None
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[_File]:
    try:
        with safetensors.safe_open(path, "pt") as opened:
            yield _File(opened)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise UserError(f"--resume cannot load {path} ({console.first_line(error)}). Move that folder away.") from None


class TrainingState:
    """What `run.start` was given, sorted by how it is saved."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.trained: dict[str, Tensor] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self._tensors: dict[str, Tensor] = {}  # frozen copies, buffers, and weights that only an optimizer knows of
        self._objects: dict[str, Any] = {}  # whatever else has a state_dict
        for name, each in given.items():
            members = each.members if isinstance(each, Optimizers) else [each]
            for own_name, member in numbered(name, "-", members).items():
                self._sort_in(own_name, Workers.unwrap(member), Workers.unwrap(given["model"]))

        self._names = {id(weight): name for name, weight in self.trained.items()}
        for name, optimizer in self.optimizers.items():
            for index, weight in enumerate(_weights(optimizer)):
                if weight.requires_grad and id(weight) not in self._names:
                    self._names[id(weight)] = f"{name}.{index}"
                    self._tensors[f"{name}.{index}"] = weight
        self._first_groups = {name: [*map(_settings, each.param_groups)] for name, each in self.optimizers.items()}
        self.pack({})  # what cannot be saved is refused now, and not at the first checkpoint

    def _sort_in(self, name: str, thing: object, model: nn.Module) -> None:
        if isinstance(thing, Optimizer):
            self.optimizers[name] = thing
        elif isinstance(thing, Tensor):
            self._tensors[name] = thing
        elif isinstance(thing, nn.Module):
            self.trained |= {key: weight for key, weight in thing.named_parameters(name) if weight.requires_grad}
            self._tensors |= {f"{name}.{key}": tensor for key, tensor in _untrained(thing, model).items()}
        elif hasattr(thing, "load_state_dict"):
            self._objects[name] = thing
        else:
            raise UserError(f"run.start({name}=...) needs a tensor, or something with a state_dict. Use run.state.")

    def misses(self, optimizer: Optimizer) -> bool:
        """True if this optimizer updates weights that checkpoints hold, while they do not hold the optimizer itself."""
        is_kept = optimizer in self.optimizers.values()
        return not is_kept and any(id(weight) in self._names for weight in _weights(optimizer))

    def pack(self, tensors: dict[str, Tensor]) -> Json:
        tensors |= self.trained
        states = {name: each.state_dict() for name, each in sorted(self._objects.items())}
        return {
            "tensors": pack(self._tensors, "tensors", tensors),
            "objects": pack(states, "objects", tensors),
            "optimizers": {name: self._pack_optimizer(name, tensors) for name in self.optimizers},
        }

    def _pack_optimizer(self, name: str, tensors: dict[str, Tensor]) -> Json:
        rest = self.optimizers[name].state_dict()
        weights = _weights(self.optimizers[name])
        state = {}
        for index, of_weight in rest.pop("state").items():
            if weight_name := self._names.get(id(weights[index])):
                state[weight_name] = pack(of_weight, weight_name, tensors)
        # Only the settings that training has changed are saved, so that an edit of the others in a script takes effect.
        groups = zip(self._first_groups[name], rest.pop("param_groups"), strict=False)
        changed = [_changed_settings(first, group) for first, group in groups]
        return {"state": state, "groups": pack(changed, name, tensors), "rest": pack(rest, name, tensors)}

    @torch.no_grad()
    def restore(self, path: Path, packed: Json | None) -> None:
        with reading(path) as file:
            stored_weights = {name for name in file.names if "/" not in name}
            if differing := stored_weights ^ set(self.trained):
                raise RuntimeError(f"it does not fit the model at {min(differing)}")
            for name, weight in self.trained.items():
                weight.copy_(file.load_like(weight, name))

            packed = packed or _first_layout(file.names)
            stored = packed["tensors"] | packed["objects"] | packed["optimizers"]
            if absent := [name for name in (*self._tensors, *self._objects, *self.optimizers) if name not in stored]:
                console.warn(f"--resume: {path.parent} does not hold {absent[0]}, which starts afresh.")
            for name in self._tensors.keys() & packed["tensors"].keys():
                self._tensors[name].copy_(file.load_like(self._tensors[name], stored[name]["__tensor__"]))
            for name in self.optimizers.keys() & packed["optimizers"].keys():
                self._restore_optimizer(self.optimizers[name], stored[name], file)
            for name in self._objects.keys() & packed["objects"].keys():
                self._objects[name].load_state_dict(unpack(stored[name], file.load))

    def _restore_optimizer(self, optimizer: Optimizer, packed: Json, file: _File) -> None:
        state = {}
        for index, weight in enumerate(_weights(optimizer)):
            if saved := packed["state"].get(self._names.get(id(weight))):
                state[index] = unpack(saved, functools.partial(file.load_like, weight))
        groups = optimizer.state_dict()["param_groups"]
        for group, changed in zip(groups, unpack(packed["groups"], file.load), strict=False):
            group |= changed
        optimizer.load_state_dict(unpack(packed["rest"], file.load) | {"state": state, "param_groups": groups})


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _settings(group: dict[str, object]) -> dict[str, object]:
    return {key: copy.copy(value) for key, value in group.items() if key != "params"}


def _changed_settings(first: dict[str, object], group: dict[str, object]) -> dict[str, object]:
    """The settings of a parameter group that differ from its `first` ones. A tensor may have changed in place."""
    return {key: now for key, now in _settings(group).items() if isinstance(now, Tensor) or first.get(key) != now}


def _untrained(module: nn.Module, model: nn.Module) -> dict[str, Tensor]:
    """The tensors of a module that a script may change without training them, such as a reference that it updates."""
    if not isinstance(module, models.Model):
        return {name: each for name, each in module.state_dict(keep_vars=True).items() if not each.requires_grad}
    if any(weight.requires_grad for weight in module.parameters()):
        return {}
    # Under LoRA, a frozen copy shares the base's weights with the trained model, and those never change.
    base = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    return {name: weight for name, weight in module.named_parameters() if name not in base}


def _first_layout(names: set[str]) -> Json:
    """The "kept" entry that the first release's state.json lacks. It had one optimizer, with only tensors as state."""
    state: Json = {}
    for name in sorted(names):
        weight, slash, key = name.partition("/")
        if slash:
            state.setdefault(weight, {})[key] = {"__tensor__": name}
    return {"tensors": {}, "objects": {}, "optimizers": {"optimizer": {"state": state, "groups": [], "rest": {}}}}
