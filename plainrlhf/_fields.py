"""What a config's field can say about its flag, beside its type: a range, a trait, or an automatic default.

temperature: Positive = 1.0
ref_model: Annotated[str | None, PATH] = None
learning_rate: NonNegative = AUTO
"""

from __future__ import annotations

import dataclasses
import enum
import math
import typing
from collections.abc import Callable
from typing import Annotated, Any

from plainrlhf._messages import UserError


class Trait(enum.Enum):
    PATH = "It names files, folders or Hub ids. A local one is never shown whole in a model card or in wandb."
    ADDS_UP = "If the flag comes twice on the command line, both values count."
    FREE_ON_RESUME = "It may change on --resume, because it does not alter what is trained."
    NOT_INHERITED = "A new run does not take it over from another run's run.json."
    NO_FLAG = "Our code fills this field in. It is no flag, and run.json does not record it."


@dataclasses.dataclass(frozen=True)
class _Range:
    wording: str
    holds: Callable[[float], bool]
    most_bits: int = 48  # of an integer. Counts get multiplied, and must not overflow then


Positive = Annotated[float, _Range("above 0", lambda value: 0 < value < math.inf)]
NonNegative = Annotated[float, _Range("0 or more", lambda value: 0 <= value < math.inf)]
Fraction = Annotated[float, _Range("between 0 and 1", lambda value: 0 <= value <= 1)]
Share = Annotated[float, _Range("above 0 and at most 1", lambda value: 0 < value <= 1)]
Count = Annotated[int, _Range("1 or more", lambda value: value >= 1)]
Whole = Annotated[int, _Range("0 or more", lambda value: value >= 0)]
Seed = Annotated[int, _Range("0 or more", lambda value: value >= 0, most_bits=64)]


class _Auto(float):
    def __repr__(self) -> str:
        return "auto"  # for --help


AUTO: float = _Auto("nan")  # a default that depends on other flags or on the data, and that the script fills in


class Automatic(float):
    """The number that a script puts in the place of `AUTO`.

    The run prints it with its `reason`. A resumed run keeps it, and a new run that starts from this one's run.json
    decides it again.
    """

    reason: str

    def __new__(cls, value: float, reason: str = "its default with these flags") -> Automatic:
        number = super().__new__(cls, value)
        number.reason = reason
        return number


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def hints(config_type: type) -> dict[str, Any]:
    """The type of every field, with its annotations. The fields of nested configs stand beside the others."""
    own = typing.get_type_hints(config_type, include_extras=True)
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(config_type):
        hint = own[field.name]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            flat |= hints(hint)
        else:
            flat[field.name] = hint
    return flat


def _annotations(hint: Any) -> list[object]:
    """What `Annotated` adds to a type. In `Count | None` and the like, that is one level down."""
    own = list(getattr(hint, "__metadata__", ()))
    return own + [each for member in typing.get_args(hint) for each in _annotations(member)]


def with_trait(config_type: type, trait: Trait) -> set[str]:
    """The names of the fields that have this trait, nested ones included."""
    return {name for name, hint in hints(config_type).items() if trait in _annotations(hint)}


def flags(config: object) -> dict[str, Any]:
    """The value of every flag of a config and of the configs nested in it, by its field's name."""
    hidden = with_trait(type(config), Trait.NO_FLAG)
    flat: dict[str, Any] = {}
    for name, value in vars(config).items():
        if dataclasses.is_dataclass(value):
            flat |= flags(value)
        elif name not in hidden:
            flat[name] = value
    return flat


def check_ranges(config: object) -> None:
    """Refuse a value that lies outside the range of its field's type."""
    values = flags(config)
    for name, hint in hints(type(config)).items():
        value = values.get(name)
        if not isinstance(value, int | float) or value is AUTO:
            continue
        for rule in _annotations(hint):
            if isinstance(rule, _Range):
                _check_range(name, value, rule)


def _check_range(name: str, value: float, rule: _Range) -> None:
    if not rule.holds(value):
        raise UserError(f"{flag_name(name)} must be {rule.wording}, not {value}.")
    if isinstance(value, int) and value.bit_length() > rule.most_bits:
        raise UserError(f"{flag_name(name)} is too large: {value}.")
