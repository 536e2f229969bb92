"""The exercises of docs/course: write one function of a real script, and have it checked.

    python exercise.py start gae    # writes standalone/my_gae.py, which is standalone/ppo.py without the body of gae
    python exercise.py check gae    # compares your function with the real one

Each usual mistake is stored as an edit to the real function. If your function gives the same results as the edited one,
the check names that mistake. So this file gives the answers away, as the scripts do.
"""

import ast
import itertools
import math
import random
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
import tyro
from torch import Tensor

from plainrlhf import SCRIPTS, cli
from plainrlhf.console import UserError

Name = Literal[
    "sft-loss",
    "reward-loss",
    "group-advantages",
    "kl-reward",
    "dpo-loss",
    "token-values",
    "gae",
    "whitening",
    "clipped-loss",
    "value-loss",
]
Arguments = dict[str, Any]  # a list stands for a tensor, and `config` for the script's Config with those fields


class Mistake(NamedTuple):
    advice: str
    right: str  # a piece of the real function
    wrong: str  # the code that takes that piece's place


class Draw:
    """Seeded random arguments for some rows of unequal lengths."""

    def __init__(self, rows: int, width: int) -> None:
        self.rows = rows
        self.width = width
        self._random = random.Random(rows)
        self.mask = [[place < width - row % width for place in range(width)] for row in range(rows)]

    def coefficient(self) -> float:
        return self._random.choice([0.15, 0.3, 0.35, 0.8])

    def numbers(self, low: float = -3, high: float = 3, count: int = 0) -> list[float]:
        return [round(self._random.uniform(low, high), 2) for _ in range(count or self.rows)]

    def table(self, padding: float, low: float = -3, high: float = 3) -> list[list[float]]:
        return [[self.numbers(low, high)[0] if is_real else padding for is_real in row] for row in self.mask]


class Exercise(NamedTuple):
    script: str  # its path without .py
    function: str
    task: str
    cases: dict[str, Callable[[Draw], Arguments]]  # by their titles, with the plainest case first
    mistakes: list[Mistake]
    trained: tuple[str, ...] = ()  # the arguments whose gradients have to be right too
    outputs: tuple[str, ...] = ("result",)  # the names of what the function returns


# The exercises

SIZES = [(2, 3), (5, 4), (4, 7)]  # rows and their greatest length


def _scores(draw: Draw, wrong_by: float = 0) -> Arguments:
    rejected = draw.numbers(wrong_by - 3, wrong_by + 3)
    return {"chosen": draw.numbers(), "rejected": rejected}


def _groups(draw: Draw, first: list[float]) -> Arguments:
    rewards = first + draw.numbers(count=draw.rows * draw.width)
    return {"rewards": rewards[: draw.rows * draw.width], "config": {"group_size": draw.width}}


def _pairs(draw: Draw, wrong_by: float = 0) -> Arguments:
    logprobs: Arguments = {name: draw.numbers(-9, -1) for name in ("rejected", "ref_chosen", "ref_rejected")}
    return logprobs | {"chosen": draw.numbers(-9 - wrong_by, -1 - wrong_by), "beta": draw.coefficient()}


def _outputs(draw: Draw) -> Arguments:
    prompt_length = draw.rows + 1
    return {"outputs": [draw.numbers(count=prompt_length + draw.width) for _ in range(draw.rows)], "T": draw.width}


def _episodes(draw: Draw, padding: float) -> Arguments:
    tables = {"rewards": draw.table(0), "values": draw.table(padding), "mask": draw.mask}
    return tables | {"gamma": 0.9, "gae_lambda": draw.coefficient()}


def _ratios(draw: Draw) -> Arguments:
    tables = {name: draw.table(-1, -1.6, -0.4) for name in ("logprobs", "old_logprobs")}
    return tables | {"advantages": draw.table(0), "clip_range": draw.coefficient()}


