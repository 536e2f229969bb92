"""run.json: what a run is, and whether --resume continues the same one."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import json
import os
import shlex
import sys
import uuid
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from plainrlhf import _migrations, console, data, models
from plainrlhf.console import UserError
from plainrlhf.runtime import _safe_writes
from plainrlhf.runtime._batches import Batches
from plainrlhf.runtime._flags import Flags
from plainrlhf.runtime._overwriting import Json

_LIBRARIES = ("torch", "transformers", "datasets", "accelerate", "peft")
_LENGTH_FLAGS = {"epochs", "max_steps"}  # these are compared as a number of steps
_ADVICE = "Repeat the first command, or choose another --output-dir."
_version = functools.cache(importlib.metadata.version)


class _HasRunFlags(Protocol):
    run: Flags


_Config = TypeVar("_Config", bound=_HasRunFlags)


class Script(NamedTuple):
    name: str
    source: bytes | None


def script_of(config: object, algorithm: str) -> Script:
    """The file that defines the config's class. A notebook has no file, and goes by the algorithm's name."""
    module = sys.modules.get(type(config).__module__)
    path = Path(getattr(module, "__file__", None) or "").resolve()
    if path.is_file():
        return Script(path.stem, path.read_bytes())
    return Script(algorithm, None)


def _as_stored(value: object) -> object:
    """A flag as run.json gives it back, so that a tuple or a Path equals itself after a resume."""

    def spell(other: object) -> object:
        if isinstance(other, set | frozenset):
            return sorted(other)
        if isinstance(other, enum.Enum):
            return other.name
        return str(other)

    return json.loads(json.dumps(value, default=spell))


def automatic_flags(config: object) -> dict[str, console.Automatic]:
    """The flags that the script decided by itself."""
    return {name: value for name, value in console.flags(config).items() if isinstance(value, console.Automatic)}


def _at_default(config: object) -> list[str]:
    """The script's own hyperparameters that have their default values."""
    return [name for name, value in vars(config).items() if getattr(type(config), name, ...) == value]


def read(folder: Path) -> Json | None:
    """run.json or, if that is lost or cut, its copy in the newest checkpoint that has one."""
    states = [checkpoint / "state.json" for checkpoint in reversed(_safe_writes.checkpoints(folder))]
    for path in [folder / "run.json", *states]:
        content = _safe_writes.json_if_ours(path) or {}
        if "flags" in (record := content.get("run", content)):
            return _migrations.migrated(record)
    return None


def earlier(folder: Path) -> Json | None:
    """The content of run.json, if the folder also holds a model or a checkpoint to resume."""
    record = read(folder)
    if record and (record["model_files"] or _safe_writes.checkpoints(folder) or (folder / "best").exists()):
        return record
    return None


def with_earlier_defaults(config: _Config) -> _Config:
    """The config of a resumed run as it started, even if a default has changed since. Otherwise `config` itself."""
    flags = config.run
    folder = Path(flags.output_dir or "").expanduser()
    if not (flags.resume and flags.output_dir and (record := earlier(folder))):
        return config
    kept = _earlier_hyperparameters(config, record)
    for name, part in vars(config).items():
        if isinstance(part, data.Flags):
            day = part.template_date or record.get("template_date")
            kept[name] = dataclasses.replace(part, template_date=day)
        elif isinstance(part, models.Flags):
            kept[name] = dataclasses.replace(part, lora_token_ids=_earlier_token_ids(folder))
    return dataclasses.replace(config, **kept)  # type: ignore[type-var]


def _earlier_hyperparameters(config: object, record: Json) -> dict[str, Any]:
    """The stored values of the flags that the user has left to the script, then and now."""
    stored = record["flags"]
    kept: dict[str, Any] = {}
    for name, value in vars(config).items():
        is_left_to_script = value is console.AUTO or isinstance(value, console.Automatic)
        if is_left_to_script and name in record["automatic"]:
            kept[name] = console.Automatic(stored[name], "as it was decided when this run started")
        elif is_left_to_script and name in stored:
            kept[name] = stored[name]

    free = console.with_trait(type(config), console.FREE_ON_RESUME) | _LENGTH_FLAGS
    for name in sorted(set(record["at_default"]).intersection(_at_default(config)) - free):
        default = getattr(config, name)
        if stored[name] != _as_stored(default):
            console.say(f"--resume: {console.flag_name(name)} stays {stored[name]}, the default when this run started.")
            kept[name] = stored[name]
            if isinstance(default, tuple | Path) and stored[name] is not None:  # JSON has neither
                kept[name] = type(default)(stored[name])
    return kept


def _earlier_token_ids(folder: Path) -> list[int] | None:
    """The tokens whose embedding rows the run's adapter trains. None if it has no adapter."""
    for checkpoint in reversed(_safe_writes.checkpoints(folder)):
        with contextlib.suppress(OSError, ValueError):  # an older checkpoint may still be whole
            return models.trained_rows(checkpoint)
    return None


