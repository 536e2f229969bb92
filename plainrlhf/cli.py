"""The installed command: `plainrlhf dpo ...` runs `python dpo.py ...`, and `plainrlhf copy` writes files to edit."""

import runpy
import sys
from pathlib import Path
from typing import NoReturn

from plainrlhf import EXAMPLES, SCRIPTS

NAMES = ("sft", "reward", "dpo", "kto", "ppo", "grpo", "agent", "distill", "compare", "ablate")
_USAGE = f"""usage: plainrlhf {{{",".join(NAMES)}}} [--help] [FLAGS]
       plainrlhf copy SCRIPT FILE.py     write a copy of a script to edit, and common.py beside it
       plainrlhf copy standalone         write the reward model, DPO and PPO that need nothing of ours to standalone/
       plainrlhf copy examples           write the example rewards, environments, configs and data to examples/
       plainrlhf merge ADAPTER OUTPUT    merge an adapter into its base model. It takes --trust-remote-code
       plainrlhf exercise --help         start or check an exercise of the course
       plainrlhf FILE.py [FLAGS]         run your copy of a script, as python does"""


def _refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def _copy(source: Path, target: Path) -> None:
    """Copy a file whole or not at all, and never over one that exists."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch(exist_ok=False)
    except OSError as error:
        _refuse(f"error: cannot write {target} ({error.strerror}). Choose another name.")
    try:
        target.write_bytes(source.read_bytes())
    except OSError as error:
        target.unlink()
        _refuse(f"error: cannot write {target} ({error.strerror}).")


def copy_script(name: str, target: Path) -> None:
    """Copy a script, such as dpo or standalone/dpo, and put its common.py beside it unless one is there."""
    source = SCRIPTS / f"{name}.py"
    common = target.with_name("common.py")
    if target == common:
        _refuse("error: a script imports common.py, so it needs another name.")
    _copy(source, target)
    own_function = b"def micro_batches" if source.parent.name == "standalone" else b"def collate_pairs"
    if not common.exists():
        _copy(source.with_name("common.py"), common)
    elif own_function not in common.read_bytes():
        print(f"warning: {target} imports common.py, and {common} is another file. Move one away.", file=sys.stderr)


def _copy_folder(source: Path) -> None:
    """Copy a folder into the current one. A file that is there already stays as it is."""
    missing = [path for path in source.iterdir() if path.is_file() and not Path(source.name, path.name).exists()]
    for path in missing:
        _copy(path, Path(source.name, path.name))
    print(f"wrote {len(missing)} files to {source.name}/")


def _run(script: Path) -> None:
    if not script.is_file():
        _refuse(f"error: {script}: no such file. `plainrlhf copy SCRIPT {script}` writes one.")
    # A script imports the common.py that lies beside it or, if there is none, the bundled one.
    sys.path = [str(script.resolve().parent), *sys.path, str(SCRIPTS)]
    sys.argv = sys.argv[1:]
    runpy.run_path(str(script.resolve()), run_name="__main__")


def _merge(adapter: str, output: str, trust_remote_code: bool) -> None:
    from plainrlhf import console, runtime  # they take seconds to import

    try:
        runtime.merge(adapter, Path(output), trust_remote_code)
    except console.UserError as error:
        _refuse(console.escape(f"error: {error}"))


def main() -> None:
    match sys.argv[1:]:
        case ["-h" | "--help"]:
            print(_USAGE)
        case [name, *_] if name in (*NAMES, "exercise"):
            _run(SCRIPTS / f"{name}.py")
        case ["copy", "examples"]:
            _copy_folder(EXAMPLES)
        case ["copy", "standalone"]:
            _copy_folder(SCRIPTS / "standalone")
        case ["copy", name, target] if name.removesuffix(".py") in NAMES and target.endswith(".py"):
            copy_script(name.removesuffix(".py"), Path(target))
            print(f"wrote {target}. Edit it, and run it with: python {target}")
        case ["merge", adapter, output, *flags] if flags in ([], ["--trust-remote-code"]):
            _merge(adapter, output, bool(flags))
        case [file, *_] if file.endswith(".py"):
            _run(Path(file))
        case _:
            _refuse(_USAGE)


if __name__ == "__main__":  # the notebook runs this module with python -m
    main()
