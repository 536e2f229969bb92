"""report.html: one file with no script and nothing to fetch. Every text in it is escaped."""

import base64
import html
import io
from typing import Any

import console

_MOST_PROMPTS = 300
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Did it get better?</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
.wide { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .35rem .7rem; border-bottom: 1px solid #d8dee4; text-align: right; white-space: nowrap }
th { white-space: normal; overflow-wrap: normal; vertical-align: bottom }
tr > :first-child { text-align: left; white-space: normal; min-width: 10rem }
img { max-width: 100% }
section { border: 1px solid #d8dee4; border-radius: 6px; margin: 1rem 0 }
section p { margin: 0; white-space: pre-wrap; unicode-bidi: isolate }
section > p { background: #f3f5f7; padding: .6rem .8rem; max-height: 14rem; overflow-y: auto }
section > div { display: grid; grid-template-columns: repeat(auto-fit, minmax(14rem, 1fr)); gap: 1rem;
                padding: .6rem .8rem }
small { color: #57606a }
</style>
<h1>Did it get better?</h1>
"""


def render(
    tables: list[list[list[str]]],
    verdicts: list[str],
    results: list[dict[str, Any]],
    runs: dict[str, list[dict[str, Any]]],
    rows: list[dict[str, Any]],
) -> str:
    parts = [_HEAD, *(f"<p><strong>{_text(line)}</strong></p>" for line in verdicts), *map(_table, tables)]
    parts.append(
        "<small>Rates are against the first model, with 95% intervals over prompts. A tie counts half.</small>"
    )
    parts.append(_plots(results, runs))
    if rows:
        shown = (
            f"The {_MOST_PROMPTS} of {len(rows):,} that differ most."
            if len(rows) > _MOST_PROMPTS
            else "Largest differences first."
        )
        parts.append(f"<h2>Answers</h2><small>{shown}</small>")
    for row in rows[:_MOST_PROMPTS]:
        parts.append(f"<section><p>{_text(row['prompt'])}</p><div>")
        for each in row["answers"]:
            score = "" if each["score"] is None else f" · score {each['score']:.3g}"
            parts.append(f"<div><small>{_text(each['name'])}{score}</small><p>{_text(each['text'])}</p></div>")
        parts.append("</div></section>")
    return "\n".join(parts) + "\n</html>\n"


def _text(text: str) -> str:
    return html.escape(console.escape(text))


def _table(table: list[list[str]]) -> str:
    rows = (
        "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(table)], table, strict=False)
    )
    return f"<div class=wide><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table></div>"


def _plots(results: list[dict[str, Any]], runs: dict[str, list[dict[str, Any]]]) -> str:
    """Score against KL, and the runs' curves over each other. A model has one colour in all."""
    from matplotlib.figure import Figure

    placed = [result for result in results if result.get("score") is not None and result.get("kl") is not None]
    logged = {key.rpartition("/")[2] for lines in runs.values() for line in lines for key in line}
    metrics = [name for name in ("score", "kl", "loss", "accuracy") if name in logged]
    if not (count := bool(placed) + len(metrics)):
        return ""
    columns, colours = min(count, 3), {name: f"C{index}" for index, name in enumerate(runs)}
    figure = Figure(figsize=(4.4 * columns, 3.2 * -(-count // columns)), layout="constrained")
    panels = [figure.add_subplot(-(-count // columns), columns, number + 1) for number in range(count)]
    for result in placed:
        panels[0].set(title="score against KL", xlabel="nats from the first model")
        panels[0].plot(result["kl"], result["score"], "o", color=colours[result["name"]], label=_label(result["name"]))
        if result is placed[0] and (
            curve := [(e["kl"], e["score"]) for e in result.get("best_of", []) if e["score"] is not None]
        ):
            panels[0].plot(*zip(*curve, strict=True), ".:", color=colours[result["name"]], label="its best of n")
    for axes, metric in zip(panels[bool(placed) :], metrics, strict=True):
        axes.set(title=f"{metric} in training (dashed: held out)", xlabel="step")
        for name, lines in runs.items():
            keys = {
                key
                for line in lines
                for key in line
                if key == metric or (key.startswith("eval/") and key.endswith(f"/{metric}"))
            }
            for number, key in enumerate(sorted(keys, key=len)):
                points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
                style, label = "-" if key == metric else "o--", None if number else _label(name)
                axes.plot(*zip(*points, strict=True), style, color=colours[name], label=label)
    for axes in panels:
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=8)
    figure.savefig(image := io.BytesIO(), format="png", dpi=90)
    source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<p><img alt="Score against KL, and the training curves" src="{source}"></p>'


def _label(name: str) -> str:
    """matplotlib would read $ as maths, and skip a label that starts with an underscore."""
    return " " + ascii(name[-40:])[1:-1].replace("$", r"\$")
