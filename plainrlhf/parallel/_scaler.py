"""fp16 loses small gradients, so its loss is scaled up for the backward pass."""

import torch
from torch import Tensor


class LossScaler:
    """torch's scaler, without its `step`, which stays a line of the script.

    torch adapts the scale right after a step. Here that waits until the scale is next needed.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._inner = torch.amp.GradScaler(device.type, 2.0**10, enabled=enabled)
        self._has_to_adapt = False
        self.gradients_are_scaled = False

    def scale(self, loss: Tensor) -> Tensor:
        self._adapt()
        self.gradients_are_scaled = self._inner.is_enabled()
        return self._inner.scale(loss)

    def unscale(self, optimizer: torch.optim.Optimizer) -> None:
        self._inner.unscale_(optimizer)
        self._has_to_adapt = True
        self.gradients_are_scaled = False

    def state_dict(self) -> dict[str, float]:
        self._adapt()
        return self._inner.state_dict()

    def load_state_dict(self, state: dict[str, float]) -> None:
        if state:
            self._inner.load_state_dict(state)

    def _adapt(self) -> None:
        if self._has_to_adapt:
            self._inner.update()
            self._has_to_adapt = False
