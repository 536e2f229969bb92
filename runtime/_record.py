"""run.json: what a run is, and whether --resume continues the same one."""

from __future__ import annotations

import dataclasses
import datetime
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
from typing import Any, TypeVar

import console
import data
from console import UserError
from runtime import _saving
from runtime._batches import Batches
from runtime._flags import Flags

_Config = TypeVar("_Config")
_LIBRARIES = ("torch", "transformers", "datasets", "accelerate", "peft")
# Flags that may differ on --resume. The data is compared by content, and the length as a number of steps.
_FREE_FLAGS = {"output_dir", "resume", "save_every", "keep_checkpoints", "track", "push_to_hub", "hub_public"}
_FREE_FLAGS |= {"dataset", "eval_dataset", "eval_split", "eval_every", "epochs", "max_steps", "merge_lora"}
_FREE_FLAGS |= {"micro_batch_tokens", "gradient_checkpointing", "fsdp", "trust_remote_code"}
_FREE_FLAGS |= {"torch_compile", "plain_kernels", "template_date", "encoding"}
_FREE_FLAGS |= {"reward_timeout", "env_timeout", "keep_best", "num_samples", "sample_tokens"}
_LATER_FLAGS: dict[str, Any] = {"ref_model": None, "lora_alpha": None}  # what a run.json without them means
_LATER_FLAGS |= {"top_p": 1.0, "ratio": "token", "drop_cut_off": False, "entropy_coef": 0.0}
_LATER_FLAGS |= {"kl_estimator": "k3", "reward_probability": False}
_ADVICE = "Repeat the first command, or choose another --output-dir."
_version = functools.cache(importlib.metadata.version)


def _plain(value: Any) -> Any:
    """A flag as run.json gives it back, so that a tuple or a Path equals itself after a resume."""

    def spell(other: Any) -> Any:
        if isinstance(other, set | frozenset):
            return sorted(other)
        return other.name if isinstance(other, enum.Enum) else str(other)

    return json.loads(json.dumps(value, default=spell))


def automatic_defaults(config: Any) -> dict[str, Any]:
    """The flags whose default is `console.AUTO`, where they have the value that it stands for."""
    names = [name for name in vars(config) if getattr(type(config), name, None) is console.AUTO]
    filled_in = {name: getattr(dataclasses.replace(config, **{name: console.AUTO}), name) for name in names}
    return {name: value for name, value in filled_in.items() if value == getattr(config, name)}


def _at_default(config: Any) -> list[str]:
    fixed = [name for name, value in vars(config).items() if getattr(type(config), name, ...) == value]
    return [*fixed, *automatic_defaults(config)]


def read_record(folder: Path) -> dict[str, Any] | None:
    """run.json or, if that is lost or cut, its copy in the newest checkpoint that has one."""
    for path in [folder / "run.json", *(each / "state.json" for each in reversed(_saving.checkpoints(folder)))]:
        if (content := _saving.json_if_ours(path)) and "flags" in (record := content.get("run", content)):
            return record
    return None


def earlier_record(folder: Path) -> dict[str, Any] | None:
    """That of a run which has something to go on from, or to lose."""
    record = read_record(folder)
    if record and (record["model_files"] or _saving.checkpoints(folder) or (folder / "best").exists()):
        return record
    return None


def _were_at_default(earlier: dict[str, Any]) -> list[str]:
    """The earliest run.json has no such list, so any of its flags may have been."""
    did_not_exist = _LATER_FLAGS.keys() - earlier["flags"].keys()
    return [*earlier.get("at_default", earlier["flags"]), *did_not_exist]


def with_earlier_defaults(config: _Config, flags: Flags) -> _Config:
    """The config of a resumed run as it started, even if a default has changed since. Otherwise `config` itself."""
    folder = Path(flags.output_dir or "").expanduser()
    if not (flags.resume and flags.output_dir and (earlier := earlier_record(folder))):
        return config
    kept: dict[str, Any] = {}
    for name in sorted({*_were_at_default(earlier)} & {*_at_default(config)} - _FREE_FLAGS):
        value, now = (_LATER_FLAGS | earlier["flags"])[name], getattr(config, name)
        if value != _plain(now):
            console.say(f"--resume: {console.flag_name(name)} stays {value}, the default when this run started.")
            kept[name] = type(now)(value) if isinstance(now, tuple | Path) and value is not None else value
    # Where run.json does not hold the day, it was written on it.
    written = datetime.date.fromtimestamp(next(folder.glob("run.json"), folder).stat().st_mtime).isoformat()
    for name, part in vars(config).items():
        if isinstance(part, data.Flags):
            day = part.template_date or earlier.get("template_date", written)
            kept[name] = dataclasses.replace(part, template_date=day, data_rules=earlier["flags"].get("data_rules", 1))
    return dataclasses.replace(config, **kept)  # type: ignore[type-var]


