"""Draw the README's picture from the report of `make demo`: the first three held-out prompts, before and after.

python examples/demo_picture.py runs/demo/report demo.png
"""

import json
import textwrap
from pathlib import Path
from typing import Any

import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PROMPTS_SHOWN = 3
LINE_WIDTH = 44  # characters
HEADINGS = ("You say", "Before", "After DPO")
BACKGROUNDS = ("white", "#eef0f3", "#dcf3e1")


def answer_text(model: dict[str, Any]) -> str:
    """A model's first answer in a line of scores.jsonl, with an ellipsis if the token limit cut it off."""
    text = model["answers"][0]
    return text if model["ended"][0] else f"{text} …"


def caption(summary: dict[str, Any]) -> str:
    _, trained = summary["models"]
    low, high = trained["win_rate_interval"]
    return (
        f"On {summary['prompts']} prompts that training never saw, a sentiment classifier prefers the new answer "
        f"{trained['win_rate']:.0%} of the time (95% interval: {low:.0%} to {high:.0%})."
    )


def fill_cell(cell: Axes, text: str, background: str) -> None:
    cell.set(xticks=[], yticks=[], facecolor=background)
    cell.spines[:].set_color("#d0d7de")
    wrapped = textwrap.fill(text, LINE_WIDTH)
    cell.text(0.04, 0.5, wrapped, fontsize=11, verticalalignment="center", linespacing=1.4, parse_math=False)


def draw(report: Path) -> Figure:
    lines = (report / "scores.jsonl").read_text("utf-8").splitlines()
    summary = json.loads((report / "report.json").read_text("utf-8"))

    figure = Figure(figsize=(12, 4.2), layout="constrained")
    cells = figure.subplots(PROMPTS_SHOWN, len(HEADINGS))
    for cell, heading in zip(cells[0], HEADINGS, strict=True):
        cell.set_title(heading, fontsize=13, fontweight="bold")
    for row_of_cells, line in zip(cells, lines[:PROMPTS_SHOWN], strict=True):
        row = json.loads(line)
        before, after = row["models"]
        texts = [row["prompt"][-1]["content"], answer_text(before), answer_text(after)]
        for cell, text, background in zip(row_of_cells, texts, BACKGROUNDS, strict=True):
            fill_cell(cell, text, background)
    figure.supxlabel(caption(summary), fontsize=11)
    return figure


def main(report: Path, picture: Path, /) -> None:
    draw(report).savefig(picture, dpi=110)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
