"""Reward functions for ppo.py and grpo.py, as in: --reward-fn examples/rewards.py:maths

Each gets a batch by keyword, and gives a number for each completion, or None where it does not apply.
"""

import importlib.util
import logging
import re
from decimal import Decimal
from typing import Any

from plainrlhf.console import UserError
from plainrlhf.examples import checker

if not importlib.util.find_spec("math_verify"):
    raise UserError(f"{__file__} needs math-verify: pip install math-verify")

SECONDS_PER_ANSWER = 5  # an answer that takes longer to check, such as 9^9^9^9, is wrong

_NUMBER = r"-?\$?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
# GSM8K's last line. With words after the number and more lines below, it is a Markdown heading.
_GSM8K = rf"####\s*(?=(?:{_NUMBER})(?:\.?\s*$|.*\Z))(.+)"
_DAPO = r"^\W*(?:final )?answer\W*?:[\s*]*(.+)\Z"
_MARKED = re.compile(f"{_GSM8K}|{_DAPO}", re.MULTILINE | re.IGNORECASE)
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_THINK = r"(?:seed:)?think(?:ing)?"
_THINKING_STARTS = re.compile(rf"[<\[]{_THINK}[>\]]", re.IGNORECASE)
_THINKING_ENDS = re.compile(rf"[<\[]/{_THINK}[>\]]", re.IGNORECASE)

Completion = str | list[dict[str, Any]]


def maths(
    completions: list[Completion], answer: list[Any], prompt_texts: list[str] | None = None, **unused: Any
) -> list[float | None]:
    """1 if the final answer equals the `answer` column, else 0. That may be a number, LaTeX or a whole solution."""
    scores: list[float | None] = []
    for completion, right, prompt in zip(completions, answer, prompt_texts or [""] * len(answer), strict=True):
        if right is None or str(right).strip() in ("", "nan"):
            scores.append(None)
        else:
            reply = _after_thinking(_text(completion), prompt)
            is_right = _CHECKER.ask(_as_solution(right), _with_marked_answer_boxed(reply), SECONDS_PER_ANSWER)
            scores.append(float(bool(is_right)))
    return scores


def answer_format(completions: list[Completion], **unused: Any) -> list[float]:
    """1 for some working followed by a last line such as `#### 42`, else 0."""
    pattern = re.compile(rf"(?:(?!####).)+\n#### ?{_NUMBER}", re.DOTALL)
    return [float(bool(pattern.fullmatch(_text(completion).strip()))) for completion in completions]


def _text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _after_thinking(text: str, prompt: str) -> str:
    """Nothing, if the thinking was cut off. Some chat templates open it in the prompt."""
    *thinking, reply = _THINKING_ENDS.split(text)
    is_opened_in_prompt = not _THINKING_STARTS.split(f"prompt {prompt}")[-1].strip()
    if _THINKING_STARTS.search(reply) or (is_opened_in_prompt and not thinking):
        return ""
    return reply


def _with_marked_answer_boxed(text: str) -> str:
    """math-verify looks for \\boxed{} first, and knows neither GSM8K's `#### 42` nor DAPO's `Answer: 42`."""
    marks = list(_MARKED.finditer(text.strip()))
    if not marks or "\\boxed" in text[marks[-1].start() :]:
        return text
    answer = (marks[-1][1] or marks[-1][2]).strip(" *.")
    answer = re.sub(r"(?<=\d)[ ,](?=\d{3}(?![\d/]))", "", answer)  # between thousands
    answer = re.sub(r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}", answer)  # a mixed number
    if not (number := re.fullmatch(rf"({_NUMBER})(?:\$? +([A-Za-z]{{2}}.*))?", answer)):
        return "\\boxed{" + answer.strip("$") + "}"
    words = (number[2] or "").lower().split()
    if "or" in words or words[:1] in (["and"], ["to"]):  # it names several
        return ""
    scale = _SCALES.get(words[0], 1) if words else 1
    return f"\\boxed{{{Decimal(number[1].replace('$', '')) * scale:f}}}"


def _as_solution(answer: Any) -> str:
    """A bare answer goes into a box, so that all of it is read and not only its last number."""
    text = f"{Decimal(str(answer)):f}" if isinstance(answer, float) else _with_marked_answer_boxed(str(answer))
    is_sentence = "\\" not in text and re.search(r"\d", text) and re.search(r"[A-Za-z]{3,} | [A-Za-z]{3,}", text)
    return text if is_sentence or "\\boxed" in text else f"\\boxed{{{text}}}"


def _are_equal(solution: str, reply: str, seconds: float) -> bool:
    """In the checker's process."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    places = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
    with checker.limited(seconds):
        right, given = (parse(text, places, parsing_timeout=None) for text in (solution, reply))
        if right and given and all(re.fullmatch("[A-Za-z]{2,}", str(each[-1])) for each in (right, given)):
            return right[-1].lower() == given[-1].lower()  # as a product, ACB would equal ABC
        # math-verify rounds to six decimals, which would make all small numbers equal.
        is_small = bool(right) and getattr(right[0], "is_number", False) and 0 < abs(complex(right[0])) < 1e-3
        return verify(right, given, float_rounding=30 if is_small else 6, timeout_seconds=None)


_CHECKER = checker.Checker(__file__)

if __name__ == "__main__":
    logging.disable()
    _are_equal("\\boxed{x + 1}", "", seconds=600)  # the first parse is slow
    checker.serve(_are_equal)
