"""Rows that hold several answers and say which is better, as rows with `chosen` and `rejected`.

A wrong guess here would train backwards, so whatever could be read in two ways is asked.
"""

import itertools
import re
from typing import Any

from console import UserError
from data import _values
from data._values import normal

FIELDS = ("first", "second", "winner", "answers", "scores", "ranks", "order")
_SIDES = (("0", "1"), ("1", "2"), ("a", "b"))
_ANSWER = r"(response|answer|completion|output|conversation|summary|candidate|human_ref|reply|generation|option|text)_?"
_SCORE = r"(winner_model|winner|score|rating|reward)_?"
_WINNER = "winner|better|safer|best|prefer|choice|chosen|selected|label|verdict|vote"
_TIES = r"tie.*|draw|equal|same|both.*|neither|none|n/a|"
_LISTS = ("answers", "responses", "completions", "outputs", "candidates", "generations")
_TEXT_KEYS = ("answer", "response", "completion", "output", "text", "content")
_SCORE_KEYS = ("score", "overall_score", "rating", "reward", "pm_score")


def is_column(name: str) -> bool:
    return bool(re.fullmatch(f"{_ANSWER}[012ab]", normal(name))) or normal(name).removeprefix("ranked_") in _LISTS


def has_verdict(columns: list[str]) -> bool:
    """Is there a column that may say which answer won?"""
    return any(
        re.search(_WINNER, normal(name)) and not re.search("chosen|preferred_output", normal(name)) for name in columns
    )


def is_judged(raw: dict[str, Any]) -> bool:
    try:
        return bool((verdicts := Verdicts(raw, {}, [], None)).columns and verdicts.pairs(raw) is not None)
    except UserError:
        return has_verdict(list(raw)) and any(map(is_column, raw))


def _two(stem: str, present: dict[str, str]) -> list[tuple[str, str]]:
    """Pairs of columns such as response_a and response_b."""
    return [
        (present[name], present[name[:-1] + second])
        for first, second in _SIDES
        for name in present
        if re.fullmatch(stem + first, name) and name[:-1] + second in present
    ]


