"""Where flags come from: the command line, over --config files, over the run that --resume continues.

tyro parses the command line. The files only change the defaults that it starts from.
"""

import contextlib
import dataclasses
import enum
import json
import os
import re
import sys
import tomllib
import typing
from pathlib import Path
from typing import Any, TypeVar

import tyro

from plainrlhf import EXAMPLES
from plainrlhf._fields import Trait, flag_name, hints, with_trait
from plainrlhf._messages import UserError, first_line, say, warn
from plainrlhf._migrations import migrated

_Config = TypeVar("_Config")
Values = dict[str, Any]  # by a field's name
Words = dict[str, list[str]]  # the words that follow each flag on the command line


def parse(config_type: type[_Config], args: list[str] | None = None) -> _Config:
    """Make a config from `args`, which are by default the command line."""
    given = _words_by_flag(sys.argv[1:] if args is None else args, config_type)
    has_own_config_flag = "config" in hints(config_type)
    files = [] if has_own_config_flag else given.pop("--config", [])

    layers = [_from_file(_found(name), config_type) for name in files]
    names_no_run = not _names_a_run(given, layers)
    if (folder := _folder_to_resume(given, layers)) and names_no_run:
        layers.insert(0, _from_resumed_run(folder, config_type))
    stored: Values = {}
    for layer in layers:
        if "epochs" in layer:  # an earlier --max-steps would overrule it
            stored.pop("max_steps", None)
        stored |= layer
    if "--epochs" in given:
        stored.pop("max_steps", None)

    docstring = sys.modules[config_type.__module__].__doc__
    return tyro.cli(
        config_type,
        args=_as_args(given, with_trait(config_type, Trait.PATH)),
        default=_unchecked(config_type, stored),
        config=(tyro.conf.OmitArgPrefixes,),
        description=f"{docstring}\n--config FILE reads flags from TOML or a run.json.",
    )


# The command line


def _field_name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _words_by_flag(args: list[str], config_type: type) -> Words:
    """A repeated flag's last value wins, unless its values add up. Words before the first flag stand under ""."""
    types = hints(config_type)
    adding_up = {"config", *with_trait(config_type, Trait.ADDS_UP)}
    given: Words = {"": []}
    flag = ""
    for word in args:
        name, equals, value = word.partition("=")
        is_flag = word == "-h" or (name.startswith("--") and " " not in name)
        if not is_flag:
            given[flag].append(word)
            continue
        flag = name.replace("_", "-")
        earlier = given.pop(flag, [])
        if _field_name(flag) not in adding_up:
            if earlier and _is_list(types.get(_field_name(flag))):
                dropped = " ".join(earlier)
                warn(f"{flag} comes twice, and {dropped} is dropped. To have all, list them after one {flag}.")
            earlier = []
        given[flag] = [*earlier, value] if equals else earlier
    return given


def _as_args(given: Words, paths: set[str]) -> list[str]:
    args = []
    for flag, values in given.items():
        if _field_name(flag) in paths:
            values = list(map(_found, values))
        if not flag:
            args += values
        elif len(values) == 1 and values[0].startswith("-"):  # alone, the value would be taken for a flag
            args.append(f"{flag}={values[0]}")
        else:
            args += [flag, *values]
    return args


def _names_a_run(given: Words, layers: list[Values]) -> bool:
    """True if the user says what to train. Such a command is complete, and takes no flags from a resumed run."""
    named = {*map(_field_name, given), *(name for layer in layers for name in layer)}
    return "model" in named or "dataset" in named


def _folder_to_resume(given: Words, layers: list[Values]) -> str | None:
    stored = {name: value for layer in layers for name, value in layer.items()}
    resumes = "--resume" in given or (stored.get("resume") and "--no-resume" not in given)
    if not resumes:
        return None
    if given.get("--output-dir"):
        return given["--output-dir"][-1]
    return stored.get("output_dir")


# Files


def _from_file(name: str, config_type: type) -> Values:
    content = _read(name)
    if not isinstance(content.get("flags"), dict):
        return _checked(content, name, config_type)
    left_out = with_trait(config_type, Trait.NOT_INHERITED)
    # A copy of a script may be older than some of the flags that a migration adds.
    left_out |= _flags_of_run(content, name).keys() - content["flags"].keys() - hints(config_type).keys()
    stored = {key: value for key, value in _flags_of_run(content, name).items() if key not in left_out}
    return _checked(stored, name, config_type, content.get("folder"))


