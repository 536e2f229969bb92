"""Any task of reasoning-gym, with its own verifier as the reward. This writes the problems, and then GRPO trains:

python examples/reasoning.py chain_sum --settings '{"max_terms": 2, "min_digits": 2, "max_digits": 2}'
python grpo.py --config examples/reasoning.toml

Some verifiers hand a reply to `eval`. So they all work in a process of their own, with a time limit, where Python
refuses to evaluate anything but literals and arithmetic.
"""

import functools
import json
import random
import re
import statistics
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import tyro

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # the checkout

from plainrlhf import console
from plainrlhf.console import Count, UserError
from plainrlhf.examples import checker

try:
    import reasoning_gym
    from reasoning_gym.utils import extract_answer
except ImportError:
    raise UserError(f"{__file__} needs reasoning-gym: pip install reasoning-gym") from None

SECONDS_PER_REPLY = 5  # a reply that takes longer to check, such as 9**9**9**9, scores 0

_TRIES = 20  # draws for each problem that is wanted, since a small task repeats its questions
_FAILURES_TO_JUDGE_BY = 10  # a task is not refused until more reference answers than this have failed
_BLOCK = 500  # problems in one of reasoning-gym's data sets. Some tasks make all of theirs at once
# The names that an expression may use: variables, elementary functions, and those that sympy's parser adds.
# `Integral` must stay out, or a reply could solve any integration problem by restating it.
_ARITHMETIC = re.compile(r"[a-zA-Z]|a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|Abs|Integer|Float|Symbol|sympy")
_CHECKER = checker.Checker(__file__)


@dataclass
class Config:
    task: tyro.conf.Positional[str]
    """The task's name in reasoning-gym."""
    settings: str = "{}"
    """The task's settings, as JSON."""
    train_size: Count = 1000
    """Problems to train on."""
    test_size: Count = 200
    """Problems that are held out. Their questions are not among those of the training problems."""
    output_dir: Path = Path("runs/reasoning-data")
    """A new folder, for train.jsonl and test.jsonl."""


class Checked(NamedTuple):
    """A problem and a reply's score on it. All fields are None if the check timed out."""

    question: str | None = None
    answer: object = None
    score: float | None = None  # also None if the reply was refused

    @property
    def has_timed_out(self) -> bool:
        return self.question is None

    @property
    def is_refused(self) -> bool:
        """True if the verifier would have run the reply as code."""
        return self.score is None and not self.has_timed_out


@functools.lru_cache(64)
def _block(task: str, settings: str, start: int) -> Any:
    """reasoning-gym's data set of the `_BLOCK` problems from the index `start` on."""
    try:
        own = json.loads(settings)
        options = own | {"seed": own.get("seed", 0) + start, "size": _BLOCK}
        return reasoning_gym.create_dataset(task, **options)
    except (ValueError, TypeError, AssertionError, AttributeError) as error:
        raise UserError(f"reasoning-gym cannot make {task} with the settings {settings}: {error}") from None


@functools.lru_cache(64)
def _entry(task: str, settings: str, index: int) -> dict[str, Any]:
    """Make a problem again from its index, so that a row need not hold everything that the verifier reads."""
    random.seed(index)  # some tasks draw from the global generator
    return _block(task, settings, index - index % _BLOCK)[index % _BLOCK]


class _OnlyArithmetic:
    """An audit hook (PEP 578). Python calls it before it evaluates any code, whichever library asks."""

    is_on = False
    has_refused = False

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self.is_on and event == "exec" and not _is_arithmetic(arguments[0]) and not _is_importing():
            self.has_refused = True  # the error alone is not enough, since a verifier may catch it
            raise ValueError("not arithmetic")


def _is_arithmetic(code: CodeType) -> bool:
    has_function = any(isinstance(constant, CodeType) for constant in code.co_consts)
    return not has_function and all(map(_ARITHMETIC.fullmatch, code.co_names))


def _is_importing() -> bool:
    """True while a module is being imported. That is allowed, since only a verifier can import, and no arithmetic."""
    return any(frame.f_globals.get("__name__") == "importlib._bootstrap" for frame, _ in traceback.walk_stack(None))


