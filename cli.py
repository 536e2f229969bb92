"""The installed command: `plainrlhf dpo ...` runs `python dpo.py ...`."""

import runpy
import sys
from pathlib import Path

_SCRIPTS = ("sft", "reward", "dpo", "ppo", "grpo")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in _SCRIPTS:
        asked = sys.argv[1:] in (["-h"], ["--help"])
        print(f"usage: plainrlhf {{{','.join(_SCRIPTS)}}} [--help] [FLAGS]", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    folder = Path(__file__).resolve().parent
    sys.path.insert(0, str(folder))  # the scripts say `import common`, and no such module is installed globally
    sys.argv = sys.argv[1:]
    runpy.run_path(str(folder / f"{sys.argv[0]}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
