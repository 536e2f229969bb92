"""The helpers behind the root scripts, which a reader can skip. docs/modify.md explains each call to them.

    report              the rows that a comparison may use, and its page
    scoring, runtime    rewards and environments; the run folder, the order of the batches, the log and resuming
    models              loading, LoRA, log-probs and sampling
    data, parallel      files and layouts; processes and micro-batches
    chat                chat templates and tokens
    console, records    flags and messages; tokens, pairs and batches

Each folder imports only from those that are listed below it.
"""

from pathlib import Path

_HERE = Path(__file__).resolve().parent

if (_HERE / "scripts").is_dir():  # installed
    SCRIPTS = _HERE / "scripts"
    EXAMPLES = _HERE / "examples"
else:  # in a checkout
    SCRIPTS = _HERE.parent
    EXAMPLES = _HERE.parent / "examples"
    __path__.append(str(_HERE.parent))  # so that `plainrlhf.examples` imports here too
