"""Rows that hold several answers and say which is better, as rows with `chosen` and `rejected`.

A wrong guess here would train backwards, so whatever could be read in two ways is asked.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plainrlhf.chat import values
from plainrlhf.chat.values import normal, refusal
from plainrlhf.console import UserError
from plainrlhf.data import _columns
from plainrlhf.data._flags import Flags
from plainrlhf.data._raw_rows import Part, RawRow, naming
from plainrlhf.records import Columns

FIELDS = ("first", "second", "winner", "answers", "scores", "ranks", "score")
_MOST_ANSWERS = 256
_SIDES = (("0", "1"), ("1", "2"), ("a", "b"))
_ANSWER = r"(response|answer|completion|output|conversation|summary|candidate|human_ref|reply|generation|option|text)_?"
_SCORE = r"(winner_model|winner|score|rating|reward)_?"
_WINNER = "winner|better|safer|best|prefer|choice|chosen|selected|label|verdict|vote"
_NO_WINNER = "_(tie|[012ab])$|^is_|labeler"
_TIES = r"tie.*|draw|equal|same|both.*|neither|none|n/a|"
_LISTS = ("answers", "responses", "completions", "outputs", "candidates", "generations")
_RANKINGS = {"scores": "scores", "ratings": "scores", "rewards": "scores", "ranks": "ranks"}

Names = dict[str, str]  # a column by its normal name, or by its field
Judged = tuple[list[object], Sequence[float]]  # answers and their merits. Without a verdict there are no merits


def is_column(name: str) -> bool:
    return bool(re.fullmatch(f"{_ANSWER}[012ab]", normal(name))) or _is_list(name)


def _is_list(name: str) -> bool:
    return normal(name).removeprefix("ranked_") in _LISTS


def has_verdict(columns: list[str]) -> bool:
    """Is there a column that may say which answer won?"""
    names = map(normal, columns)
    return any(re.search(_WINNER, name) and not re.search("chosen|preferred_output", name) for name in names)


def is_judged(raw: Columns) -> bool:
    try:
        if verdicts := find(raw, {}, Flags()):
            pairs(verdicts, raw)
        return verdicts is not None
    except UserError:
        return has_verdict(list(raw)) and any(map(is_column, raw))


@dataclass
class _TwoAnswers:
    answers: list[str]
    judges: list[str]  # a column that names the winner, or a score's column for each answer
    winner_values: list[str]

    def judged(self, raw: Columns) -> Judged:
        answers = [raw[column] for column in self.answers]
        cells = [raw[column] for column in self.judges]
        if len(cells) == 1:
            return answers, self._wins(cells[0], answers)
        if any(map(values.is_empty, cells)):
            return answers, []
        return answers, list(map(values.number, cells, self.judges))

    def _wins(self, winner: object, answers: list[object]) -> list[bool]:
        said = "" if winner is None else re.sub(r"\s+", "_", str(winner).strip().lower()).removesuffix(".0")
        if self.winner_values:
            wins = [normal(said) == each for each in self.winner_values[:2]]
        else:
            sides = zip(self.answers, answers, strict=True)
            wins = [winner == answer or self._names(said, column) for column, answer in sides]
        if any(wins) or normal(said) in self.winner_values[2:] or re.fullmatch(_TIES, said):
            return wins
        raise refusal(
            self.judges[0],
            f"holds {str(winner)[:60]!r}: does that mean {' or '.join(self.answers)}? "
            "Add --winner-values with the value for the first, the value for the second, and any for a tie. "
            "If it is a scale, say which answer won with --row-fn.",
        )

    def _names(self, said: str, column: str) -> bool:
        """In full, or by its last character, as "A" or "model_a" names response_a."""
        if said == normal(column):
            return True
        first_end, second_end = (normal(each)[-1] for each in self.answers)
        # Beside answers 1 and 2, a `label` of 1 is as often "the second of two" or "yes".
        if first_end == second_end or (first_end == "1" and "label" in normal(self.judges[0])):
            return False
        return bool(re.fullmatch(f"((model|assistant)_?|{_ANSWER})?{re.escape(normal(column)[-1])}", said))


@dataclass
class AnswerList:
    answers: list[str]  # the one column
    judges: list[str]  # a column of numbers, unless the answers are in order
    lower_is_better: bool = False

    def judged(self, raw: Columns) -> Judged:
        answers = values.from_text(raw[self.answers[0]])
        if not isinstance(answers, list):
            raise refusal(self.answers[0], f"must be a list of answers, not {str(answers)[:60]}.")
        numbers: Sequence[float] = range(len(answers))
        for column in self.judges:
            cells = values.from_text(raw[column])
            if not isinstance(cells, list) or len(cells) != len(answers) or any(map(values.is_empty, cells)):
                raise refusal(column, f"must hold a number for each of the {len(answers)} answers.")
            numbers = [values.number(value, column) for value in cells]
        return answers, [-number if self.lower_is_better else number for number in numbers]


Verdicts = _TwoAnswers | AnswerList


def find(raw: Columns, mapped: Names, flags: Flags) -> Verdicts | None:
    """How this row and the rest of its file are judged, if they are."""
    present = {normal(column): column for column in raw}
    given: Names = {}
    for name in filter(mapped.get, FIELDS):
        if mapped[name] not in present:
            raise UserError(f"--columns {name}={mapped[name]}: no such column. {_columns.listed(raw)}")
        given[name] = present[mapped[name]]

    if "answers" in given:
        return _answer_list(given["answers"], present, given, flags)
    two = [[given["first"], given["second"]]] if {"first", "second"} <= set(given) else _twins(_ANSWER, present)
    if len(two) > 1:
        raise UserError(
            f"several columns may be the two answers: {', '.join(dict.fromkeys(itertools.chain(*two)))}. "
            "Say which, as in: --columns first=COLUMN second=COLUMN"
        )
    if two:
        return _TwoAnswers(two[0], _judges_of_two(two[0], present, given), list(map(normal, flags.winner_values)))
    for column in present.values():
        if _is_list(column) and _holds_answers(values.from_text(raw[column])):
            return _answer_list(column, present, given, flags)
    return None


def _holds_answers(value: object) -> bool:
    """A list of records does not count, since only the user knows which key is the text."""
    return isinstance(value, list) and not any(isinstance(item, dict) and "role" not in item for item in value)


def two_answers(raw: Columns) -> list[str]:
    """Their columns, if the names tell."""
    return next(iter(_twins(_ANSWER, {normal(column): column for column in raw})), [])


def _twins(stem: str, present: Names) -> list[list[str]]:
    """Pairs of columns such as response_a and response_b."""
    return [
        [present[name], present[name[:-1] + second]]
        for first, second in _SIDES
        for name in present
        if re.fullmatch(stem + first, name) and name[:-1] + second in present
    ]


def _judges_of_two(answers: list[str], present: Names, given: Names) -> list[str]:
    if "winner" in given:
        return [given["winner"]]
    winners = [present[name] for name in present if re.search(_WINNER, name) and not re.search(_NO_WINNER, name)]
    if len(winners) == 1:
        return winners
    ends = [normal(column)[-1] for column in answers]
    scores = [pair for pair in _twins(_SCORE, present) if [normal(column)[-1] for column in pair] == ends]
    if len(scores) == 1 and not winners:
        return scores[0]
    asked = f"Is it {' or '.join(winners)}?" if winners else f"The columns are: {', '.join(present.values())}."
    raise UserError(
        f"which column says whether {' or '.join(answers)} won? {asked} Add --columns winner=COLUMN or, "
        "if the same one always wins, --columns chosen=BETTER rejected=WORSE"
    )


def _answer_list(column: str, present: Names, given: Names, flags: Flags) -> AnswerList:
    if flags.answer_order:
        return AnswerList([column], [], flags.answer_order == "best-first")
    named: Names = {given[kind]: kind for kind in ("scores", "ranks") if kind in given}
    rankings = named or {present[name]: kind for name, kind in _RANKINGS.items() if name in present}
    if len(rankings) != 1:
        raise UserError(
            f"which of {column!r} is best? Add --answer-order best-first or worst-first; or --columns "
            "scores=COLUMN (higher is better) or ranks=COLUMN (each answer's place)."
        )
    return AnswerList([column], list(rankings), "ranks" in rankings.values())


def columns(verdicts: Verdicts) -> list[str]:
    """Those that `pairs` takes the place of."""
    return verdicts.answers + verdicts.judges


class Side(NamedTuple):
    answer: object
    ended: object  # by the row's list of that name, as compare.py writes it


def pairs(verdicts: Verdicts, raw: Columns) -> list[tuple[Side, Side]]:
    """Every better answer with every worse one, the best and the worst first. A tie gives none."""
    if absent := [column for column in columns(verdicts) if column not in raw]:
        raise refusal(absent[0], "is missing, though the first row has it.")
    answers, merits = verdicts.judged(raw)
    if len(merits) > _MOST_ANSWERS:
        raise UserError(
            f"this prompt has {len(merits):,} ranked answers, and every two make a pair. The limit is {_MOST_ANSWERS}: "
            "keep fewer, with --row-fn."
        )
    order = sorted(range(len(merits)), key=lambda index: -merits[index])
    ranked = sorted(itertools.combinations(order, 2), key=lambda two: (-merits[two[0]], merits[two[1]]))
    ended = values.from_text(raw.get("ended"))
    sides = list(
        map(Side, answers, ended if isinstance(ended, list) and len(ended) == len(answers) else [True] * len(answers))
    )
    return [(sides[better], sides[worse]) for better, worse in ranked if merits[better] > merits[worse]]


def ratings_by_prompt(parts: Iterable[Part], rating: Callable[[Columns], tuple[str, Columns, object]]) -> list[Part]:
    """--columns score=: rows that each rate one answer, joined into one row for each prompt.

    That row stands where the prompt's first answer stood, in whichever file. Its other columns become lists.
    """
    groups: dict[str, Columns] = {}
    joined = []
    for part in parts:
        rows: list[RawRow] = []
        for row in part.rows:
            if row.left_out:
                rows.append(row)
                continue
            with naming(row.where):
                key, asking, score = rating(row.columns)
            if values.is_empty(score):
                rows.append(row._replace(left_out="no score"))
                continue
            if key not in groups:
                groups[key] = {column: asking.get(column, []) for column in row.columns}
                rows.append(row._replace(columns=groups[key]))
            for column in groups[key].keys() - asking.keys():
                groups[key][column].append(row.columns.get(column))
        part.notes.append("rows with the same prompt are put together, and count as the first of them")
        joined.append(Part(iter(rows), part.notes))
    return joined
