"""Rows that hold several answers and say which is better, as rows with `chosen` and `rejected`.

A wrong guess here would train backwards, so the user is asked about whatever could be read in two ways.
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
from plainrlhf.data._raw_rows import ColumnOf, Part, RawRow, naming
from plainrlhf.records import Columns

FIELDS = ("first", "second", "winner", "answers", "scores", "ranks", "score")  # that --columns may name
_MOST_ANSWERS = 256

# Two answers in two columns, such as response_a and response_b.
_SUFFIX_PAIRS = (("0", "1"), ("1", "2"), ("a", "b"))
_ANSWER = r"(response|answer|completion|output|conversation|summary|candidate|human_ref|reply|generation|option|text)_?"
_SCORE = r"(winner_model|winner|score|rating|reward)_?"
_WINNER = "winner|better|safer|best|prefer|choice|chosen|selected|label|verdict|vote"
_NOT_A_WINNER = "_(tie|[012ab])$|^is_|labeler"
_TIE = r"tie.*|draw|equal|same|both.*|neither|none|n/a|"  # an empty value is a tie too

# A list of answers in one column.
_LIST_NAMES = ("answers", "responses", "completions", "outputs", "candidates", "generations")
_FIELD_OF_RANKING = {"scores": "scores", "ratings": "scores", "rewards": "scores", "ranks": "ranks"}


class _Judged(NamedTuple):
    answers: list[object]
    merits: Sequence[float]  # higher is better. It is empty if the row gives no verdict


def is_column(name: str) -> bool:
    """True if the name is that of one of two answers, or of a list of answers."""
    return bool(re.fullmatch(f"{_ANSWER}[012ab]", normal(name))) or _is_list_name(name)


def _is_list_name(name: str) -> bool:
    return normal(name).removeprefix("ranked_") in _LIST_NAMES


def has_verdict(columns: list[str]) -> bool:
    """True if one of the columns has a name which suggests that it says which answer won."""
    names = map(normal, columns)
    return any(re.search(_WINNER, name) and not re.search("chosen|preferred_output", name) for name in names)


def is_judged(raw: Columns) -> bool:
    """True if the row holds several answers and a verdict, even one that the user still has to explain."""
    try:
        verdicts = find(raw, {}, Flags())
        if verdicts:
            pairs(verdicts, raw)
    except UserError:
        return has_verdict(list(raw)) and any(map(is_column, raw))
    return verdicts is not None


@dataclass
class _TwoAnswers:
    """The verdicts of a file that has a column for each of two answers."""

    answer_columns: list[str]
    verdict_columns: list[str]  # one that names the winner, or one with each answer's score
    winner_values: list[str]

    def judged(self, raw: Columns) -> _Judged:
        answers = [raw[column] for column in self.answer_columns]
        verdicts = [raw[column] for column in self.verdict_columns]
        if len(verdicts) == 1:
            return _Judged(answers, self._has_won(verdicts[0], answers))
        if any(map(values.is_empty, verdicts)):
            return _Judged(answers, [])
        return _Judged(answers, list(map(values.number, verdicts, self.verdict_columns)))

    def _has_won(self, winner: object, answers: list[object]) -> list[bool]:
        """For each answer, whether the winner column names it. In a tie it names neither."""
        said = "" if winner is None else re.sub(r"\s+", "_", str(winner).strip().lower()).removesuffix(".0")
        if self.winner_values:
            has_won = [normal(said) == each for each in self.winner_values[:2]]
        else:
            sides = zip(self.answer_columns, answers, strict=True)
            has_won = [winner == answer or self._refers_to(said, column) for column, answer in sides]
        is_tie = normal(said) in self.winner_values[2:] or re.fullmatch(_TIE, said)
        if any(has_won) or is_tie:
            return has_won
        raise refusal(
            self.verdict_columns[0],
            f"holds {str(winner)[:60]!r}: does that mean {' or '.join(self.answer_columns)}? "
            "Add --winner-values with the value for the first, the value for the second, and any for a tie. "
            "If it is a scale, say which answer won with --row-fn.",
        )

    def _refers_to(self, said: str, column: str) -> bool:
        """True if a verdict names the column in full or by its suffix, as "A" and "model_a" name response_a."""
        if said == normal(column):
            return True
        first_suffix, second_suffix = map(_suffix, self.answer_columns)
        # Beside answers 1 and 2, a `label` of 1 means "the second of two" or "yes" as often as it means answer 1.
        is_ambiguous_label = first_suffix == "1" and "label" in normal(self.verdict_columns[0])
        if first_suffix == second_suffix or is_ambiguous_label:
            return False
        return bool(re.fullmatch(f"((model|assistant)_?|{_ANSWER})?{re.escape(_suffix(column))}", said))


def _suffix(column: str) -> str:
    return normal(column)[-1]


@dataclass
class AnswerList:
    """The verdicts of a file that has a list of answers in one column."""

    answer_columns: list[str]  # just that one
    verdict_columns: list[str]  # one with a number for each answer, or none if the answers are in order
    lower_is_better: bool = False

    def judged(self, raw: Columns) -> _Judged:
        answers = values.from_text(raw[self.answer_columns[0]])
        if not isinstance(answers, list):
            raise refusal(self.answer_columns[0], f"must be a list of answers, not {str(answers)[:60]}.")
        numbers: Sequence[float] = range(len(answers))
        if self.verdict_columns:
            column = self.verdict_columns[0]
            given = values.from_text(raw[column])
            if not isinstance(given, list) or len(given) != len(answers) or any(map(values.is_empty, given)):
                raise refusal(column, f"must hold a number for each of the {len(answers)} answers.")
            numbers = [values.number(value, column) for value in given]
        return _Judged(answers, [-number if self.lower_is_better else number for number in numbers])


Verdicts = _TwoAnswers | AnswerList


def find(raw: Columns, from_flag: ColumnOf, flags: Flags) -> Verdicts | None:
    """How this row and the rest of its file are judged, or None if they are not. `from_flag` is what --columns says."""
    spelling = _spellings(raw)
    named: ColumnOf = {}
    for field in FIELDS:
        if not from_flag.get(field):
            continue
        if from_flag[field] not in spelling:
            raise UserError(f"--columns {field}={from_flag[field]}: no such column. {_columns.listed(raw)}")
        named[field] = spelling[from_flag[field]]

    if "answers" in named:
        return _answer_list(named["answers"], raw, named, flags)
    if "first" in named and "second" in named:
        candidates = [[named["first"], named["second"]]]
    else:
        candidates = _column_pairs(_ANSWER, raw)
    if len(candidates) > 1:
        raise UserError(
            f"several columns may be the two answers: {', '.join(dict.fromkeys(itertools.chain(*candidates)))}. "
            "Name the two with --columns first=COLUMN second=COLUMN"
        )
    if candidates:
        (answer_columns,) = candidates
        winner_values = list(map(normal, flags.winner_values))
        return _TwoAnswers(answer_columns, _verdict_columns(answer_columns, raw, named), winner_values)
    for column in spelling.values():
        if _is_list_name(column) and _holds_answers(values.from_text(raw[column])):
            return _answer_list(column, raw, named, flags)
    return None


def _spellings(raw: Columns) -> dict[str, str]:
    """How the row spells each column, by its name in lower case and with underscores."""
    return {normal(column): column for column in raw}


def _holds_answers(value: object) -> bool:
    """A list of records does not count, since only the user knows which key holds the text."""
    return isinstance(value, list) and not any(isinstance(item, dict) and "role" not in item for item in value)


def two_answers(raw: Columns) -> list[str]:
    """The columns of the row's two answers, or [] if their names do not tell."""
    candidates = _column_pairs(_ANSWER, raw)
    return candidates[0] if candidates else []


