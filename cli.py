"""The installed command: `plainrlhf dpo ...` runs `python dpo.py ...`, and `plainrlhf mine.py ...` runs a copy."""

import runpy
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_SCRIPTS = ("sft", "reward", "dpo", "kto", "ppo", "grpo", "agent", "distill", "compare")
_USAGE = f"""usage: plainrlhf {{{",".join(_SCRIPTS)}}} [--help] [FLAGS]
       plainrlhf copy SCRIPT FILE.py     write a copy of a script, to edit
       plainrlhf FILE.py [FLAGS]         run such a copy"""


def _copy(script: str, target: Path) -> None:
    try:
        target.touch(exist_ok=False)  # never over a file that exists
    except OSError as error:
        _refuse(f"error: cannot write {target} ({error.strerror}). Choose another name.")
    try:
        target.write_bytes((_HERE / f"{script}.py").read_bytes())
    except OSError as error:
        target.unlink()
        _refuse(f"error: cannot write {target} ({error.strerror}).")
    print(f"wrote {target}. Edit it, and run it with: plainrlhf {target}")


def _run(script: Path) -> None:
    # A copy may import its neighbours, but one called data.py must not stand in for ours.
    sys.path = [str(_HERE), *sys.path, str(script.resolve().parent)]
    sys.argv = sys.argv[1:]
    runpy.run_path(str(script.resolve()), run_name="__main__")


def _refuse(message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(2)


def main() -> None:
    match sys.argv[1:]:
        case ["-h" | "--help"]:
            print(_USAGE)
        case [name, *_] if name in _SCRIPTS:
            _run(_HERE / f"{name}.py")
        case ["copy", name, target] if name.removesuffix(".py") in _SCRIPTS and target.endswith(".py"):
            _copy(name.removesuffix(".py"), Path(target))
        case [file, *_] if file.endswith(".py"):
            if not Path(file).is_file():
                _refuse(f"error: {file}: no such file. `plainrlhf copy SCRIPT {file}` writes one.")
            _run(Path(file))
        case _:
            _refuse(_USAGE)


if __name__ == "__main__":
    main()