def _values(draw: Draw) -> Arguments:
    tables = {name: draw.table(1, -1, 1) for name in ("values", "old_values", "returns")}
    return tables | {"clip_range": draw.coefficient() + 0.005}  # so that no value lies exactly on the clip's edge


_NONSENSE = "nonsense in the padding's values"
_BOOTSTRAPS = "You bootstrap from the padding. After a response's last token, the next value and advantage are 0."
_LOG_OF_SIGMOID = "log(sigmoid(x)) is -inf once the sigmoid rounds to 0. F.logsigmoid(x) stays finite."

EXERCISES: dict[Name, Exercise] = {
    "sft-loss": Exercise(
        "sft",
        "sft_loss",
        "Give one number for each sequence, so that they sum to the batch's mean token loss. logprobs is 0 on padding.",
        {"a part of a batch": lambda draw: {"logprobs": draw.table(0, -5, -0.1), "batch_tokens": 11 * draw.rows}},
        [
            Mistake("The sign is wrong. The optimizer lowers the loss, and log-probs should rise.", "-log", "log"),
            Mistake("A mean over a row counts its padding. Take the sum.", "sum(1)", "mean(1)"),
            Mistake("You sum over the sequences. Sum over each one's tokens, in dimension 1.", "sum(1)", "sum(0)"),
            Mistake("The division by batch_tokens is missing.", "/ batch_tokens", ""),
            Mistake(
                "You divide by each sequence's own length, so the tokens of a short one weigh more.",
                "sum(1) / batch_tokens",
                "sum(1) / (logprobs != 0).sum(1)",
            ),
        ],
        trained=("logprobs",),
    ),
    "reward-loss": Exercise(
        "standalone/reward",
        "reward_loss",
        "Give each pair's Bradley-Terry loss.",
        {"some pairs": _scores, "pairs that are ranked very wrongly": lambda draw: _scores(draw, 200)},
        [
            Mistake("The sign is wrong. The loss is minus the log-probability.", "-F.logsigmoid", "F.logsigmoid"),
            Mistake("Chosen and rejected are swapped.", "chosen - rejected", "rejected - chosen"),
            Mistake("The log is missing, so a very wrong pair would get no gradient.", "logsigmoid", "sigmoid"),
            Mistake(_LOG_OF_SIGMOID, "logsigmoid(chosen - rejected)", "sigmoid(chosen - rejected).log()"),
        ],
        trained=("chosen", "rejected"),
    ),
    "group-advantages": Exercise(
        "grpo",
        "group_advantages",
        "Every config.group_size rewards in a row are a group. Take each group's mean off its rewards, and divide by "
        "deviation(rewards) + 1e-4. Tensor.nanmean and Tensor.nan_to_num help with a NaN. You may ignore other flags.",
        {
            "some groups": lambda draw: _groups(draw, []),
            "rewards that are all equal": lambda draw: _groups(draw, [1.0] * 99),
            "an episode that is left out": lambda draw: _groups(draw, [math.nan]),
        },
        [
            Mistake("The sign is wrong. A reward above its group's mean is an advantage.", "return (", "return -("),
            Mistake("The baseline is missing.", " - groups.nanmean(1, keepdim=True)", ""),
            Mistake(
                "You take off the whole batch's mean, which rewards an easy prompt. Take off each group's.",
                "nanmean(1, keepdim=True)",
                "nanmean()",
            ),
            Mistake(
                "Your mean runs across the groups. A group is a row of rewards.view(-1, config.group_size).",
                "nanmean(1,",
                "nanmean(0,",
            ),
            Mistake(
                "You divide by each group's own deviation, as the paper does. This script divides by the batch's.",
                "deviation(groups)",
                "groups.std(1, keepdim=True)",
            ),
            Mistake(
                "You divide by the deviation of the advantages. Take that of the rewards.",
                "deviation(groups)",
                "deviation(advantages)",
            ),
            Mistake("The division by the deviation is missing.", "deviation(groups) + 1e-4", "1"),
            Mistake("Equal rewards give 0 / 0. Add 1e-4 to the deviation.", "(groups) + 1e-4", "(groups)"),
            Mistake("A NaN spreads to its group's mean. Use nanmean.", "nanmean(1", "mean(1"),
            Mistake("An episode that is left out has to get 0. Use nan_to_num.", ".nan_to_num()", ""),
        ],
    ),
    "kl-reward": Exercise(
        "ppo",
        "token_rewards",
        "kl holds each token's log pi / ref, and mask is false on the padding after a response. Padding earns 0.",
        {
            "responses of unequal lengths": lambda draw: {
                "scores": draw.numbers(),
                "kl": draw.table(9),
                "mask": draw.mask,
                "kl_coef": draw.coefficient(),
            }
        },
        [
            Mistake("The KL's sign is wrong, so leaving the reference would pay.", "-kl_coef", "kl_coef"),
            Mistake("The mask is missing, so the padding pays for a KL.", "kl * mask", "kl"),
            Mistake("The KL is not multiplied by kl_coef.", "kl_coef * kl", "kl"),
            Mistake(
                "The score goes to the last column, which is padding in a short response. Its length is mask.sum(1).",
                "mask.sum(1) - 1]",
                "-1]",
            ),
            Mistake("The score replaces the last token's KL. Add it instead.", "+= scores", "= scores"),
            Mistake(
                "Every token gets the score, so a longer response would earn more. Only the last one gets it.",
                "rewards[torch.arange(len(scores)), mask.sum(1) - 1] += scores",
                "rewards += scores[:, None] * mask",
            ),
        ],
    ),
    "dpo-loss": Exercise(
        "standalone/dpo",
        "preference_loss",
        "Give the tuple (loss, chosen_reward, rejected_reward).",
        {"some pairs": _pairs, "pairs that are ranked very wrongly": lambda draw: _pairs(draw, 900)},
        [
            Mistake("The sign is wrong. The loss is minus the log-probability.", "return loss", "return -loss"),
            Mistake(
                "Chosen and rejected are swapped.", "chosen_reward - rejected_reward", "rejected_reward - chosen_reward"
            ),
            Mistake(
                "The loss leaves out the reference.", "chosen_reward - rejected_reward", "beta * (chosen - rejected)"
            ),
            Mistake("The reference has the wrong sign. The log of a ratio is a difference.", "- ref_", "+ ref_"),
            Mistake(
                "Beta is missing inside the sigmoid.",
                "chosen_reward - rejected_reward",
                "(chosen_reward - rejected_reward) / beta",
            ),
            Mistake(
                "The implicit rewards lack beta.",
                "chosen_reward, rejected_reward",
                "chosen_reward / beta, rejected_reward / beta",
            ),
            Mistake(
                _LOG_OF_SIGMOID,
                "logsigmoid(chosen_reward - rejected_reward)",
                "sigmoid(chosen_reward - rejected_reward).log()",
            ),
        ],
        trained=("chosen", "rejected"),
        outputs=("loss", "chosen_reward", "rejected_reward"),
    ),
    "token-values": Exercise(
        "standalone/ppo",
        "shift",
        "outputs has a column for each of the P prompt tokens and then for each of the T response tokens: what the "
        "critic said once it had read that token. Give the T columns that are the response tokens' values.",
        {"a prompt and a response": _outputs},
        [
            Mistake(
                "Your value for a token has already read that token, so it would cancel the token's own merit. "
                "Take the column before.",
                "-T - 1 : -1",
                "-T:",
            ),
            Mistake("You are one column too early. The first value has read the whole prompt.", "1 : -1", "2 : -2"),
            Mistake("Those are the prompt's columns. The response is at the end.", "-T - 1 : -1", ":T"),
            Mistake("You keep the prompt's columns too. Give only T columns.", "-T - 1 : -1", ":-1"),
            Mistake("The first token's value is missing. It is read at the prompt's last token.", "T - 1 :", "T :"),
            Mistake("The last column has read the whole response, and belongs to no token.", " : -1]", " :]"),
        ],
    ),
    "gae": Exercise(
        "standalone/ppo",
        "gae",
        "Give each token's advantage, (B, T). Where mask is false, values holds nonsense and the advantage is 0.",
        {"responses of unequal lengths": lambda draw: _episodes(draw, 0), _NONSENSE: lambda draw: _episodes(draw, 9)},
        [
            Mistake("The sign is wrong. An advantage is what came less what was expected.", "return ", "return -"),
            Mistake(
                "The mask is missing on the next value. After a response's last token it is 0, and not the padding's.",
                "values[:, t] * mask[:, t]",
                "values[:, t]",
            ),
            Mistake(
                "The mask is missing on the advantage, so the padding's flows back into the response.",
                "next_advantage) * mask[:, t]",
                "next_advantage)",
            ),
            Mistake("The next value is not discounted by gamma.", "gamma * next_value", "next_value"),
            Mistake("The next advantage needs gamma as well as lambda.", "gamma * gae_lambda", "gae_lambda"),
            Mistake("The next advantage needs lambda as well as gamma.", "gamma * gae_lambda", "gamma"),
            Mistake("You give delta alone. Add the next token's advantage to it.", "gamma * gae_lambda", "0"),
            Mistake("Each advantage needs the next one, so loop from the last token to the first.", "reversed(", "("),
            Mistake("Those are the returns. Take the values off them.", "return ", "return values * mask + "),
        ],
    ),
    "whitening": Exercise(
        "standalone/ppo",
        "whiten",
        "Take off the mean of the batch's real tokens, and divide by sqrt(their variance + 1e-8). The variance is the "
        "mean squared distance from the mean. Where mask is false, values holds nonsense and the result is 0.",
        {
            "responses of unequal lengths": lambda draw: {"values": draw.table(9), "mask": draw.mask},
            "values that are all equal": lambda draw: {"values": draw.table(9, 2.0, 2.0), "mask": draw.mask},
        },
        [
            Mistake("The padding counts in your mean and variance. Take those of values[mask].", "[mask]", ""),
            Mistake(
                "You whiten each response on its own, so a good one no longer beats a bad one. Whiten the batch.",
                "torch.var_mean(values[mask], correction=0)",
                "torch.tensor([torch.var_mean(v[m], correction=0) for v, m in zip(values, mask)]).T[..., None]",
            ),
            Mistake("Your variance divides by n - 1, as torch's does by default. Pass correction=0.", "on=0", "on=1"),
            Mistake("The mean is not taken off.", "(values - mean)", "values"),
            Mistake("You divide by the variance. Divide by its square root.", "torch.rsqrt", "torch.reciprocal"),
            Mistake("The result on the padding has to be 0. Multiply by the mask at the end.", ") * mask", ")"),
            Mistake("Equal values give 0 / 0. Add 1e-8 to the variance.", " + 1e-8", ""),
        ],
    ),
    "clipped-loss": Exercise(
        "standalone/ppo",
        "policy_loss",
        "Give each token's clipped loss, (B, T).",
        {"ratios below, inside and above the range": _ratios},
        [
            Mistake("The sign is wrong. The loss is minus the objective.", "torch.maximum", "-torch.maximum"),
            Mistake("You take the better of the two terms. Take the worse: the larger loss.", "maximum(", "minimum("),
            Mistake("The ratio is upside down.", "logprobs - old_logprobs", "old_logprobs - logprobs"),
            Mistake(
                "You divide the log-probs. The ratio is exp of their difference.",
                "log_ratio.exp()",
                "logprobs / old_logprobs",
            ),
            Mistake("The exp is missing, so you clip the log of the ratio.", "log_ratio.exp()", "log_ratio"),
            Mistake("Nothing is clipped.", "torch.maximum(plain, clipped)", "plain"),
            Mistake(
                "You keep only the clipped term, so a token that has moved the wrong way could never come back.",
                "torch.maximum(plain, clipped)",
                "clipped",
            ),
        ],
        trained=("logprobs",),
    ),
    "value-loss": Exercise(
        "standalone/ppo",
        "value_loss",
        "Give half of each token's squared error, (B, T): that of the value or that of the value clipped to within "
        "clip_range of the old one, whichever is worse.",
        {"values near and far from the old ones": _values},
        [
            Mistake("The factor 0.5 is missing.", "0.5 * ", ""),
            Mistake("You take the smaller of the two errors. Take the larger.", "maximum(", "minimum("),
            Mistake("Nothing is clipped.", "(clipped - returns)", "(values - returns)"),
            Mistake(
                "You keep only the clipped error, so a value that has moved the wrong way could never come back.",
                "(values - returns)",
                "(clipped - returns)",
            ),
            Mistake(
                "You clip around 1, as for a ratio. A value is clipped around its old value.",
                "old_values - clip_range, old_values + clip_range",
                "1 - clip_range, 1 + clip_range",
            ),
            Mistake("The critic's target is the return, and not its old value.", "- returns", "- old_values"),
        ],
        trained=("values",),
    ),
}


