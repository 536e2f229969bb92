"""Tokens a second and the stages' seconds, on a clock that only the test moves."""

import types

import kit
import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from plainrlhf import models, runtime, scoring

SAMPLING, SCORING, UPDATING = 3, 5, 7  # seconds


class Machine:
    """As on a GPU, the time of some work passes only when the host waits for it."""

    def __init__(self):
        self.now = self.queued = 0
        self.episodes = []

    def synchronize(self):
        self.now += self.queued
        self.queued = 0

    def taking(self, seconds, function):
        def slow(*given, **named):
            self.queued += seconds
            return function(*given, **named)

        return slow


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    accelerator = types.SimpleNamespace(is_available=lambda: True, synchronize=machine.synchronize)
    monkeypatch.setattr(runtime._progress, "torch", types.SimpleNamespace(accelerator=accelerator))
    monkeypatch.setattr(runtime._progress, "time", types.SimpleNamespace(perf_counter=lambda: machine.now))
    sample_episodes = models.sample_episodes

    def sample(*given, **named):
        machine.episodes = sample_episodes(*given, **named)
        return machine.episodes

    monkeypatch.setattr(models, "sample_episodes", machine.taking(SAMPLING, sample))
    monkeypatch.setattr(scoring.Rewards, "__call__", machine.taking(SCORING, scoring.Rewards.__call__))
    with register_optimizer_step_post_hook(machine.taking(UPDATING, lambda *unused: None)):
        yield machine


def stages(line):
    return {key.removesuffix("_seconds"): value for key, value in line.items() if key.endswith("_seconds")}


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("ppo", {"sample": SAMPLING, "score": SCORING, "advantages": 0, "update": 4 * UPDATING}),
        ("grpo", {"sample": SAMPLING, "score": SCORING, "advantages": 0, "update": UPDATING}),
        ("agent", {"play": SAMPLING, "advantages": 0, "update": UPDATING}),
        ("distill", {"sample": SAMPLING, "update": UPDATING}),
    ],
)
def test_each_stage_gets_the_time_of_its_own_work(script, expected, machine):
    first, last = kit.train(script, **{"max_turns": 1} if script == "agent" else {})
    assert stages(first) == stages(last) == expected
    tokens = sum(len(episode.ids) for episode in machine.episodes)
    assert last["tokens_per_second"] == tokens / sum(expected.values())


def test_evaluations_and_a_resume_leave_the_times_alone(machine):
    flags = {"eval_dataset": "rows.jsonl", "eval_every": 1, "save_every": 1, "lr_schedule": "constant"}
    _, *straight = kit.train("grpo", output_dir="straight", max_steps=3, **flags)
    kit.train("grpo", **flags)
    _, *resumed = kit.train("grpo", max_steps=3, resume=True, **flags)
    assert resumed == straight
    assert [line["seconds"] for line in resumed] == [15, 30, 45]
    assert [sum(stages(line).values()) for line in resumed] == [15, 15, 15]


@pytest.mark.parametrize(("script", "sequences"), [("sft", 1), ("reward", 2), ("dpo", 2), ("kto", 2)])
def test_every_sequence_counts_with_its_prompt_and_without_padding(script, sequences, machine):
    answers = [" good", " not good at all"][:sequences]
    row = {"prompt": "The film was", "chosen": answers[0], "rejected": answers[-1]}
    if script == "sft":
        row = {"prompt": "The film was", "completion": answers[0]}
    (line,) = kit.train(script, dataset=[row], max_steps=1, batch_size=2 if script == "kto" else 1)
    tokens = sum(len(kit.make_tokenizer().encode(row["prompt"] + answer + kit.EOS)) for answer in answers)
    assert line["tokens_per_second"] == tokens / UPDATING


def test_equal_runs_have_equal_metrics_for_those_who_compare_them():
    for folder in ("one", "other"):
        kit.train("grpo", output_dir=folder)
    assert runtime.metrics_of("one") == runtime.metrics_of("other") and "score" in runtime.metrics_of("one")[0]
