"""The models' figures as tables of text, for the terminal and the page."""

from typing import Any

Figures = dict[str, Any]  # a model's, as report.json holds them
Table = list[list[str]]

_HEADINGS = {"score": "score", "win_rate": "win rate", "win_rate_at_equal_length": "at equal length", "kl": "KL"}
_HEADINGS |= {"length": "length", "ended": "ended", "variety": "variety", "equal_groups": "all score alike"}
_HEADINGS |= {"accuracy": "accuracy", "longer_wins": "longer wins"}
_FORMATS = {"score": ".3f", "kl": ".2f", "length": ".1f", "variety": ".2f"}  # the others are shares


def _cell(figures: Figures, key: str, form: str = "") -> str:
    if figures.get(key) is None:
        return "-"
    form = form or _FORMATS.get(key, ".0%")
    text = format(figures[key], form)
    if interval := figures.get(f"{key}_interval"):
        text += f" ({interval[0]:{form}} to {interval[1]:{form}})"
    return text


def tables(results: list[Figures]) -> list[Table]:
    keys = [key for key in _HEADINGS if any(figures.get(key) is not None for figures in results)]
    main = [["model", *(_HEADINGS[key] for key in keys)]]
    best = [["model", "n", "best of n", "pass@n", "KL at most"]]
    names = dict.fromkeys(name for figures in results for name in figures.get("parts", {}))
    part_keys = [name for name in names if name.removesuffix("_interval") not in names.keys() - {name}]
    parts = [["model", *part_keys]]
    baseline = next((figures for figures in results if "win_rate" in figures), None)
    for figures in results:
        is_blank = {key: figures is baseline and key.startswith("win_rate") for key in keys}  # against itself
        main.append([figures["name"], *("" if is_blank[key] else _cell(figures, key) for key in keys)])
        if figures.get("parts"):
            parts.append([figures["name"], *(_cell(figures["parts"], key, ".3f") for key in part_keys)])
        for each in figures.get("best_of", []):
            best.append([figures["name"], str(each["n"]), *(_cell(each, key) for key in ("score", "pass", "kl"))])
    return [table for table in (main, parts, best) if len(table) > 1]
