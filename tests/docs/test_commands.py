"""Every shell block of the manual, run as it is written, with tiny stand-ins for what it would download."""

import contextlib
import importlib
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import accelerate
import datasets
import kit
import pytest
import torch
import transformers
from manual import PAGES, PAIRS, PROBLEMS, blocks, stand_in_for_the_world

from plainrlhf import cli, console, data

sys.path.insert(0, str(kit.ROOT / "benchmarks"))
import frontier
import records

_LESSONS = sorted(page for page in PAGES if re.match(r"course/\d", page))
BLOCKS = {
    f"{page}-{index}": block
    for page in sorted(PAGES.keys() - _LESSONS)
    for index, block in enumerate(blocks(page, "sh"))
}
BLOCKS["course"] = "".join(block for page in _LESSONS for block in blocks(page, "sh"))  # a lesson uses earlier runs
# These are as short as the runs can be. A later flag wins.
_SHORTER = {
    "speed.py": "--forms root --scripts distill --repeats 1 --steps 1 --peer-setting 0",
    "gpu.py": "--scripts sft --sizes tiny",
    "frontier.py": "--short",
    "reasoning.py": "--train-size 8 --test-size 2",
    "ablate.py": "--max-steps 1",
    "fits.py": "--sizes 0.5B",
    "data_size.py": "--sizes 8",
    "counts.py": "--sampled-tokens 4",
    "recipe.py": "--samples 2",
    "critic.py": "--seeds 1",
    "shares.py table": "--scripts grpo --seeds 0 --flags=--max-steps=1",
    "shares.py long-answers": "--length 2 --seeds 0",
}
_NOT_RUN = ("source ", "#", "head=$(scontrol", "make test", "pip install")


def run_python(words):
    """In this process, since an import takes longer than a tiny run."""
    path = Path(words[0])
    command = f"shares.py {words[1]}" if path.name == "shares.py" else path.name
    sys.argv = [*words, *_SHORTER.get(command, "").split()]
    if words[0] == "-c":
        sys.argv.pop(1)
        exec(words[1], {})
    elif path.parent.name == "standalone" or path.name == "keep_critic.py":  # they import another common.py than ours
        assert subprocess.call([sys.executable, *words, "--max-steps", "1"]) == 0
        print(f"{path} has run")
    else:
        try:
            runpy.run_path(str(path if path.exists() else kit.ROOT / path), run_name="__main__")
        except SystemExit as end:
            if (path.name, end.code) != ("answer_key.py", 1):  # a run of one step is graded, and fails
                raise


def run_line(line):
    words = shlex.split(line, comments=True)
    if words[0] in ("torchrun", "accelerate", "srun"):  # test_processes.py has the launchers
        start = next(index for index, word in enumerate(words) if word == "plainrlhf" or word.endswith(".py"))
        words = ["python"] * (words[start] != "plainrlhf") + [word for word in words[start:] if word != "--fsdp"]
    if words[0] == "make":
        dry_run = [*words, "--dry-run", "--old-file=.venv/installed-dev"]  # the tests may run in another environment
        steps = subprocess.check_output(dry_run, cwd=kit.ROOT, text=True).replace("\\\n", " ")
        commands = re.findall(r"^\.venv/bin/(python .*)", steps, re.MULTILINE)
        assert commands
        for command in commands:
            run_line(command)
    elif words[:2] == ["cp", "-r"]:
        shutil.copytree(*words[2:])
    elif words[0] == "cp":
        shutil.copy(kit.ROOT / words[1], words[2])
    elif words[0] == "plainrlhf":
        sys.argv = words
        cli.main()
    else:
        assert words[0] == "python"
        run_python(words[1:])


@contextlib.contextmanager
def own_precision():
    """TRL sets its precision for the whole process."""
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


