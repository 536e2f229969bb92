"""The command line: flags in, messages and exit status out."""

import contextlib
import dataclasses
import io
import json
import math
import os
import re
import sys
import threading
import tomllib
import typing
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro
from tqdm import tqdm

_Config = TypeVar("_Config")
_GATHERED = {"--dataset", "--eval-dataset", "--config"}
_NOT_INHERITED = {"output_dir", "resume", "push_to_hub", "hub_public", "track", "template_date"}  # by a new run
PATHS = {"model", "dataset", "eval_dataset", "chat_template", "reward_model", "reward_fn", "value_model", "ref_model"}
PATHS |= {"teacher", "env"}


class UserError(Exception):
    """A mistake that the user can mend. It is shown without a traceback."""


class StepError(UserError):
    """A step cannot go on, though the weights are sound. It is raised on every process, so that they can be saved."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


@dataclasses.dataclass(frozen=True)
class _Range:
    wording: str
    holds: Callable[[float], bool]


Positive = Annotated[float, _Range("above 0", lambda value: 0 < value < math.inf)]
NonNegative = Annotated[float, _Range("0 or more", lambda value: 0 <= value < math.inf)]
Fraction = Annotated[float, _Range("between 0 and 1", lambda value: 0 <= value <= 1)]
Share = Annotated[float, _Range("above 0 and at most 1", lambda value: 0 < value <= 1)]
Count = Annotated[int, _Range("1 or more", lambda value: value >= 1)]
Whole = Annotated[int, _Range("0 or more", lambda value: value >= 0)]


class _Auto(float):
    def __repr__(self) -> str:
        return "auto"  # for --help


AUTO: float = _Auto("nan")  # a default that depends on other flags: the config's __post_init__ fills it in


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def flags(config: Any) -> dict[str, Any]:
    """Every flag of a config and of the configs nested in it."""
    flat: dict[str, Any] = {}
    for name, value in vars(config).items():
        flat |= flags(value) if dataclasses.is_dataclass(value) else {name: value}
    return flat


def check_ranges(config: Any) -> None:
    """Refuse a value that lies outside the range of its field's type."""
    for name, hint in typing.get_type_hints(type(config), include_extras=True).items():
        value = getattr(config, name)
        if dataclasses.is_dataclass(value):
            check_ranges(value)
        for member in (hint, *typing.get_args(hint)):  # `Count | None` has its range one level down
            for rule in getattr(member, "__metadata__", ()):
                if isinstance(rule, _Range) and value is not None and not rule.holds(value):
                    raise UserError(f"{flag_name(name)} must be {rule.wording}, not {value}.")
                if isinstance(rule, _Range) and isinstance(value, int) and value >= 2 ** (64 if name == "seed" else 48):
                    raise UserError(f"{flag_name(name)} is too large: {value}.")


def escape(text: str) -> str:
    """Spell out control characters, so that text from a file or a model cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda char: ascii(char[0])[1:-1], text)


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if _is_main():
        tqdm.write(escape(text))


def warn(text: str) -> None:
    if _is_main():
        tqdm.write(escape(f"warning: {text}"), file=sys.stderr)


def complain(text: str) -> None:
    """To stderr, from any process."""
    tqdm.write(escape(text), file=sys.stderr)


def progress(description: str, **options: Any) -> tqdm:
    """A progress bar. It waits a second before it shows, so that a quick error stands alone."""
    return tqdm(desc=description, disable=not _is_main(), delay=1, dynamic_ncols=True, **options)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def is_out_of_memory(error: BaseException) -> bool:
    is_allocator = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    return isinstance(error, MemoryError) or bool(is_allocator)


def checksum(path: Path) -> int:
    """Against damage, not tampering, and fast enough for a checkpoint."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def parse(config_type: type[_Config], args: list[str] | None = None) -> _Config:
    """The command line, over --config FILE, over the flags of the run that --resume continues."""
    known = _defaults(config_type)
    given = _by_flag(sys.argv[1:] if args is None else args, known)
    for name in [] if "config" in known else reversed(given.pop("--config", [])):
        given = _over(given, _from_file(name, known))
    if "--resume" in given and given.get("--output-dir") and not set(given) & {"--model", "--dataset"}:
        with contextlib.suppress(UserError):  # the run itself says what is wrong with its folder
            given = _over(given, _from_file(str(Path(given["--output-dir"][-1], "run.json")), known, resuming=True))
    for flag in given.keys() & map(flag_name, PATHS):  # a shell leaves ~ alone in a file and after =
        given[flag] = list(map(os.path.expanduser, given[flag]))
    words = [word for flag, values in given.items() for word in _spelled(flag, values)]
    style = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff)
    description = f"{sys.modules[config_type.__module__].__doc__}\n--config FILE reads flags from TOML or a run.json."
    return tyro.cli(config_type, args=words, config=style, description=description)


