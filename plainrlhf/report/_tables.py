"""The models' figures as tables of text, for the terminal and the page."""

from typing import Any

Figures = dict[str, Any]  # one model's figures, as report.json holds them
Table = list[list[str]]

_HEADINGS = {
    "score": "score",
    "win_rate": "win rate",
    "win_rate_at_equal_length": "at equal length",
    "kl": "KL",
    "length": "length",
    "ended": "ended",
    "variety": "variety",
    "equal_groups": "all score alike",
    "accuracy": "accuracy",
    "longer_wins": "longer wins",
}
_FORMATS = {"score": ".3f", "kl": ".2f", "length": ".1f", "variety": ".2f"}  # any other figure is a percentage


def _cell(figures: Figures, key: str, number_format: str = "") -> str:
    """A figure, followed by its interval if it has one."""
    if figures.get(key) is None:
        return "-"
    number_format = number_format or _FORMATS.get(key, ".0%")
    text = format(figures[key], number_format)
    if interval := figures.get(f"{key}_interval"):
        text += f" ({interval[0]:{number_format}} to {interval[1]:{number_format}})"
    return text


def tables(results: list[Figures]) -> list[Table]:
    """The tables that have any row below their headings."""
    all_tables = [_main_table(results), _parts_table(results), _best_of_table(results)]
    return [table for table in all_tables if len(table) > 1]


def _main_table(results: list[Figures]) -> Table:
    keys = [key for key in _HEADINGS if any(figures.get(key) is not None for figures in results)]
    baseline = next((figures for figures in results if "win_rate" in figures), None)
    table = [["model", *(_HEADINGS[key] for key in keys)]]
    for figures in results:
        row = [figures["name"]]
        for key in keys:
            is_against_itself = figures is baseline and key.startswith("win_rate")
            row.append("" if is_against_itself else _cell(figures, key))
        table.append(row)
    return table


def _parts_table(results: list[Figures]) -> Table:
    """Each reward by itself, and each metric that the user's code logged."""
    names = dict.fromkeys(name for figures in results for name in figures.get("parts", {}))
    intervals = {f"{name}_interval" for name in names}
    keys = [name for name in names if name not in intervals]
    table = [["model", *keys]]
    for figures in results:
        if figures.get("parts"):
            table.append([figures["name"], *(_cell(figures["parts"], key, ".3f") for key in keys)])
    return table


def _best_of_table(results: list[Figures]) -> Table:
    table = [["model", "n", "best of n", "pass@n", "KL at most"]]
    for figures in results:
        for best in figures.get("best_of", []):
            table.append([figures["name"], str(best["n"]), *(_cell(best, key) for key in ("score", "pass", "kl"))])
    return table