def _check(hook: _OnlyArithmetic, task: str, settings: str, index: int, reply: str, seconds: float) -> Checked:
    """Score a reply with the task's verifier. This runs in the checker's process."""
    entry = _entry(task, settings, index)
    verifier = _block(task, settings, index - index % _BLOCK).score_answer
    with checker.limited(seconds):
        answer = extract_answer(reply) or reply.strip().partition("\n")[0]
        hook.is_on = True
        hook.has_refused = False
        try:
            score = float(verifier(answer, entry))
        except Exception:  # some verifiers count on a well-formed answer
            score = 0.0
        hook.is_on = False
    return Checked(entry["question"], entry["answer"], None if hook.has_refused else score)


def checked(task: str, settings: str, index: int, reply: str = "") -> Checked:
    """Have the checker's process make a problem and score `reply` on it."""
    fields = _CHECKER.ask(task, settings, index, reply, SECONDS_PER_REPLY)
    return Checked() if fields is None else Checked(*fields)


def verified(
    completions: list[Any], prompts: list[Any], task: list[str], settings: list[str], index: list[int], log_metric: Any
) -> list[float]:
    """The verifier's score, from 0 to 1, for what stands in <answer> tags, or else for the reply's first line.

    A check that timed out, or was refused because the reply is code, scores 0. The log has the share of each kind.
    """
    checks = []
    for completion, prompt, name, own_settings, number in zip(completions, prompts, task, settings, index, strict=True):
        check = checked(name, own_settings, number, _text(completion))
        if not check.has_timed_out and check.question != _text(prompt):
            raise ValueError("reasoning-gym now makes another problem than this row's. Write the problems again.")
        checks.append(check)
    log_metric("solved", statistics.fmean(check.score == 1 for check in checks))
    log_metric("check_timed_out", statistics.fmean(check.has_timed_out for check in checks))
    log_metric("check_refused", statistics.fmean(check.is_refused for check in checks))
    return [check.score or 0.0 for check in checks]


def _text(text_or_chat: Any) -> str:
    return text_or_chat if isinstance(text_or_chat, str) else text_or_chat[-1]["content"]


def _accepts_own_answer(config: Config, index: int, problem: Checked) -> bool:
    """Does the reference answer score 1? Some tasks give none, because their problems have many right answers."""
    if problem.has_timed_out:
        return False
    if problem.answer is None:
        return True
    return checked(config.task, config.settings, index, f"<answer>{problem.answer}</answer>").score == 1


def _problems(config: Config) -> list[dict[str, object]]:
    """Rows with different questions, whose reference answers all get the full score."""
    task = config.task
    wanted = config.test_size + config.train_size
    rows: dict[str | None, dict[str, object]] = {}  # by the question
    left_out = 0
    for index in range(_TRIES * wanted):
        problem = checked(task, config.settings, index)
        if problem.question in rows:
            continue
        if _accepts_own_answer(config, index, problem):
            row = {"question": problem.question, "answer": problem.answer}
            rows[problem.question] = row | {"task": task, "settings": config.settings, "index": index}
        else:
            left_out += 1
        if left_out > max(len(rows), _FAILURES_TO_JUDGE_BY):
            raise UserError(
                f"Most of the reference answers of {task} do not get the full score: its verifier rejects them, would "
                "run them as code, or is too slow. Take another task."
            )
        if len(rows) == wanted:
            if left_out:
                console.say(f"left out {left_out:,} problems whose reference answer does not get the full score")
            return list(rows.values())
    raise UserError(f"{task} gave only {len(rows):,} different problems. Lower --train-size or --test-size.")


def main(config: Config) -> None:
    console.check_ranges(config)
    _block(config.task, config.settings, 0)  # a wrong task or setting shows here, and not in the checker's process
    if checked(config.task, config.settings, 0, "No idea.").score == 1:
        raise UserError(f"The verifier of {config.task} gives any reply the full score. Take another task.")
    rows = _problems(config)

    if any(config.output_dir.glob("*")):
        raise UserError(f"{config.output_dir} is not empty. Choose another --output-dir.")
    config.output_dir.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps(row) + "\n" for row in rows]
    (config.output_dir / "test.jsonl").write_text("".join(lines[: config.test_size]))
    (config.output_dir / "train.jsonl").write_text("".join(lines[config.test_size :]))
    console.say(f"wrote {config.train_size:,} problems, and {config.test_size:,} to hold out, to {config.output_dir}")


if __name__ == "__main__":
    if sys.argv[1:] == [checker.SERVE]:
        only_arithmetic = _OnlyArithmetic()
        sys.addaudithook(only_arithmetic)
        checker.serve(functools.partial(_check, only_arithmetic))
    else:
        console.launch(main, Config)
