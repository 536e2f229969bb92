"""Episodes of several turns, each as one sequence of ids that only grows."""

from dataclasses import dataclass, field

from plainrlhf.records import Tokens
from plainrlhf.scoring._environments import Environments


@dataclass
class Episode:
    """An opening, followed by responses and observations in turn. Only the responses' tokens are trained on."""

    tokens: Tokens
    score: float = 0.0
    turns: int = 0
    is_done: bool = False  # True if the environment ended it, and False if a limit did
    metrics: dict[str, float] = field(default_factory=dict)  # what the environment logged

    def add_turn(self, sampled: Tokens, reward: float, is_done: bool) -> None:
        self.tokens.ids += sampled.answer
        self.tokens.scored += [True] * len(sampled.answer)
        self.tokens.sampled += sampled.sampled
        self.score += reward
        self.turns += 1
        self.is_done = is_done

    def add_observation(self, ids: list[int]) -> None:
        self.tokens.ids += ids
        self.tokens.scored += [False] * len(ids)


class Episodes:
    """A batch of episodes that are played side by side.

    An episode ends when its environment says so, after `max_turns`, or when its next query would exceed `room` tokens.
    """

    def __init__(self, environments: Environments, openings: list[list[int]], max_turns: int, room: int) -> None:
        self._environments = environments
        self._max_turns = max_turns
        self._room = room
        self._all = [Episode(Tokens.join(ids, [])) for ids in openings]
        self._running = [index for index, ids in enumerate(openings) if len(ids) <= room]

    def queries(self) -> list[list[int]]:
        """The ids so far of each episode that has not ended."""
        return [self._all[index].tokens.ids for index in self._running]

    def step(self, turns: list[Tokens]) -> None:
        """Add a response to each query, and then its environment's reward and observation."""
        responses = {index: turn.answer for index, turn in zip(self._running, turns, strict=True)}
        outcomes = self._environments.step(responses)
        going_on = []
        for index, turn, (observation, reward, is_done) in zip(self._running, turns, outcomes, strict=True):
            episode = self._all[index]
            episode.add_turn(turn, reward, is_done)
            has_room = episode.tokens.size + len(observation) <= self._room
            if not is_done and episode.turns < self._max_turns and has_room:
                episode.add_observation(observation)
                going_on.append(index)
        self._running = going_on

    def close(self) -> list[Episode]:
        """Close the environments, and give the episodes with their environments' metrics."""
        for name, values in self._environments.close().items():
            for episode, value in zip(self._all, values, strict=True):
                episode.metrics[name] = value
        return self._all