# Making and checking them


def real_source(exercise: Exercise) -> str:
    return (SCRIPTS / f"{exercise.script}.py").read_text("utf-8")


def find_function(source: str, name: str) -> ast.FunctionDef:
    return next(node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef) and node.name == name)


def without_body(exercise: Exercise) -> str:
    """The script, with the task in place of all that follows the function's docstring."""
    source = real_source(exercise)
    lines = source.splitlines(keepends=True)
    function = find_function(source, exercise.function)
    docstring = function.body[0]
    task = textwrap.fill(f"YOUR TURN. {exercise.task}", 116, initial_indent="    # ", subsequent_indent="    # ")
    gap = f"{task}\n    raise NotImplementedError\n"
    return "".join([*lines[: docstring.end_lineno], gap, *lines[function.end_lineno :]])


def load(path: Path) -> ModuleType:
    """Import a script with the common.py that lies beside it, since the root and standalone/ each have their own."""
    own_common = path.with_name("common.py")
    if not own_common.exists():
        return execute(path)
    earlier_common = sys.modules.get("common")
    sys.modules["common"] = execute(own_common)
    try:
        return execute(path)
    finally:
        del sys.modules["common"]
        if earlier_common:
            sys.modules["common"] = earlier_common


def execute(path: Path) -> ModuleType:
    """Make a module from a file's text. Python's cache of bytecode would miss a quick edit of one sign."""
    module = ModuleType(f"exercise_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # a dataclass looks its module up there
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def with_mistakes(exercise: Exercise, script: ModuleType, mistakes: tuple[Mistake, ...]) -> Callable[..., Any]:
    source = real_source(exercise)
    code = ast.get_source_segment(source, find_function(source, exercise.function)) or ""
    for mistake in mistakes:
        code = code.replace(mistake.right, mistake.wrong)
    names = vars(script).copy()
    exec(code, names)
    return names[exercise.function]


def results_of(function: Callable[..., Any], case: Arguments, exercise: Exercise, script: ModuleType) -> dict[str, Any]:
    """Call the function on a case. Gives its outputs, gradients and arguments, under the names that a report uses."""
    tensors = {name: torch.tensor(value) for name, value in case.items() if isinstance(value, list)}
    config = {"config": script.Config(**case["config"])} if "config" in case else {}
    for name in exercise.trained:
        tensors[name].requires_grad_()
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    given = function(**case | copies | config)

    outputs = given if isinstance(given, tuple) else (given,)
    results = dict(zip(exercise.outputs, outputs, strict=False))
    loss = next(iter(results.values()), None)
    if exercise.trained and isinstance(loss, Tensor) and loss.requires_grad:
        loss.sum().backward()
        for name in exercise.trained:  # an argument is 0 on padding, where its gradient reaches no weight
            gradient = tensors[name].grad
            results[f"gradient for {name}"] = None if gradient is None else gradient * (tensors[name] != 0)
    return results | {f"{name} after the call": copy for name, copy in copies.items()}


def first_difference(results: dict[str, Any], expected: dict[str, Tensor]) -> str | None:
    for name, tensor in expected.items():
        ours = results.get(name)
        if not isinstance(ours, Tensor) or ours.shape != tensor.shape or ours.dtype != tensor.dtype:
            return name
        if not torch.allclose(ours, tensor, rtol=1e-3, atol=1e-5, equal_nan=True):
            return name
    return None


def diagnose(results: dict[str, Any], case: Arguments, exercise: Exercise, script: ModuleType) -> list[str]:
    """The advice for one usual mistake, or for two at once, that would give these results."""
    for count in (1, 2):
        for mistakes in itertools.combinations(exercise.mistakes, count):
            mistaken = results_of(with_mistakes(exercise, script, mistakes), case, exercise, script)
            if not first_difference(results, mistaken):
                return [mistake.advice for mistake in mistakes]
    return []


def faults_of(function: Callable[..., Any], exercise: Exercise) -> list[str]:
    """The lines of a report on the first case that the function gets wrong. It is empty if all are right."""
    script = load(SCRIPTS / f"{exercise.script}.py")
    for (title, make), size in itertools.product(exercise.cases.items(), SIZES):
        case = make(Draw(*size))
        expected = results_of(getattr(script, exercise.function), case, exercise, script)
        results = results_of(function, case, exercise, script)
        if not (part := first_difference(results, expected)):
            continue
        lines = [f"Not yet. On {title}:", *(f"  {name} = {value}" for name, value in case.items())]
        lines += [f"the {part} should be", f"{expected[part].detach()!r}", "and yours is", f"{results.get(part)!r}"]
        if part.endswith("after the call"):
            return [*lines, "You change an argument in place, and the caller still needs it."]
        if part.startswith("gradient"):
            return [*lines, "The values are right. Did a detach(), an item() or a new tensor cut off the gradient?"]
        advice = diagnose(results, case, exercise, script)
        if not advice and title == _NONSENSE:
            advice = [_BOOTSTRAPS]
        return lines + advice
    return []


def file_for(name: Name) -> Path:
    """The copy of a standalone script goes into standalone/, where it finds the right common.py."""
    return Path(EXERCISES[name].script).with_name(f"my_{name.replace('-', '_')}.py")


def start(name: Name, /, file: Path | None = None) -> None:
    """Write a copy of a script without the body of one function.

    Args:
        file: Where to write it. By default my_NAME.py, which for a standalone script is in standalone/.
    """
    exercise = EXERCISES[name]
    file = file or file_for(name)
    cli.copy_script(exercise.script, file)  # it ends with an error if the file exists
    file.write_text(without_body(exercise), "utf-8")
    print(f"wrote {file}. Write the body of {exercise.function}, at YOUR TURN.\n{exercise.task}")


def check(name: Name, /, file: Path | None = None) -> None:
    """Compare your function with the real one. The exit status is 1 if they differ.

    Args:
        file: Your copy. By default the file that `start` writes.
    """
    exercise = EXERCISES[name]
    file = file or file_for(name)
    if not file.is_file():
        raise UserError(f"there is no {file}. Write it with `start {name}`, or name your copy with --file.")
    if not (function := getattr(load(file), exercise.function, None)):
        raise UserError(f"{file} has no function {exercise.function}. Is it the copy for another exercise?")
    try:
        faults = faults_of(function, exercise)
    except NotImplementedError:
        faults = [f"Not yet. {exercise.function} in {file} still raises NotImplementedError.", exercise.task]
    if faults:
        print("\n".join(faults))
        sys.exit(1)
    print(f"Right. Now train with it: python examples/answer_key.py {file}")


if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict({"start": start, "check": check}, description=__doc__)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
