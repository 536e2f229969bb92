"""Reward functions for ppo.py and grpo.py, as in: --reward-fn examples/rewards.py:maths

Each gets a batch by keyword, and gives a number for each completion, or None where it does not apply.
"""

import importlib.util
import logging
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from plainrlhf.console import UserError
from plainrlhf.examples import checker

if not importlib.util.find_spec("math_verify"):
    raise UserError(f"{__file__} needs math-verify: pip install math-verify")

SECONDS_PER_ANSWER = 5  # an answer that takes longer to check, such as 9^9^9^9, is wrong

_NUMBER = r"-?\$?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
# A model can repeat one character thousands of times. `*+` and `++` never give back what they have matched, which
# keeps the time that these patterns take linear in a reply's length.
_GSM8K_MARK = re.compile(rf"####\s*+(?={_NUMBER})(.++)")
_DAPO_MARK = re.compile(r"^[^\w\n]*+(?:final )?answer[^\w:]*+:[\s*]*+(.++)\Z", re.MULTILINE | re.IGNORECASE)
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_THINK = r"(?:seed:)?think(?:ing)?"
_THINKING_STARTS = re.compile(rf"[<\[]{_THINK}[>\]]", re.IGNORECASE)
_THINKING_ENDS = re.compile(rf"[<\[]/{_THINK}[>\]]", re.IGNORECASE)

Completion = str | list[dict[str, Any]]


def maths(
    completions: list[Completion],
    answer: list[Any],
    prompt_texts: list[str] | None = None,
    log_metric: Callable[[str, float], None] | None = None,
    **unused: Any,
) -> list[float | None]:
    """1 if the final answer equals the `answer` column, else 0. That may be a number, LaTeX or a whole solution.

    The metric `check_timed_out` is the share of the checks that gave no verdict, and so scored 0.
    """
    scores: list[float | None] = []
    for completion, right, prompt in zip(completions, answer, prompt_texts or [""] * len(answer), strict=True):
        if right is None or str(right).strip() in ("", "nan"):
            scores.append(None)
            continue
        reply = _after_thinking(_text(completion), prompt)
        is_right = _CHECKER.ask(_as_solution(right), reply, SECONDS_PER_ANSWER)
        scores.append(1.0 if is_right else 0.0)
        if log_metric:  # the log shows the mean of these
            log_metric("check_timed_out", 1.0 if is_right is None else 0.0)
    return scores


def answer_format(completions: list[Completion], **unused: Any) -> list[float]:
    """1 for some working followed by a last line such as `#### 42`, else 0."""
    scores = []
    for completion in completions:
        working, _, last_line = _text(completion).strip().rpartition("\n")
        is_well_formed = working and "####" not in working and re.fullmatch(rf"#### ?{_NUMBER}", last_line)
        scores.append(1.0 if is_well_formed else 0.0)
    return scores


def _text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _after_thinking(text: str, prompt: str) -> str:
    """The reply that follows the thinking, which is empty if the thinking never ended."""
    *thinking, reply = _THINKING_ENDS.split(text)
    # Some chat templates end the prompt with the tag that opens the thinking.
    *before_tags, after_last_tag = _THINKING_STARTS.split(prompt)
    is_opened_in_prompt = bool(before_tags) and not after_last_tag.strip()
    if _THINKING_STARTS.search(reply) or (is_opened_in_prompt and not thinking):
        return ""
    return reply


def _last_mark(text: str) -> re.Match[str] | None:
    """The last `Answer: 42` or `#### 42`, with the answer as group 1."""
    if mark := _DAPO_MARK.search(text):
        return mark
    for mark in reversed(list(_GSM8K_MARK.finditer(text))):
        is_last_line = mark.end() == len(text)
        is_number_alone = re.fullmatch(rf"{_NUMBER}\.?", mark[1].rstrip())
        if is_last_line or is_number_alone:  # otherwise it is a Markdown heading, such as "#### 2. Simplify"
            return mark
    return None


def _with_marked_answer_boxed(text: str) -> str:
    """Rewrite GSM8K's `#### 42` or DAPO's `Answer: 42` as \\boxed{42}, since math-verify knows neither mark."""
    text = text.strip()
    mark = _last_mark(text)
    if not mark or "\\boxed" in text[mark.start() :]:
        return text
    answer = mark[1].strip(" *.")
    answer = re.sub(r"(?<=\d)[ ,](?=\d{3}(?![\d/]))", "", answer)  # "1,000" and "1 000" become "1000"
    answer = re.sub(r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}", answer)  # a mixed number, such as "1 1/2"
    number = re.fullmatch(rf"({_NUMBER})(?:\$? +([A-Za-z]{{2}}.*))?", answer)  # words may follow it
    if not number:
        return "\\boxed{" + answer.strip("$") + "}"
    words = (number[2] or "").lower().split()
    if "or" in words or words[:1] in (["and"], ["to"]):  # "5 or 6" names several answers, and none of them counts
        return ""
    scale = _SCALES.get(words[0], 1) if words else 1
    value = Decimal(number[1].replace("$", "")) * scale
    return f"\\boxed{{{value:f}}}"


def _as_solution(answer: Any) -> str:
    """The `answer` column as text for math-verify. A bare answer is boxed, or only its last number would be read."""
    text = f"{Decimal(str(answer)):f}" if isinstance(answer, float) else _with_marked_answer_boxed(str(answer))
    is_sentence = "\\" not in text and re.search(r"\d", text) and re.search(r"[A-Za-z]{3} | [A-Za-z]{3}", text)
    return text if is_sentence or "\\boxed" in text else f"\\boxed{{{text}}}"


def _are_equal(solution: str, reply: str, seconds: float) -> bool:
    """True if the reply's final answer equals the solution's. This runs in the checker's process."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    places = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
    with checker.limited(seconds):
        right = parse(solution, places, parsing_timeout=None)
        given = parse(_with_marked_answer_boxed(reply), places, parsing_timeout=None)
        if right and given and all(re.fullmatch("[A-Za-z]{2,}", str(each[-1])) for each in (right, given)):
            return right[-1].lower() == given[-1].lower()  # math-verify reads ACB as a product, equal to ABC
        # math-verify rounds to six decimals, which would make all small numbers equal.
        is_small = bool(right) and getattr(right[0], "is_number", False) and 0 < abs(complex(right[0])) < 1e-3
        return verify(right, given, float_rounding=30 if is_small else 6, timeout_seconds=None)


_CHECKER = checker.Checker(__file__)

if __name__ == "__main__":
    logging.disable()
    _are_equal("\\boxed{x + 1}", "", seconds=600)  # the first parse is slow, and must not count for a reply
    checker.serve(_are_equal)
