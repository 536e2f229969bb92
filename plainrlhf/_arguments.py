"""One command line for tyro, from the user's own, their --config files, and the run that they resume."""

import contextlib
import dataclasses
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from plainrlhf import EXAMPLES
from plainrlhf._messages import UserError, first_line, say, warn
from plainrlhf._migrations import migrated

Values = dict[str, Any]  # by a field's name
Words = dict[str, list[str]]  # what follows each flag

PATHS = {"model", "ref_model", "reward_model", "value_model", "teacher", "chat_template"}
PATHS |= {"dataset", "eval_dataset", "row_fn", "reward_fn", "env"}
_ADD_UP = {"--dataset", "--eval-dataset", "--config"}
_NOT_INHERITED = {"output_dir", "resume", "push_to_hub", "hub_public", "hub_replace", "track"}  # by a new run
_NOT_INHERITED |= {"template_date", "vllm_url", "vllm_sync_dir", "vllm_timeout"}


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def _field_name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def flags(config: object) -> Values:
    """Every flag of a config and of the configs nested in it."""
    flat: Values = {}
    for name, value in vars(config).items():
        if dataclasses.is_dataclass(value):
            flat |= flags(value)
        else:
            flat[name] = value
    return flat


def completed(args: list[str], config_type: type) -> list[str]:
    defaults = _defaults(config_type)
    given = _by_flag(args, defaults)
    if "config" not in defaults:  # a copy of a script may have a flag of that name
        for name in reversed(given.pop("--config", [])):
            given = _over(given, _from_file(_found(name), defaults))
    names_no_run = not given.keys() & {"--model", "--dataset"}
    if "--resume" in given and given.get("--output-dir") and names_no_run:
        record = os.path.join(given["--output-dir"][-1], "run.json")
        with contextlib.suppress(UserError):  # the run itself says what is wrong with its folder
            given = _over(given, _from_file(record, defaults, resuming=True))

    words = given.pop("", [])
    for flag, values in given.items():
        if _field_name(flag) in PATHS:
            values = list(map(_found, values))
        if len(values) == 1 and values[0].startswith("-"):
            words.append(f"{flag}={values[0]}")
        else:
            words += [flag, *values]
    return words


def _defaults(config_type: type) -> Values:
    defaults: Values = {}
    for field in dataclasses.fields(config_type):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if dataclasses.is_dataclass(value):
            defaults |= flags(value)
        else:
            defaults[field.name] = value
    return defaults


def _by_flag(args: list[str], defaults: Values) -> Words:
    """A repeated flag's last value wins, but data sets add up. What stands before the first flag is under ""."""
    given: Words = {"": []}
    flag = ""
    for word in args:
        name, equals, value = word.partition("=")
        is_flag = word == "-h" or (name.startswith("--") and " " not in name)
        if not is_flag:
            given[flag].append(word)
            continue
        flag = name.replace("_", "-")
        earlier = given.setdefault(flag, [])
        if flag not in _ADD_UP:
            if earlier and isinstance(defaults.get(_field_name(flag)), list):
                warn(
                    f"{flag} comes twice, and {' '.join(earlier)} is dropped. To have all, list them after one {flag}."
                )
            earlier.clear()
        if equals:
            earlier.append(value)
    return given


def _over(given: Words, stored: Words) -> Words:
    if "--epochs" in given:  # which a stored --max-steps would overrule
        stored.pop("--max-steps", None)
    return stored | given


def _from_file(name: str, defaults: Values, resuming: bool = False) -> Words:
    try:
        text = Path(name).expanduser().read_text("utf-8-sig")
        content = json.loads(text) if name.endswith(".json") else tomllib.loads(text)
        is_run = resuming or isinstance(content.get("flags"), dict)
        stored = _flags_of_run(content, defaults, resuming) if is_run else content
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"--config {name}: cannot read it as TOML or a run.json ({first_line(error)}).") from None

    words: Words = {}
    for key, value in stored.items():
        key = _field_name(key)
        if key not in defaults:
            raise UserError(
                f"--config {name}: this script has no flag {flag_name(key)}. Flags stand outside any table."
            )
        if value == defaults[key]:
            continue
        if isinstance(value, bool):
            words[flag_name(key if value else f"no_{key}")] = []
        elif is_run and key in PATHS:
            words[flag_name(key)] = [located(path, content.get("folder")) for path in _as_words(value)]
        else:
            words[flag_name(key)] = _as_words(value)
    return words


def _flags_of_run(record: Values, defaults: Values, resuming: bool) -> Values:
    stored = migrated(record)["flags"]
    added = stored.keys() - record["flags"].keys()  # which a copy of an older script does not have
    stored = {key: value for key, value in stored.items() if key in defaults or key not in added}
    if resuming:
        return {key: value for key, value in stored.items() if key in defaults}
    return {key: value for key, value in stored.items() if key not in _NOT_INHERITED}


def _as_words(value: object) -> list[str]:
    if isinstance(value, list):
        return [word for item in value for word in _as_words(item)]
    if isinstance(value, dict):
        return [json.dumps(value)]
    return [str(value)]


def _file_of(name: str) -> str:
    """FILE.py of FILE.py:NAME."""
    return re.sub(r"(?<=\.py):\w+$", "", name)


def located(name: str, started_in: str | None) -> str:
    """A stored relative path means the folder that its run was started in."""
    if started_in and started_in != os.getcwd() and Path(started_in, _file_of(name)).exists():
        return str(Path(started_in, name))
    return name


def _found(name: str) -> str:
    """With ~ spelled out, which a shell leaves alone in a file. Where there is no examples/, ours stands in."""
    if name.startswith("examples/") and not Path("examples").exists():
        bundled = str(EXAMPLES.parent / name)
        if Path(_file_of(bundled)).exists():
            say(f"{name} is the one that comes with plainrlhf. `plainrlhf copy examples` writes them all to edit.")
            return bundled
    return os.path.expanduser(name)