def _column_pairs(stem: str, raw: Columns) -> list[list[str]]:
    """Pairs of columns such as response_a and response_b, whose names match the pattern `stem` before their suffix."""
    spelling = _spellings(raw)
    found = []
    for first_suffix, second_suffix in _SUFFIX_PAIRS:
        for name in spelling:
            partner = name[:-1] + second_suffix
            if re.fullmatch(stem + first_suffix, name) and partner in spelling:
                found.append([spelling[name], spelling[partner]])
    return found


def _verdict_columns(answer_columns: list[str], raw: Columns, named: ColumnOf) -> list[str]:
    """The column that names the winner of two answers, or else the two columns that hold their scores."""
    if "winner" in named:
        return [named["winner"]]
    spelling = _spellings(raw)
    winners = [spelling[name] for name in spelling if re.search(_WINNER, name) and not re.search(_NOT_A_WINNER, name)]
    if len(winners) == 1:
        return winners
    suffixes = list(map(_suffix, answer_columns))
    scores = [pair for pair in _column_pairs(_SCORE, raw) if list(map(_suffix, pair)) == suffixes]
    if len(scores) == 1 and not winners:
        return scores[0]
    choices = f"Is it {' or '.join(winners)}?" if winners else f"The columns are: {', '.join(spelling.values())}."
    raise UserError(
        f"which column says whether {' or '.join(answer_columns)} won? {choices} Add --columns winner=COLUMN or, "
        "if the same one always wins, --columns chosen=BETTER rejected=WORSE"
    )


