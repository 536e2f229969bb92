"""Reward functions for ppo.py and grpo.py, as in: --reward-fn examples/rewards.py:maths

Each gets a batch by keyword, and gives a number for each completion, or None where it does not apply.
"""

import contextlib
import faulthandler
import importlib.util
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from decimal import Decimal
from typing import Any

if not importlib.util.find_spec("math_verify"):
    from plainrlhf.console import UserError

    raise UserError(f"{__file__} needs math-verify: pip install math-verify")

SECONDS_PER_ANSWER = 5  # an answer that takes longer to check, such as 9^9^9^9, is wrong

_NUMBER = r"-?\$?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
# GSM8K's last line. With words after the number and more lines below, it is a Markdown heading.
_MARKED_NUMBER = re.compile(rf"####\s*({_NUMBER})(?:\.?\s*$| .*\Z)", re.MULTILINE)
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
            scores.append(float(_CHECKER.are_equal(_as_solution(right), _with_marked_number_boxed(reply))))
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


def _with_marked_number_boxed(text: str) -> str:
    """math-verify looks for \\boxed{} first, and does not know GSM8K's `#### 42`."""
    numbers = _MARKED_NUMBER.findall(text.strip())
    if numbers and "\\boxed" not in text:
        return "\\boxed{" + re.sub("[$,]", "", numbers[-1]) + "}"
    return text


def _as_solution(answer: Any) -> str:
    """A bare answer goes into a box, so that all of it is read and not only its last number."""
    text = f"{Decimal(str(answer)):f}" if isinstance(answer, float) else _with_marked_number_boxed(str(answer))
    is_sentence = "\\" not in text and re.search(r"\d", text) and re.search(r"[A-Za-z]{3,} | [A-Za-z]{3,}", text)
    return text if is_sentence or "\\boxed" in text else f"\\boxed{{{text}}}"


class _Checker:
    """math-verify in a process of its own. Its time limit is a signal, which no thread gets and no huge power heeds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def are_equal(self, solution: str, reply: str) -> bool:
        with self._lock:
            process = self._process or self._start()
            assert process.stdin and process.stdout
            self._process = None  # until it has answered, so that a late verdict is never taken for the next one
            print(json.dumps([solution, reply, SECONDS_PER_ANSWER]), file=process.stdin, flush=True)
            if verdict := process.stdout.readline():
                self._process = process
                return json.loads(verdict)
            process.communicate()  # it ran out of time
            return False

    @staticmethod
    def _start() -> subprocess.Popen[str]:
        command = [sys.executable, "-P", __file__]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if not (process.stdout and process.stdout.readline()):
            raise RuntimeError("math-verify did not start")
        return process


def _serve() -> None:
    """The checker's process: a verdict for each line, until its parent ends."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a run that is stopped still finishes its step
        signal.signal(number, signal.SIG_IGN)
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    logging.disable()
    places = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
    parse("\\boxed{x + 1}", places, parsing_timeout=None)  # the first parse is slow
    print("ready", flush=True)
    with open(os.devnull, "w") as nowhere, contextlib.suppress(BrokenPipeError):
        for solution, reply, seconds in map(json.loads, sys.stdin):
            faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)
            right, given = (parse(text, places, parsing_timeout=None) for text in (solution, reply))
            is_equal = verify(right, given, timeout_seconds=None)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(is_equal), flush=True)


_CHECKER = _Checker()

if __name__ == "__main__":
    _serve()
