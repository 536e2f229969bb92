"""A reward model and the user's functions, asked about a batch of responses and summed."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor

from plainrlhf import chat, models
from plainrlhf.data import Tokenizer
from plainrlhf.parallel import Workers
from plainrlhf.records import Batch, Columns, Prompt, Tokens
from plainrlhf.scoring._functions import Flags, Functions

# The scripts log these themselves, so a user's metric of the same name gets a prefix.
OUR_METRICS = {"step", "seconds", "score", "ended", "length", "loss", "kl", "entropy", "grad_norm", "learning_rate"}
_Episode = tuple[tuple[int, ...], tuple[int, ...]]  # the ids of a prompt and of its response


def _episode(prompt: Prompt, response: list[int]) -> _Episode:
    return tuple(prompt.ids), tuple(response)


@dataclass
class _Reply:
    """The reward functions' scores for a batch, and what they logged through TRL's `log_metric` and `log_extra`."""

    extras: list[Columns]  # for each response, the columns that go into its line of samples.jsonl
    scores: list[Tensor] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        if name in OUR_METRICS:
            name = f"reward/{name}"
        self.metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: Sequence[object]) -> None:
        if column in ("step", "set"):  # samples.jsonl has these columns already
            column = f"reward/{column}"
        for extra, value in zip(self.extras, values, strict=True):
            extra[column] = value if isinstance(value, str | int | float | None) else str(value)


class Rewards:
    """Scores responses with a reward model and the user's functions. `collate` makes the reward model's batches."""

    def __init__(
        self,
        flags: Flags,
        model_flags: models.Flags,
        tokenizer: Tokenizer,
        workers: Workers,
        functions: Functions | None,
        collate: Callable[[Sequence[Tokens], int], Batch],
    ) -> None:
        self.tokenizer = tokenizer
        self._workers = workers
        self._collate = collate
        self._functions = functions or Functions(flags)
        self.names = [f"reward/{name}" for name in self._functions.names]  # each reward's name in the log
        self._weights = torch.tensor(flags.reward_weights or [1.0] * len(self.names))
        self._extras: list[tuple[_Episode, Columns]] = []  # each reward and logged column, for the last batch
        self._model = None
        if name := flags.reward_model:
            as_pair = None if flags.reward_input is None else flags.reward_input == "pair"
            model = models.load_reward_model(name, flags.reward_label, model_flags, workers, as_pair=as_pair)
            self._model = workers.prepare(model)
            self._model.gives_probability = flags.reward_probability

    def __call__(
        self, prompts: Sequence[Prompt], responses: list[list[int]], progress: Mapping[str, object] | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum of the rewards, (N,), and by name each reward and each metric that a function logged.

        The sum is NaN for a response to which no reward applies, or for which one failed.
        """
        scores = []
        if self._model:
            scores.append(self._ask_model(self._model, prompts, responses))

        # Functions run once, on the whole batch, so that they may be random or compare the completions.
        reply = self._workers.on_main(lambda: ask(self._functions, self.tokenizer, prompts, responses, progress or {}))

        table = torch.stack(scores + reply.scores, dim=1)  # (N, rewards)
        has_failed = table.isinf().any(1)  # a function's `FAILED` stands in the table as an infinite score
        table[table.isinf()] = math.nan
        self._extras = []
        for prompt, response, logged_columns, own in zip(prompts, responses, reply.extras, table.tolist(), strict=True):
            each_reward = dict(zip(self.names, own, strict=True))
            self._extras.append((_episode(prompt, response), logged_columns | each_reward))
        has_no_reward = table.isnan().all(1)
        total = (table * self._weights).nansum(1)
        total = total.masked_fill(has_no_reward | has_failed, math.nan)
        logged = {name: torch.tensor(values) for name, values in reply.metrics.items()}
        return total, dict(zip(self.names, table.T, strict=True)) | logged

    def samples(
        self, prompts: Sequence[Prompt], responses: list[list[int]], scores: Tensor, count: int | None = None
    ) -> list[Columns]:
        """Episodes as lines for samples.jsonl: all of them, or those of `count` prompts."""
        rows = range(len(prompts)) if count is None else _rows_to_show(prompts, count)
        extras = self._extras_of(prompts, responses)
        samples = []
        for row in rows:
            asked = prompts[row].text
            sample = {
                "prompt": asked if isinstance(asked, str) else asked[-1]["content"],
                "completion": completion(self.tokenizer, prompts[row], responses[row]),
                "score": scores[row].item(),
            }
            samples.append(extras[row] | sample | {"columns": prompts[row].columns})
        return samples

    def _extras_of(self, prompts: Sequence[Prompt], responses: list[list[int]]) -> list[Columns]:
        """What the last call found for each episode, or nothing if it did not see it. Equal episodes go in order."""
        waiting: dict[_Episode, deque[Columns]] = defaultdict(deque)
        for episode, extras in self._extras:
            waiting[episode].append(extras)
        found = []
        for prompt, response in zip(prompts, responses, strict=True):
            queue = waiting[_episode(prompt, response)]
            found.append(queue.popleft() if queue else {})
        return found

    @torch.no_grad()
    def _ask_model(self, model: models.Scorer, prompts: Sequence[Prompt], responses: list[list[int]]) -> Tensor:
        """The reward model's scores, (N,). It reads each response as text, since its tokenizer may be another."""
        sequences = []
        for prompt, response in zip(prompts, responses, strict=True):
            text = chat.as_answer(self.tokenizer, prompt, response)
            ids = model.tokenizer.encode_for_reward(prompt.text, text, prompt.template_kwargs)
            sequences.append(Tokens.join([], ids))
        pad_id = model.tokenizer.hf.pad_token_id or 0
        return self._workers.map(lambda micro_batch: model(self._collate(micro_batch, pad_id)), sequences)


def _rows_to_show(prompts: Sequence[Prompt], count: int) -> list[int]:
    """The rows of the first `count` prompts: the first prompt's whole group, and one row for each of the others."""
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row, prompt in enumerate(prompts):
        groups[tuple(prompt.ids)].append(row)
    shown = list(groups.values())[:count]
    if not shown:
        return []
    return sorted(shown[0] + [group[0] for group in shown[1:]])


def ask(
    functions: Functions,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    responses: list[list[int]],
    progress: Mapping[str, object],
) -> _Reply:
    """Call the reward functions on a batch, with the keyword arguments that TRL gives them."""
    reply = _Reply(extras=[{} for _ in prompts])
    names = dict.fromkeys([*functions.columns, *(name for prompt in prompts for name in prompt.columns)])
    arguments: Columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
    if functions.ask_for("prompt_texts"):
        arguments.setdefault("prompt_texts", [tokenizer.decode(prompt.ids) for prompt in prompts])
    episodes = zip(prompts, responses, strict=True)
    arguments |= {
        "prompts": [prompt.text for prompt in prompts],
        "completions": [prompt.reply(completion(tokenizer, prompt, ids)) for prompt, ids in episodes],
        "completion_ids": responses,
        "trainer_state": transformers.TrainerState(**progress),
    }
    # A function gets deep copies, and a copy of a bound method would log to a copy of the reply.
    arguments["log_metric"] = lambda name, value: reply.log_metric(name, value)
    arguments["log_extra"] = lambda column, values: reply.log_extra(column, values)
    reply.scores = functions(arguments, len(prompts))
    return reply


def completion(tokenizer: Tokenizer, prompt: Prompt, response: list[int]) -> str:
    """A response as a reward function gets it: text without control tokens, with any reasoning in think tags."""
    return chat.readable(tokenizer, prompt, response)
