"""All that training changes, to and from a checkpoint: tensors for state.safetensors, and the rest as JSON.

A trained weight is stored under its name, and its optimizer state under NAME/exp_avg and so on.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import numbers
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

import console
import models
from console import UserError
from parallel import Workers
from runtime import _saving
from runtime._optimizers import Optimizers


def pack(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON. Its tensors go into `tensors`, under names that start with `path`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor):
        while path in tensors:
            path += "+"
        tensors[path] = value
        return {"__tensor__": path}
    if isinstance(value, list | tuple):
        items = [pack(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"__tuple__": items}
    if isinstance(value, dict):
        packed = {key: pack(item, f"{path}/{key}", tensors) for key, item in value.items()}
        if all(isinstance(key, str) for key in packed):
            return packed
        return {"__items__": [[pack(key, path, tensors), item] for key, item in packed.items()]}
    if isinstance(value, numbers.Real):  # numpy's
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise UserError(f"a checkpoint cannot hold {path}, a {type(value).__name__}. Use tensors, numbers, lists or dicts.")


def unpack(value: Any, load: Callable[[dict[str, Any]], Tensor]) -> Any:
    if isinstance(value, list):
        return [unpack(item, load) for item in value]
    if not isinstance(value, dict):
        return value
    if "__tensor__" in value:
        return load(value)
    if "__tuple__" in value:
        return tuple(unpack(value["__tuple__"], load))
    if "__items__" in value:
        return dict(unpack(value["__items__"], load))
    return {key: unpack(item, load) for key, item in value.items()}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise UserError(f"--resume cannot load {path} ({console.first_line(error)}). Move that folder away.") from None


class Kept:
    """What `run.start` was given."""

    def __init__(self, given: dict[str, Any], trained: dict[str, Tensor] | None = None) -> None:
        given = {
            name + f"-{number}" * (number > 1): Workers.unwrap(member)
            for name, each in given.items()
            for number, member in enumerate(each.members if isinstance(each, Optimizers) else [each], 1)
        }
        self.optimizers = {name: each for name, each in given.items() if isinstance(each, torch.optim.Optimizer)}
        self._first_groups = {name: [*map(_settings, each.param_groups)] for name, each in self.optimizers.items()}
        modules = {name: each for name, each in given.items() if isinstance(each, nn.Module)}
        named = (pair for prefix, module in modules.items() for pair in module.named_parameters(prefix))
        self.trained = trained or {name: weight for name, weight in named if weight.requires_grad}
        self._names = {id(weight): name for name, weight in self.trained.items()}

        # What else is restored in place: frozen copies, buffers, and weights that only an optimizer knows of.
        self._tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
        for prefix, module in modules.items():
            self._tensors |= {f"{prefix}.{name}": each for name, each in _untrained(module, modules["model"]).items()}
        for prefix, each in self.optimizers.items():
            for index, weight in enumerate(_weights(each)):
                if weight.requires_grad and id(weight) not in self._names:
                    self._names[id(weight)] = f"{prefix}.{index}"
                    self._tensors[f"{prefix}.{index}"] = weight
        self._objects = {name: given[name] for name in given.keys() - {*self.optimizers, *modules, *self._tensors}}
        for name, each in self._objects.items():
            if not hasattr(each, "load_state_dict"):
                raise UserError(f"run.start({name}=...) needs a tensor, or something with a state_dict. Use run.state.")
        self.pack({})  # what cannot be saved is refused now, and not at the first checkpoint

    def is_changed_by(self, optimizer: torch.optim.Optimizer) -> bool:
        return any(id(weight) in self._names for weight in _weights(optimizer))

    def pack(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        tensors |= self.trained
        packed = {
            "tensors": pack(self._tensors, "tensors", tensors),
            "objects": pack(
                {name: each.state_dict() for name, each in sorted(self._objects.items())}, "objects", tensors
            ),
        }
        return packed | {"optimizers": {name: self._pack_optimizer(name, tensors) for name in self.optimizers}}

    def _pack_optimizer(self, name: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
        optimizer = self.optimizers[name]
        rest, names = optimizer.state_dict(), [self._names.get(id(weight)) for weight in _weights(optimizer)]
        state = {names[i]: pack(each, str(names[i]), tensors) for i, each in rest.pop("state").items() if names[i]}
        # Only the settings that training has changed, so that an edit of the others in the script takes effect.
        changed = [
            {key: now for key, now in _settings(group).items() if isinstance(now, Tensor) or first.get(key) != now}
            for first, group in zip(self._first_groups[name], rest.pop("param_groups"), strict=False)
        ]
        return {"state": state, "groups": pack(changed, name, tensors), "rest": pack(rest, name, tensors)}

    @torch.no_grad()
    def restore(self, path: Path, packed: dict[str, Any] | None) -> None:
        with reading(path) as file:
            stored = set(file.keys())
            if differing := {name for name in stored if "/" not in name} ^ set(self.trained):
                raise RuntimeError(f"it does not fit the model at {min(differing)}")
            for name, weight in self.trained.items():
                weight.copy_(_saving.like(weight, file.get_tensor(name)))
            packed = packed or _first_layout(stored)

            def load(entry: dict[str, Any]) -> Tensor:
                return file.get_tensor(entry["__tensor__"]).clone()

            kinds = {"tensors": self._tensors, "objects": self._objects, "optimizers": self.optimizers}
            if absent := [name for kind, ours in kinds.items() for name in ours if name not in packed[kind]]:
                console.warn(f"--resume: {path.parent} does not hold {absent[0]}, which starts afresh.")
            for name in self._tensors.keys() & packed["tensors"].keys():
                self._tensors[name].copy_(_saving.like(self._tensors[name], load(packed["tensors"][name])))
            for name in self.optimizers.keys() & packed["optimizers"].keys():
                self._restore_optimizer(self.optimizers[name], packed["optimizers"][name], load)
            for name in self._objects.keys() & packed["objects"].keys():
                self._objects[name].load_state_dict(unpack(packed["objects"][name], load))

    def _restore_optimizer(self, optimizer: Any, packed: dict[str, Any], load: Callable[[Any], Tensor]) -> None:
        state = {}
        for index, weight in enumerate(_weights(optimizer)):
            if saved := packed["state"].get(self._names.get(id(weight))):
                state[index] = unpack(saved, functools.partial(_load_like, weight, load))
        groups = optimizer.state_dict()["param_groups"]
        for group, changed in zip(groups, unpack(packed["groups"], load), strict=False):
            group |= changed
        optimizer.load_state_dict(unpack(packed["rest"], load) | {"state": state, "param_groups": groups})


def _load_like(weight: Tensor, load: Callable[[Any], Tensor], entry: dict[str, Any]) -> Tensor:
    return _saving.like(weight, load(entry))


def _weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.copy(value) for key, value in group.items() if key != "params"}


def _untrained(module: nn.Module, model: nn.Module) -> dict[str, Tensor]:
    """What a script may change in a module without training it."""
    if not isinstance(module, models.Model):
        return {name: each for name, each in module.state_dict(keep_vars=True).items() if not each.requires_grad}
    if any(weight.requires_grad for weight in module.parameters()):
        return {}
    base = {name for name, weight in model.named_parameters() if not weight.requires_grad}  # the same under LoRA
    return {name: weight for name, weight in module.named_parameters() if name not in base}


def _first_layout(names: set[str]) -> dict[str, Any]:
    """A state.json without "kept" belongs to one optimizer whose state is all tensors."""
    state: dict[str, Any] = {}
    for weight, _, key in (name.partition("/") for name in sorted(names) if "/" in name):
        state.setdefault(weight, {})[key] = {"__tensor__": f"{weight}/{key}"}
    return {"tensors": {}, "objects": {}, "optimizers": {"optimizer": {"state": state, "groups": [], "rest": {}}}}