def _defaults(config_type: Any) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for each in dataclasses.fields(config_type):
        value = each.default if each.default_factory is dataclasses.MISSING else each.default_factory()
        defaults |= flags(value) if dataclasses.is_dataclass(value) else {each.name: value}
    return defaults


def _by_flag(args: list[str], known: dict[str, Any]) -> dict[str, list[str]]:
    """A repeated flag's last value wins, but data sets add up."""
    values: dict[str, list[str]] = {}
    flag = ""
    for word in args:
        if word != "-h" and (not word.startswith("--") or " " in word.partition("=")[0]):
            values.setdefault(flag, []).append(word)
            continue
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        before = values.get(flag, [])
        if before and flag not in _GATHERED and isinstance(known.get(flag[2:].replace("-", "_")), list):
            warn(f"{flag} comes twice, and {' '.join(before)} is dropped. To have all, list them after one {flag}.")
        values[flag] = before * (flag in _GATHERED) + [value] * bool(equals)
    return values


def _over(given: dict[str, list[str]], stored: dict[str, list[str]]) -> dict[str, list[str]]:
    if "--epochs" in given:  # which a stored --max-steps would overrule
        stored.pop("--max-steps", None)
    return stored | given


def _spelled(flag: str, values: list[str]) -> list[str]:
    if flag and len(values) == 1 and values[0].startswith("-"):
        return [f"{flag}={values[0]}"]
    return [flag, *values] if flag else values


def _from_file(name: str, known: dict[str, Any], resuming: bool = False) -> dict[str, list[str]]:
    try:
        text = Path(name).expanduser().read_text("utf-8-sig")
        content = json.loads(text) if name.endswith(".json") else tomllib.loads(text)
        is_record = resuming or isinstance(content.get("flags"), dict)
        stored = dict(content["flags"] if is_record else content)
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"--config {name}: cannot read it as TOML or a run.json ({first_line(error)}).") from None
    words: dict[str, list[str]] = {}
    for key, value in ((key.lstrip("-").replace("-", "_"), value) for key, value in stored.items()):
        if key not in known and not resuming:
            raise UserError(
                f"--config {name}: this script has no flag {flag_name(key)}. Flags stand outside any table."
            )
        if key == "data_rules":  # run.json holds it, and no command line does
            continue
        if key not in known or value == known[key] or (is_record and key in _NOT_INHERITED and not resuming):
            continue
        if isinstance(value, bool):
            words[flag_name(key if value else f"no_{key}")] = []
        else:
            started_in = content.get("folder") if is_record and key in PATHS else None
            words[flag_name(key)] = [
                _word(each, started_in) for each in (value if isinstance(value, list) else [value])
            ]
    return words


def _word(value: Any, started_in: str | None) -> str:
    return json.dumps(value) if isinstance(value, dict) else located(str(value), started_in)


def located(name: str, started_in: str | None) -> str:
    """A stored relative path means the folder that its run was started in."""
    if started_in and started_in != os.getcwd() and Path(started_in, re.sub(r"(?<=\.py):\w+$", "", name)).exists():
        return str(Path(started_in, name))
    return name


def launch(main: Callable[[_Config], object], config_type: type[_Config]) -> None:
    """Parse the flags and call `main`. A user's mistake exits with status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample must not end a run in a terminal without Unicode
    try:
        main(parse(config_type))
    except UserError as error:
        print(escape(f"error: {error}"), file=sys.stderr, flush=True)
        if isinstance(error, StepError) and sum(not thread.daemon for thread in threading.enumerate()) > 1:
            sys.stdout.flush()
            os._exit(error.status)  # Python would wait for a hung reward function's threads
        sys.exit(getattr(error, "status", 2))
    except KeyboardInterrupt:
        sys.exit(130)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(
            "error: out of memory. Lower --micro-batch-tokens or --max-length, or add --gradient-checkpointing, "
            "--lora-rank 16, --load-in-4bit or, on several GPUs, --fsdp."
        )
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()