def describe(
    algorithm: str, script: Path | None, config: Any, batches: Batches, evals: dict[str, data.Dataset]
) -> dict[str, Any]:
    """What run.json holds."""
    return {
        "script": script.stem if script else algorithm,
        "algorithm": algorithm,
        "source": hashlib.sha256(script.read_bytes()).hexdigest() if script else None,
        "id": uuid.uuid4().hex[:12],
        "command": shlex.join(sys.argv),
        "folder": os.getcwd(),
        "flags": _plain(console.flags(config)),
        "at_default": _at_default(config),
        "data": batches.train.fingerprint,
        "data_columns": batches.train.columns_fingerprint,
        "eval_data": [each.fingerprint for each in evals.values()],
        "template_date": batches.train.date and batches.train.date.isoformat(),
        "total_steps": batches.total_steps,
        "versions": {name: _version(name) for name in _LIBRARIES},
        "model_files": [],
        "finished": False,
    }


def first_eval_data(earlier: dict[str, Any], record: dict[str, Any]) -> list[str] | None:
    """What a stored best.json that does not say so itself was evaluated on. None if that is not known."""
    if "eval_data" in earlier:
        return earlier.get("first_eval_data")
    names = ("eval_dataset", "eval_split")
    is_same = all(
        _located(earlier["flags"][name], earlier) == _located(record["flags"][name], record) for name in names
    )
    return record["eval_data"] if is_same else None


def check_same_run(earlier: dict[str, Any], record: dict[str, Any], folder: Path, dataset: str) -> None:
    if earlier.get("algorithm", earlier["script"]) != record["algorithm"]:
        raise UserError(f"--resume: {folder} was written by {earlier['script']}.py. {_ADVICE}")
    before, changes = _LATER_FLAGS | earlier["flags"], []
    for name, value in record["flags"].items():
        was = before.get(name, value)
        is_same = was == value or repr(was) == repr(value)  # NaN is not itself
        if name not in _FREE_FLAGS and not is_same and _located(was, earlier) != _located(value, record):
            changes.append(f"{console.flag_name(name)} was {was} and is now {value}")
    if earlier["data"] != record["data"]:
        changes.append(f"the data in --dataset {dataset}, or its tokens, changed")
    if record["total_steps"] < earlier["total_steps"]:
        changes.append(
            f"--max-steps or --epochs gave {earlier['total_steps']} steps and now gives {record['total_steps']}"
        )
    if changes:
        raise UserError(f"--resume: {'; '.join(changes)}. {_ADVICE}")
    if earlier.get("data_columns", record["data_columns"]) != record["data_columns"]:
        console.warn(f"--resume: other columns of {dataset} changed. That matters if the script reads them.")
    if earlier.get("source", record["source"]) != record["source"]:
        console.warn(
            f"--resume: {record['script']}.py has changed since this run last ran, and the rest follows the new "
            f"code. {folder / 'source'} keeps each version."
        )
    record["at_default"] = sorted({*record["at_default"], *_were_at_default(earlier)} & record["flags"].keys())


def _located(value: Any, record: dict[str, Any]) -> Any:
    """So that a path is the same from whichever folder it is named."""
    if isinstance(value, list):
        return [_located(item, record) for item in value]
    if isinstance(value, str):
        return os.path.abspath(os.path.join(record.get("folder", ""), os.path.expanduser(value)))
    return value


def check_same_inputs(earlier: dict[str, str], now: dict[str, str]) -> None:
    """Both are `workers.inputs`. Mending a reward function is normal, and other weights are not."""
    changed = [name for name, fingerprint in now.items() if earlier.get(name, fingerprint) != fingerprint]
    if weights := [name for name in changed if not name.endswith(".py")]:
        raise UserError(
            f"--resume: {' and '.join(weights)} holds other weights than when the run started. Put those back, or "
            "choose another --output-dir."
        )
    for name in changed:
        console.warn(f"--resume: {name} has changed, so the steps to come get other rewards.")
