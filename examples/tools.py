"""Plain Python functions as a model's tools, for agent.py. To have your own, subclass `ToolUse` as `Calculator` does.

    python agent.py --model Qwen/Qwen2.5-0.5B-Instruct --env examples/tools.py:Calculator --dataset problems.jsonl

In a file of your own, write `from plainrlhf.examples.tools import ToolUse`.
The model picks a function and its arguments, and none of its text is ever run as code.
"""

import operator
from collections.abc import Callable
from typing import Any

from transformers.utils import get_json_schema

from plainrlhf.examples import rewards


class ToolUse:
    """The model calls functions until it replies without a call. That reply is its answer, and is scored."""

    functions: tuple[Callable[..., Any], ...] = ()

    def reset(self, question: str, answer: Any) -> list[dict[str, str]]:
        self._answer = answer
        self.tools = [get_json_schema(function) for function in self.functions]  # shown by the chat template
        return [{"role": "user", "content": question}]

    def step(self, text: str, tool_calls: list[dict[str, Any]]) -> tuple[list[dict[str, str]], float, bool]:
        if not tool_calls:
            self.metrics: dict[str, float] = getattr(self, "metrics", {})  # a subclass may have some of its own
            (score,) = rewards.maths([text], [self._answer], log_metric=self.metrics.__setitem__)
            return [], score or 0.0, True
        results = [{"role": "tool", "name": call["name"], "content": self._run(**call)} for call in tool_calls]
        return results, 0.0, False

    def _run(self, name: str, arguments: dict[str, Any]) -> str:
        by_name = {function.__name__: function for function in self.functions}
        if not name:
            return "Error: that tool call is malformed."
        if name not in by_name:
            return f"Error: the tools are {', '.join(by_name)}."
        try:
            return str(by_name[name](**arguments))
        except Exception as error:  # a wrong call is the model's mistake, and one to learn from
            return f"Error: {error}"


def calculate(a: float, operation: str, b: float) -> str:
    """Add, subtract, multiply or divide two numbers.

    Args:
        a: The first number.
        operation: What to do. (choices: ["+", "-", "*", "/"])
        b: The second number.
    """
    operations = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
    return f"{operations[operation](float(a), float(b)):.12g}"


class Calculator(ToolUse):
    """An environment with a calculator, for rows that have a `question` and an `answer`, as GSM8K's do."""

    functions = (calculate,)
