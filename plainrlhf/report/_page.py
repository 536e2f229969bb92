"""report.html: one file, with no script and nothing to fetch. Every text in it is escaped."""

import base64
import io
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from plainrlhf import console, runtime
from plainrlhf.report._tables import Figures, tables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Log = list[dict[str, Any]]  # the lines of a run's metrics.jsonl


class Shown(NamedTuple):
    """A model's first answer to a prompt."""

    name: str
    text: str
    score: float | None


class SideBySide(NamedTuple):
    prompt: str
    answers: list[Shown]

    def difference(self) -> tuple[float, int]:
        """How much the answers differ: the spread of their scores, and the number of words that not all have."""
        scores = [each.score for each in self.answers if each.score is not None] or [0.0]
        words = [set(each.text.split()) for each in self.answers]
        return max(scores) - min(scores), len(set.union(*words) - set.intersection(*words))


def page(setting: str, verdicts: list[str], results: list[Figures], logs: list[Log], rows: list[SideBySide]) -> str:
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    picture = _picture(results, logs)
    text = template.render(setting=setting, verdicts=verdicts, tables=tables(results), picture=picture, rows=rows)
    return console.escape(text)


def _picture(results: list[Figures], logs: list[Log]) -> str:
    """A PNG in base64, of score against KL and of the runs' curves. A model has the same colour in every panel."""
    from matplotlib.figure import Figure

    has_scores = any(map(_has_score_and_kl, results))
    metrics = [name for name in ("score", "kl", "loss", "accuracy") if any(runtime.series(log, name) for log in logs)]
    count = len(metrics) + 1 if has_scores else len(metrics)
    if not count:
        return ""
    columns = min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(4.4 * columns, 3.2 * rows), layout="constrained")
    panels = (figure.add_subplot(rows, columns, number + 1) for number in range(count))
    if has_scores:
        _plot_score_against_kl(next(panels), results)
    for metric in metrics:
        _plot_training(next(panels), metric, results, logs)
    for axes in figure.axes:
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=8)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=90)
    return base64.b64encode(image.getvalue()).decode()


def _legend_label(name: str) -> str:
    """The end of a model's name, escaped. matplotlib would read $ as maths, and skip a label that starts with _."""
    return " " + ascii(name[-40:])[1:-1].replace("$", r"\$")


def _has_score_and_kl(figures: Figures) -> bool:
    return figures.get("score") is not None and figures.get("kl") is not None


def _plot_score_against_kl(axes: "Axes", results: list[Figures]) -> None:
    axes.set(title="score against KL", xlabel="nats from the reference")
    placed = {f"C{index}": each for index, each in enumerate(results) if _has_score_and_kl(each)}
    for colour, figures in placed.items():
        axes.plot(figures["kl"], figures["score"], "o", color=colour, label=_legend_label(figures["name"]))
    colour, first = next(iter(placed.items()))
    curve = [(each["kl"], each["score"]) for each in first.get("best_of", []) if _has_score_and_kl(each)]
    is_the_reference = first["kl"] == 0
    if curve and is_the_reference:
        axes.plot(*zip(*curve, strict=True), ".:", color=colour, label="its best of n")


def _plot_training(axes: "Axes", metric: str, results: list[Figures], logs: list[Log]) -> None:
    axes.set(title=f"{metric} in training (dashed: held out)", xlabel="step")
    for index, (figures, lines) in enumerate(zip(results, logs, strict=True)):
        label: str | None = _legend_label(figures["name"])
        for key, points in runtime.series(lines, metric).items():
            style = "-" if key == metric else "o--"
            axes.plot(list(points), list(points.values()), style, color=f"C{index}", label=label)
            label = None  # the legend names each model once