def _from_resumed_run(folder: str, config_type: type) -> Values:
    name = os.path.join(folder, "run.json")
    with contextlib.suppress(UserError):  # the run itself says what is wrong with its folder
        record = _read(name)
        known = hints(config_type)
        stored = {key: value for key, value in _flags_of_run(record, name).items() if key in known}
        return _checked(stored, name, config_type, record.get("folder"))
    return {}


def _read(name: str) -> Values:
    try:
        text = Path(name).expanduser().read_text("utf-8-sig")
        return dict(json.loads(text)) if name.endswith(".json") else tomllib.loads(text)
    except (OSError, ValueError, TypeError) as error:
        raise _unreadable(name, error) from None


def _flags_of_run(record: Values, name: str) -> Values:
    """A run's flags, without those that its script decided automatically."""
    try:
        record = migrated(record)
        return {key: value for key, value in record["flags"].items() if key not in record["automatic"]}
    except (AttributeError, KeyError, TypeError) as error:
        raise _unreadable(name, error) from None


def _unreadable(name: str, error: Exception) -> UserError:
    return UserError(f"--config {name}: cannot read it as TOML or a run.json ({first_line(error)}).")


def _checked(stored: Values, name: str, config_type: type, started_in: str | None = None) -> Values:
    """A file's values in their fields' types. `started_in` is the folder that its relative paths start from."""
    types = hints(config_type)
    for hidden in with_trait(config_type, Trait.NO_FLAG):
        del types[hidden]
    paths = with_trait(config_type, Trait.PATH)
    values: Values = {}
    for key, value in stored.items():
        field = _field_name(key)
        flag = flag_name(field)
        if field not in types:
            raise UserError(f"--config {name}: this script has no flag {flag}. Flags stand outside any table.")
        value = _converted(value, types[field], f"--config {name}: {flag}")
        if field in paths and isinstance(value, list):
            value = [_found(located(path, started_in)) for path in value]
        elif field in paths and isinstance(value, str):
            value = _found(located(value, started_in))
        values[field] = value
    return values


def _converted(value: object, hint: Any, label: str) -> object:
    """tyro trusts its defaults, so a value from a file is checked here, and made a tuple or a Path if need be."""
    import pydantic

    if isinstance(value, dict):  # a table stands for the JSON that the flag takes
        value = json.dumps(value)
    if _is_list(hint) and not isinstance(value, list):
        value = [value]
    if isinstance(hint, enum.EnumType) and value in hint.__members__:  # tyro knows a member by its name
        return hint[str(value)]
    try:
        adapter = pydantic.TypeAdapter(hint, config={"coerce_numbers_to_str": True})
        return adapter.validate_python(value, strict=isinstance(value, bool))  # or `true` would pass for the number 1
    except pydantic.ValidationError as error:
        raise UserError(f"{label} cannot be {value!r}. {error.errors()[0]['msg']}.") from None


def _is_list(hint: Any) -> bool:
    bare = getattr(hint, "__origin__", None) if hasattr(hint, "__metadata__") else hint
    return typing.get_origin(bare) is list


def _unchecked(config_type: type[_Config], values: Values) -> _Config:
    """A config with these values over its defaults.

    Its `__post_init__` is not run. That checks flags against each other and fills in `AUTO`, which has to wait until
    the command line has had its say.
    """
    config = object.__new__(config_type)
    for field in dataclasses.fields(config_type):  # type: ignore[arg-type]
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        else:
            default = tyro.MISSING if field.default is dataclasses.MISSING else field.default
        if dataclasses.is_dataclass(default):
            value = _unchecked(type(default), vars(default) | values)
        else:
            value = values.get(field.name, default)
        object.__setattr__(config, field.name, value)
    return config


# Paths


def _file_of(name: str) -> str:
    """FILE.py of FILE.py:NAME."""
    return re.sub(r"(?<=\.py):\w+$", "", name)


def located(name: str, started_in: str | None) -> str:
    """A stored relative path means the folder that its run was started in."""
    if started_in and started_in != os.getcwd() and Path(started_in, _file_of(name)).exists():
        return str(Path(started_in, name))
    return name


def _found(name: str) -> str:
    """Expand ~, which no shell has done in a config file. Where there is no examples/ folder, ours stands in."""
    if name.startswith("examples/") and not Path("examples").exists():
        bundled = str(EXAMPLES.parent / name)
        if Path(_file_of(bundled)).exists():
            say(f"{name} is the one that comes with plainrlhf. `plainrlhf copy examples` writes them all to edit.")
            return bundled
    return os.path.expanduser(name)
