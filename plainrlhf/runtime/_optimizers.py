"""Other optimizers in the place of a script's one AdamW."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from plainrlhf.console import UserError
from plainrlhf.parallel import Workers, local

_Value = TypeVar("_Value")


class Optimizers:
    """Several optimizers as one, such as Muon for the matrices and AdamW for the rest."""

    def __init__(self, *members: torch.optim.Optimizer) -> None:
        self.members = members

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    def zero_grad(self) -> None:
        for member in self.members:
            member.zero_grad()

    def step(self) -> None:
        for member in self.members:
            member.step()


class OnShards:
    """Wraps an optimizer that knows nothing of FSDP, such as bitsandbytes'. Each process updates its own shards."""

    def __init__(
        self, make: Callable[[list[Tensor]], torch.optim.Optimizer], weights: Iterable[Tensor], workers: Workers
    ) -> None:
        self._workers = workers
        trained = [weight for weight in weights if weight.requires_grad]
        self._shards = {weight: local(weight).detach().requires_grad_() for weight in trained}
        self._inner = make(list(self._shards.values()))
        self.param_groups: list[dict[str, Any]] = [{"params": trained, "lr": self._inner.param_groups[0]["lr"]}]

    def zero_grad(self) -> None:
        for weight, shard in self._shards.items():
            weight.grad = shard.grad = None

    def step(self) -> None:
        for weight, shard in self._shards.items():
            shard.data = local(weight).detach()
            shard.grad = None
            if weight.grad is not None and shard.numel():
                shard.grad = local(weight.grad)
        self._inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self._inner.step()

    def state_dict(self) -> list[Any]:
        own = tree_map_only(Tensor, Tensor.cpu, self._inner.state_dict())
        return self._workers.gather(own) if self._workers.flags.fsdp else [own]

    def load_state_dict(self, states: list[Any]) -> None:
        shards = self._workers.count if self._workers.flags.fsdp else 1
        if len(states) != shards:
            raise UserError(
                f"--resume: the optimizer was saved in {len(states)} shards. Use the same processes and --fsdp."
            )
        self._inner.load_state_dict(states[self._workers.rank % shards])


def numbered(name: str, separator: str, values: Iterable[_Value]) -> dict[str, _Value]:
    """Name the values. The first gets the bare name, and the others get a number after it, from 2."""
    named = {}
    for number, value in enumerate(values, 1):
        named[name if number == 1 else f"{name}{separator}{number}"] = value
    return named


def learning_rates(optimizer: torch.optim.Optimizer | Optimizers | OnShards) -> dict[str, float]:
    """Each parameter group's learning rate, under its key in the log: learning_rate, learning_rate/2 and so on."""
    return numbered("learning_rate", "/", [group["lr"] for group in optimizer.param_groups])