class Verdicts:
    """`columns` are those that `pairs` replaces, and are empty if the row is of no such kind."""

    def __init__(
        self, raw: dict[str, Any], mapped: dict[str, str], winner_values: list[str], answer_order: str | None
    ) -> None:
        present = {normal(column): column for column in raw}
        if absent := [name for name in FIELDS if mapped.get(name) and mapped[name] not in present]:
            raise UserError(
                f"--columns {absent[0]}={mapped[absent[0]]}: no such column. The columns are: {', '.join(raw)}."
            )
        given = {name: present[mapped[name]] for name in FIELDS if mapped.get(name)}
        self._winner_values, self._answer_order = [normal(value) for value in winner_values], answer_order
        self._judge = ""
        self._judges: list[str] = []
        two = [(given["first"], given["second"])] if {"first", "second"} <= set(given) else _two(_ANSWER, present)
        lists = [
            c
            for n, c in present.items()
            if n.removeprefix("ranked_") in _LISTS and isinstance(_values.from_text(raw[c]), list)
        ]
        if len(two) > 1 and "answers" not in given:
            raise UserError(
                f"several columns may be the two answers: {', '.join(dict.fromkeys(sum(two, ())))}. "
                "Say which, as in: --columns first=COLUMN second=COLUMN"
            )
        self._answers = [given["answers"]] if "answers" in given else [*two[0]] if two else lists[:1]
        if len(self._answers) == 2:
            self._find_winner(present, given)
        elif self._answers:
            self._find_ranking(present, given)
        self.columns = [*self._answers, *self._judges]

    def _find_winner(self, present: dict[str, str], given: dict[str, str]) -> None:
        ends = [normal(column)[-1] for column in self._answers]
        scores = [pair for pair in _two(_SCORE, present) if [normal(column)[-1] for column in pair] == ends]
        winners = [
            c for n, c in present.items() if re.search(_WINNER, n) and not re.search("_(tie|[012ab])$|^is_|labeler", n)
        ]
        if "winner" in given or len(winners) == 1:
            self._judge, self._judges = "winner", [given.get("winner") or winners[0]]
        elif len(scores) == 1 and not winners:
            self._judge, self._judges = "scores", [*scores[0]]
        else:
            asked = f"Is it {' or '.join(winners)}?" if winners else f"The columns are: {', '.join(present.values())}."
            raise UserError(
                f"which column says whether {' or '.join(self._answers)} won? {asked} Add --columns winner=COLUMN or, "
                "if the same one always wins, --columns chosen=BETTER rejected=WORSE"
            )

    def _find_ranking(self, present: dict[str, str], given: dict[str, str]) -> None:
        known = {"scores": ("scores", "ratings", "rewards"), "ranks": ("ranks",)}
        found = [(judge, present[name]) for judge, names in known.items() for name in names if name in present]
        found = [(judge, given[judge]) for judge in ("scores", "ranks", "order") if judge in given] or found
        if len(found) == 1 and not self._answer_order:
            self._judge, self._judges = found[0][0], [found[0][1]]

    def pairs(self, raw: dict[str, Any]) -> list[tuple[Any, Any]]:
        """Every better answer with every worse one, the best and the worst first. A tie gives none."""
        if absent := [column for column in self.columns if column not in raw]:
            raise UserError(f"the field {absent[0]!r} is missing, though the first row has it.")
        if len(self._answers) == 2:
            answers, merits = [raw[column] for column in self._answers], self._merits_of_two(raw)
        else:
            answers, merits = self._ranked(raw)
        order = sorted(range(len(merits)), key=lambda index: -merits[index])
        ranked = sorted(itertools.combinations(order, 2), key=lambda two: (-merits[two[0]], merits[two[1]]))
        return [(answers[better], answers[worse]) for better, worse in ranked if merits[better] > merits[worse]]

    def _merits_of_two(self, raw: dict[str, Any]) -> list[float]:
        if self._judge == "scores":
            values = [raw[column] for column in self._judges]
            return [] if any(map(_values.is_empty, values)) else list(map(_values.number, values, self._judges))
        value = raw[self._judges[0]]
        said = "" if value is None else re.sub(r"\.0$", "", re.sub(r"\s+", "_", str(value).strip().lower()))
        if self._winner_values:
            wins = [normal(said) == each for each in self._winner_values[:2]]
            is_tie = normal(said) in self._winner_values[2:]
        else:
            names, is_tie = [normal(column) for column in self._answers], False
            # Beside answers 1 and 2, a `label` of 1 is as often "the second of two" or "yes".
            by_end = names[0][-1] != names[1][-1] and not (names[0][-1] == "1" and "label" in normal(self._judges[0]))
            wins = [
                said == name
                or value == raw[column]
                or (by_end and bool(re.fullmatch(f"((model|assistant)_?|{_ANSWER})?{re.escape(name[-1])}", said)))
                for name, column in zip(names, self._answers, strict=True)
            ]
        if any(wins) or is_tie or re.fullmatch(_TIES, said):
            return list(map(float, wins))
        raise UserError(
            f"the field {self._judges[0]!r} holds {str(value)[:60]!r}: does that mean {' or '.join(self._answers)}? "
            "Add --winner-values, with the value for the first, the value for the second, and any for a tie."
        )

    def _ranked(self, raw: dict[str, Any]) -> tuple[list[Any], list[float]]:
        name, items = self._answers[0], _values.from_text(raw[self._answers[0]])
        if not isinstance(items, list):
            raise UserError(f"the field {name!r} must be a list of answers, not {str(items)[:60]}.")
        records = [item if isinstance(item, dict) and "role" not in item else {"text": item} for item in items]
        answers = [next((record[key] for key in _TEXT_KEYS if key in record), record) for record in records]
        if self._answer_order:
            return answers, [index * (-1 if self._answer_order == "best-first" else 1) for index in range(len(items))]
        if self._judges:
            judge, name, values = self._judge, self._judges[0], _values.from_text(raw[self._judges[0]])
        elif key := next((key for key in ("rank", *_SCORE_KEYS) if all(key in record for record in records)), None):
            judge, values = "ranks" if key == "rank" else "scores", [record[key] for record in records]
        else:
            raise UserError(
                f"which of {name!r} is best? Add --answer-order best-first or worst-first; or --columns scores=COLUMN "
                "(higher is better), ranks=COLUMN (each answer's place) or order=COLUMN (their numbers, best first)."
            )
        if not isinstance(values, list) or len(values) != len(items) or any(map(_values.is_empty, values)):
            raise UserError(f"the field {name!r} must hold a number for each of the {len(items)} answers.")
        numbers = [_values.number(value, name) for value in values]
        if judge == "order":
            if sorted(numbers) not in (list(range(len(items))), list(range(1, len(items) + 1))):
                raise UserError(f"the field {name!r} must name each answer once, by its number.")
            numbers = [numbers.index(each) for each in sorted(numbers)]
        return answers, numbers if judge == "scores" else [-each for each in numbers]