def _answer_list(column: str, raw: Columns, named: ColumnOf, flags: Flags) -> AnswerList:
    if flags.answer_order:
        return AnswerList([column], [], lower_is_better=flags.answer_order == "best-first")
    rankings: dict[str, str] = {named[field]: field for field in ("scores", "ranks") if field in named}
    if not rankings:
        spelling = _spellings(raw)
        rankings = {spelling[name]: field for name, field in _FIELD_OF_RANKING.items() if name in spelling}
    if len(rankings) != 1:
        raise UserError(
            f"which of {column!r} is best? Add --answer-order best-first or worst-first; or --columns "
            "scores=COLUMN (higher is better) or ranks=COLUMN (each answer's place)."
        )
    return AnswerList([column], list(rankings), lower_is_better="ranks" in rankings.values())


def columns(verdicts: Verdicts) -> list[str]:
    """The columns that `pairs` reads."""
    return verdicts.answer_columns + verdicts.verdict_columns


class Side(NamedTuple):
    answer: object
    ended: object  # its entry in the row's `ended` list, which compare.py writes. False means that it was cut off


def pairs(verdicts: Verdicts, raw: Columns) -> list[tuple[Side, Side]]:
    """Every better answer with every worse one. The first pair is the best with the worst, and a tie gives none."""
    if absent := [column for column in columns(verdicts) if column not in raw]:
        raise refusal(absent[0], "is missing, though the first row has it.")
    answers, merits = verdicts.judged(raw)
    if len(merits) > _MOST_ANSWERS:
        raise UserError(
            f"this prompt has {len(merits):,} ranked answers, and every two make a pair. The limit is {_MOST_ANSWERS}: "
            "keep fewer, with --row-fn."
        )
    ended = values.from_text(raw.get("ended"))
    if not isinstance(ended, list) or len(ended) != len(answers):
        ended = [True] * len(answers)
    sides = list(map(Side, answers, ended))

    best_first = sorted(range(len(merits)), key=lambda index: -merits[index])
    index_pairs = sorted(itertools.combinations(best_first, 2), key=lambda pair: (-merits[pair[0]], merits[pair[1]]))
    return [(sides[better], sides[worse]) for better, worse in index_pairs if merits[better] > merits[worse]]


class Rating(NamedTuple):
    """What a row that rates one answer says."""

    prompt_key: str  # equal for the rows of one prompt
    prompt_columns: Columns
    score: object


def ratings_by_prompt(parts: Iterable[Part], rating_of: Callable[[Columns], Rating]) -> list[Part]:
    """For --columns score=, join the rows that each rate one answer into one row for each prompt.

    That row stands where the prompt's first answer stood, in whichever file. Its other columns become lists.
    """
    row_of_prompt: dict[str, Columns] = {}
    joined_parts = []
    for part in parts:
        rows: list[RawRow] = []
        for row in part.rows:
            if row.left_out:
                rows.append(row)
                continue
            with naming(row.where):
                rating = rating_of(row.columns)
            if values.is_empty(rating.score):
                rows.append(row._replace(left_out="no score"))
                continue
            if rating.prompt_key not in row_of_prompt:
                empty = {column: rating.prompt_columns.get(column, []) for column in row.columns}
                row_of_prompt[rating.prompt_key] = empty
                rows.append(row._replace(columns=empty))
            joined = row_of_prompt[rating.prompt_key]
            for column in joined.keys() - rating.prompt_columns.keys():
                joined[column].append(row.columns.get(column))
        part.notes.append("rows with the same prompt are put together, and count as the first of them")
        joined_parts.append(Part(iter(rows), part.notes))
    return joined_parts
