"""A small game for agent.py: three rooms, each with gold behind one coloured door and a wolf behind the other.

python agent.py --config examples/doors.toml
"""

import random

_COLOURS = ("red", "blue", "green", "black", "white")
_ROOMS = 3


class Doors:
    """The gold's colour scores 1 and leads to the next room. Any other reply ends the game."""

    def reset(self, seed: int) -> list[dict[str, str]]:
        self._random, self._rooms_left = random.Random(int(seed)), _ROOMS
        self.metrics = {"success": False}
        # One room is played for show, or a small model would never hit on the form of a reply.
        shown = [("system", "Pick a door."), ("user", self._next_room()), ("assistant", self._gold)]
        return [{"role": role, "content": text} for role, text in [*shown, ("user", self._next_room())]]

    def step(self, text: str) -> tuple[str, float, bool]:
        if text.strip(" .\n").lower() != self._gold:
            return "", 0.0, True
        self._rooms_left -= 1
        self.metrics["success"] = not self._rooms_left
        return self._next_room(), 1.0, not self._rooms_left

    def _next_room(self) -> str:
        self._gold, wolf = self._random.sample(_COLOURS, 2)
        return " ".join(self._random.sample([f"Gold: {self._gold}.", f"Wolf: {wolf}."], 2))
