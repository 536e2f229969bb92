"""What `Workers` needs to know of a language model. Any other module, such as a value head, needs none of it."""

import abc
from typing import Any, NamedTuple

from torch import nn


class Workload(NamedTuple):
    """How much a run will compute, at most. Only a long run repays the time that compiling takes."""

    tokens: float = 0.0  # that go through the trained model
    decode_steps: int = 0  # of the sampler
    longest_row: int | None = None  # in tokens


class TunableModel(nn.Module, abc.ABC):
    """A model that has fast paths, computes under autocast, and can estimate its own memory."""

    entry_points: tuple[str, ...] = ("choose_paths",)  # FSDP gathers the weights for these methods, as for `forward`
    is_sharded = False
    is_compiled = False

    @abc.abstractmethod
    def choose_paths(self, workers: Any, workload: Workload) -> None:
        """Try the fast paths on the device that the model is on, and take those that work. `Workers` calls this."""

    @property
    @abc.abstractmethod
    def is_packing(self) -> bool:
        """True if a batch goes through the model as one row without padding."""

    @abc.abstractmethod
    def layers(self) -> list[nn.Module]:
        """The transformer's blocks, which are sharded and compiled one by one."""

    @property
    @abc.abstractmethod
    def knows_activations(self) -> bool:
        """False if the activations could not be counted, so that `pass_bytes` leaves them out."""

    @abc.abstractmethod
    def pass_bytes(self, tokens: int) -> float:
        """An estimate of the memory that a forward and a backward pass over so many tokens hold."""