def describe(algorithm: str, script: Script, config: object, batches: Batches, evals: dict[str, data.Dataset]) -> Json:
    """The content of a new run.json."""
    day = batches.train.tokenizer.date
    return {
        "release": _migrations.RELEASE,
        "script": script.name,
        "algorithm": algorithm,
        "source": script.source and hashlib.sha256(script.source).hexdigest(),
        "id": uuid.uuid4().hex[:12],
        "command": shlex.join(sys.argv),
        "folder": os.getcwd(),
        "flags": _as_stored(console.flags(config)),
        "at_default": _at_default(config),
        "automatic": list(automatic_flags(config)),
        "paths": sorted(console.with_trait(type(config), console.PATH)),
        "free_on_resume": sorted(console.with_trait(type(config), console.FREE_ON_RESUME)),
        "row_kind": batches.train.row_kind,
        "data": batches.train.fingerprint,
        "data_columns": batches.train.columns_fingerprint,
        "eval_data": [each.fingerprint for each in evals.values()],
        "template_date": day and day.isoformat(),
        "total_steps": batches.total_steps,
        "versions": {name: _version(name) for name in _LIBRARIES},
        "model_files": [],
        "finished": False,
    }


def taken_over(earlier: Json, record: Json) -> Json:
    """The entries that a resumed run's record takes over from the earlier record."""
    at_default = {*earlier["at_default"], *record["at_default"]}.intersection(record["flags"])
    return {"inputs": earlier.get("inputs", {}), "at_default": sorted(at_default)}


def _changed_flags(earlier: Json, record: Json) -> set[str]:
    changed = set()
    for name, now in record["flags"].items():
        was = earlier["flags"].get(name, now)
        is_same = was == now or repr(was) == repr(now)  # NaN does not equal itself
        if not is_same and _as_absolute(was, earlier) != _as_absolute(now, record):
            changed.add(name)
    return changed


def _as_absolute(value: object, record: Json) -> object:
    """A flag's value as an absolute path, so that a path compares equal from whichever folder it was named."""
    if isinstance(value, list):
        return [_as_absolute(item, record) for item in value]
    if isinstance(value, str):
        return os.path.abspath(os.path.join(record.get("folder", ""), os.path.expanduser(value)))
    return value


def _is_same_script(earlier: Json, record: Json) -> bool:
    """A script may be edited or renamed, but not both. The earliest releases recorded only the algorithm."""
    if earlier["algorithm"] != record["algorithm"]:
        return False
    if "source" not in earlier:
        return True
    return earlier["script"] == record["script"] or earlier["source"] == record["source"]


def check_same_run(
    earlier: Json, record: Json, folder: Path, dataset: str, is_same_data: bool, are_other_rows: bool
) -> None:
    """Refuse a command that would change the run. Unless it asks for another length, `record` gets the earlier one.

    A later release may tokenize the same file in another way. That is allowed, unless the file holds other rows.
    """
    if not _is_same_script(earlier, record):
        raise UserError(f"--resume: {folder} was written by {earlier['script']}.py. {_ADVICE}")
    before = earlier["flags"]
    changed = _changed_flags(earlier, record)
    if not changed & _LENGTH_FLAGS:  # the length stays, even if today's reader keeps other rows
        record["total_steps"] = earlier["total_steps"]
    grows = record["total_steps"] > earlier["total_steps"]
    free = {*record["free_on_resume"], *_LENGTH_FLAGS}
    if grows:  # what was decided automatically was decided for the shorter run
        free.update(earlier["automatic"])
    changes = [
        f"{console.flag_name(name)} was {before[name]} and is now {record['flags'][name]}"
        for name in sorted(changed - free)
    ]
    is_read_anew = earlier.get("release") != record["release"] and "dataset" not in changed
    if are_other_rows or not (is_same_data or is_read_anew):
        changes.append(f"the data in --dataset {dataset}, or its tokens, changed")
    if record["total_steps"] < earlier["total_steps"]:
        changes.append(
            f"--max-steps or --epochs gave {earlier['total_steps']} steps and now gives {record['total_steps']}"
        )
    if changes:
        raise UserError(f"--resume: {'; '.join(changes)}. {_ADVICE}")
    if grows:
        for name in record["automatic"]:
            flag = console.flag_name(name)
            console.say(
                f"--resume: {flag} stays {before[name]:g}, which was decided for a run of {earlier['total_steps']} "
                f"steps. To change it for the steps to come, add {flag} with a value."
            )
    _warn_of_changes(earlier, record, folder, dataset, is_same_data)


def _warn_of_changes(earlier: Json, record: Json, folder: Path, dataset: str, is_same_data: bool) -> None:
    """Warn of the changes that a resume allows, though they may alter the rest of the run."""
    if not is_same_data:
        console.warn(
            f"--resume: {dataset} gives other tokens or held-out rows than in the release that began this run. "
            "The run goes on with the data as it is read now."
        )
    elif earlier.get("data_columns", record["data_columns"]) != record["data_columns"]:
        console.warn(f"--resume: other columns of {dataset} changed. That matters if the script reads them.")
    if earlier.get("source", record["source"]) != record["source"]:
        console.warn(
            f"--resume: {record['script']}.py has changed since this run last ran, and the rest follows the new "
            f"code. {folder / 'source'} keeps each version."
        )


def check_same_inputs(earlier: dict[str, str], now: dict[str, str]) -> None:
    """Refuse models whose weights have changed, and warn of changed code. Both arguments hold fingerprints."""
    changed = [name for name, fingerprint in now.items() if earlier.get(name, fingerprint) != fingerprint]
    if weights := [name for name in changed if not name.endswith(".py")]:
        raise UserError(
            f"--resume: {' and '.join(weights)} holds other weights than when the run started. Put those back, or "
            "choose another --output-dir."
        )
    for name in changed:
        console.warn(f"--resume: {name} has changed, so the steps to come get other rewards.")
