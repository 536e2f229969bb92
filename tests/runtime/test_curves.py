"""curves.png of a long run: few points, every spike, and no line of the log read twice."""

import json
import random
from pathlib import Path

import kit
import pytest
from matplotlib.axes import Axes

from plainrlhf.runtime import _curves, _log


def append(lines):
    with Path("metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


@pytest.fixture
def plotted(monkeypatch):
    """The points of the latest curve of each plot's title and label."""
    curves = {}
    plot = Axes.plot

    def keep(axes, steps, values, style, label):
        curves[axes.get_title(), label] = dict(zip(steps, values, strict=True))
        return plot(axes, steps, values, style, label=label)

    monkeypatch.setattr(Axes, "plot", keep)
    return curves


@pytest.mark.curves
def test_a_long_curve_keeps_the_extremes_of_every_stretch_and_all_evaluations(plotted):
    noise = random.Random(0)
    lines = [{"step": step, "loss": noise.random()} for step in range(1, 10_001)]
    lines[4]["loss"], lines[7000]["loss"], lines[9000]["loss"] = 50.0, -50.0, None
    for line in lines[499::500]:
        line["eval/loss"] = noise.random()
    history = _curves.History(Path())
    for start in range(0, len(lines), 700):
        append(lines[start : start + 700])
        history.read_new_lines()
    _curves.draw(history)

    losses = {line["step"]: line["loss"] for line in lines if line["loss"] is not None}
    stretches = [[step for step in range(start, start + 16) if step in losses] for start in range(0, 10_001, 16)]
    extremes = sorted({pick(stretch, key=losses.get) for stretch in stretches for pick in (min, max)})
    assert list(plotted["loss", "train"].items()) == [(step, losses[step]) for step in extremes]
    assert {5, 7001} <= set(extremes)
    assert plotted["loss", "eval"] == {line["step"]: line["eval/loss"] for line in lines[499::500]}


@pytest.mark.curves
def test_a_run_reads_each_line_once_and_a_resumed_one_draws_them_all(plotted, monkeypatch):
    read, parsed = [], _log._parsed
    monkeypatch.setattr(_log, "_parsed", lambda line: read.append(line) or parsed(line))
    kit.train("sft", save_every=1, max_steps=3)
    assert len(read) == 3
    lines = kit.train("sft", save_every=1, max_steps=4, resume=True)
    assert plotted["loss", "train"] == {line["step"]: line["loss"] for line in lines} and len(lines) == 4
