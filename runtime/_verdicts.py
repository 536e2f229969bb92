"""compare.py's figures in words. Each claim rests on a 95% interval."""

from typing import Any


def on_answers(result: dict[str, Any], baseline: str) -> str:
    name, (low, high) = result["name"], result["win_rate_interval"]
    if high < 0.5:
        return f"{name} loses to {baseline}."
    if low <= 0.5:
        return f"{name} is within the noise of {baseline}."
    return f"{name} beats {baseline}.{_on_length(result)}"


def _on_length(result: dict[str, Any]) -> str:
    if not (interval := result.get("win_rate_at_equal_length_interval")):
        return " One side is always the longer, so length may be part of that."
    low, high = interval
    half_the_gain = (0.5 + result["win_rate"]) / 2
    if high < half_the_gain:
        return " Over half of that gain goes with the answers' length."
    if low <= 0.5:
        return " At equal length the gain is within the noise."
    return ""


def on_pairs(result: dict[str, Any]) -> str:
    name, (low, high) = result["name"], result["accuracy_interval"]
    if high < 0.5:
        return f"{name} ranks the pairs worse than chance."
    if low <= 0.5:
        return f"{name} ranks the pairs within the noise of chance."
    if low <= max(result["longer_wins"], 1 - result["longer_wins"]):
        return f"{name} ranks the pairs better than chance, but not clearly better than length alone does."
    return f"{name} ranks the pairs better than chance."
