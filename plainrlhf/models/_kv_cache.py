"""Keys and values that outlive a call of the sampler, for prompts that go on from its sequences."""

import numpy as np
from torch import Tensor, nn

Layers = dict[nn.Module, tuple[Tensor, ...]]  # each one's keys and values: (slots, room, heads, size)


class KVCache:
    """Give the same one to `sample_episodes` turn after turn, and a new one once the weights have changed."""

    def __init__(self) -> None:
        self.keep({}, [])

    def keep(self, layers: Layers, sequences: list[tuple[list[int], int]]) -> None:
        """Each sequence is the ids that were read, and the place of its first key."""
        self.layers = layers
        self._sequences = [(_as_bytes(ids), range(start, start + len(ids))) for ids, start in sequences]

    def places_for(self, prompt: list[int]) -> range:
        """Of the longest sequence that it starts with. Its last token is read anew, for the next one's logits."""
        start = _as_bytes(prompt[:-1])
        return max((places for ids, places in self._sequences if start.startswith(ids)), key=len, default=range(0))


def _as_bytes(ids: list[int]) -> bytes:
    return np.array(ids, np.int32).tobytes()
