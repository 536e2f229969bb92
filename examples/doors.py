"""A small game for agent.py: three rooms, each with gold behind one coloured door and a wolf behind the other.

python agent.py --config examples/doors.toml
"""

import random

_COLOURS = ("red", "blue", "green", "black", "white")
_ROOMS = 3


class Doors:
    """The gold's colour scores 1 and leads to the next room. Any other reply ends the game."""

    def reset(self, seed: int) -> list[dict[str, str]]:
        self._random = random.Random(int(seed))
        self._rooms_left = _ROOMS
        self.metrics = {"success": False}
        # The opening shows one room with its answer. Without it, a small model would never find the form of a reply.
        example_room = self._next_room()
        example_answer = self._gold
        return [
            {"role": "system", "content": "Pick a door."},
            {"role": "user", "content": example_room},
            {"role": "assistant", "content": example_answer},
            {"role": "user", "content": self._next_room()},
        ]

    def step(self, text: str) -> tuple[str, float, bool]:
        if text.strip(" .\n").lower() != self._gold:
            return "", 0.0, True
        self._rooms_left -= 1
        has_won = self._rooms_left == 0
        self.metrics["success"] = has_won
        return self._next_room(), 1.0, has_won

    def _next_room(self) -> str:
        """Hide the gold behind a new colour, and describe the room with its two doors in a random order."""
        self._gold, wolf = self._random.sample(_COLOURS, 2)
        return " ".join(self._random.sample([f"Gold: {self._gold}.", f"Wolf: {wolf}."], 2))