@pytest.fixture
def finished(monkeypatch):
    """Makes all runs short and local, and lists the configs of those that began."""
    configs, parse, run = [], console.parse, subprocess.run

    def parse_short(*arguments):
        config = parse(*arguments)
        short = {"max_steps": 1, "max_new_tokens": 3, "batch_size": 2 * getattr(config, "group_size", 2), "best_of": 2}
        short["seeds"] = 1
        vars(config).update(
            {name: min(n, getattr(config, name) or n) for name, n in short.items() if vars(config).get(name, 0) != 0}
        )
        configs.append(config)
        return config

    def run_here(command, **options):
        if command[0] != sys.executable:
            return run(command, **options)
        with contextlib.redirect_stdout(io.StringIO()) as output, own_precision():
            try:
                run_python(list(map(str, command[1:])))
            except SystemExit as end:
                assert not end.code
        return subprocess.CompletedProcess(command, 0, output.getvalue(), "")

    def load_dataset(name, *arguments, real=datasets.load_dataset, **options):
        problems = PROBLEMS[24:] if options.get("split") == "test" else PROBLEMS[:24]
        rows = problems if "gsm8k" in name else kit.CHATS[:16] if "ultra" in name else PAIRS[:16]
        return datasets.Dataset.from_list(rows) if "/" in name else real(name, *arguments, **options)

    monkeypatch.setattr(console, "parse", parse_short)
    # A random model earns no reward in one short step, which would end a real run with an error.
    monkeypatch.setattr("plainrlhf.runtime._health.Skips.had_no_gradient", lambda *unused: False)
    monkeypatch.setattr(subprocess, "run", run_here)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(sys, "argv", ["python"])
    monkeypatch.setenv("PYTHONPATH", str(kit.ROOT))  # a reader runs them in the checkout
    monkeypatch.setattr(records, "RESULTS", shutil.copytree(records.RESULTS, Path("results")))
    monkeypatch.setattr(records, "FIGURES", Path())
    return configs


@pytest.mark.skipif(not shutil.which("make") or sys.platform == "win32", reason="needs make and symbolic links")
@pytest.mark.parametrize("name", BLOCKS)
def test_a_shell_block_runs(name, finished, capsys, monkeypatch):
    stand_in_for_the_world(block := BLOCKS[name])
    if "best.jsonl" in block:  # a random model ends no answer within three tokens
        monkeypatch.setattr(data.Tokenizer, "stop_ids", property(lambda _: list(range(210)), lambda *_: None), False)
    for line in block.replace("\\\n", " ").splitlines():
        try:
            if not line.startswith(_NOT_RUN):
                run_line(line)
        except SystemExit as end:
            assert not end.code, capsys.readouterr().err
    assert finished or capsys.readouterr().out


@pytest.mark.parametrize(("name", "command"), [("sums", "plot"), ("preferences", "table")])
def test_a_table_of_results_is_that_of_the_recorded_runs(name, command, monkeypatch, capsys):
    monkeypatch.setattr(records, "FIGURES", Path())
    getattr(importlib.import_module(name), command)()
    assert capsys.readouterr().out in PAGES["benchmarks.md"]


def test_the_frontiers_table_is_that_of_the_recorded_run():
    assert frontier.table(records.read("frontier")) in PAGES["benchmarks.md"]


def test_the_frontiers_judge_gives_the_kl_of_unpadded_prompts(monkeypatch):
    stand_in_for_the_world("")
    prompts = ["The film was", "I", "Nobody who has seen it could"]
    assert frontier.judge(frontier._MODEL, prompts)["kl"] == 0

    start, moved = kit.stock(frontier._MODEL), kit.stock(frontier._MODEL)
    moved.transformer.wpe.weight.data *= -30  # so that a wrong position shows
    moved.transformer.ln_f.weight.data *= 10
    moved.save_pretrained("moved")
    tokenizer = transformers.AutoTokenizer.from_pretrained(frontier._MODEL)
    kls = []
    for prompt in prompts:
        ids = torch.tensor([tokenizer.encode(prompt)])
        first_tokens = [torch.distributions.Categorical(logits=model(ids).logits[0, -1]) for model in (moved, start)]
        kls.append(torch.distributions.kl_divergence(*first_tokens).item())
    monkeypatch.setattr(frontier, "_NEW_TOKENS", 1)
    assert 0.1 < frontier.judge("moved", prompts)["kl"] == pytest.approx(sum(kls) / 3, abs=0.006)


def test_the_frontier_goes_on_where_it_stopped(finished):
    stand_in_for_the_world("")
    kit.write_rows([{"prompt": "The film was"}], "held.jsonl")
    config = frontier.Config(test=Path("held.jsonl"), prompts=8, short=True)
    frontier.main(config)
    points = Path("runs/frontier/frontier.jsonl").read_text()
    shutil.rmtree("runs/frontier/DPO-0.3-0")
    finished.clear()

    frontier.main(config)
    assert [Path(each.run.output_dir).name for each in finished] == ["reward", "DPO-0.3-0"]
    assert Path("runs/frontier/frontier.jsonl").read_text() == points
    with pytest.raises(SystemExit, match="other prompts"):
        frontier.main(frontier.Config(prompts=9))
