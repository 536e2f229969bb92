"""The exercises pass a right answer in a student's own words, and name what is wrong with a wrong one."""

import itertools
import sys
import textwrap
from pathlib import Path

import kit
import plain_form
import pytest

import exercise
from plainrlhf import cli, console

GAE = "standalone/my_gae.py"
# Written from the lessons' equations, and not from the scripts.
ANSWERS = {
    "sft-loss": "return torch.stack([-row.sum() for row in logprobs]) / batch_tokens",
    "reward-loss": "return F.softplus(rejected - chosen)",
    "group-advantages": """
        means = torch.cat([group.nanmean().expand(len(group)) for group in rewards.split(config.group_size)])
        return ((rewards - means) / (deviation(rewards) + 1e-4)).nan_to_num()""",
    "kl-reward": """
        is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
        return is_last * scores[:, None] - kl_coef * kl.where(mask, 0)""",
    "dpo-loss": """
        good, bad = beta * (chosen - ref_chosen), beta * (rejected - ref_rejected)
        return F.softplus(bad - good), good, bad""",
    "token-values": """
        prompt_length = outputs.shape[1] - T
        return torch.stack([outputs[:, prompt_length + t - 1] for t in range(T)], dim=1)""",
    "whitening": """
        centred = (values - (values * mask).sum() / mask.sum()) * mask
        return centred / (centred.square().sum() / mask.sum() + 1e-8).sqrt()""",
    "value-loss": """
        near = old_values + (values - old_values).clip(-clip_range, clip_range)
        return torch.max((returns - values).square(), (returns - near).square()) / 2""",
    "gae": """
        values = values * mask
        deltas = rewards + gamma * values.roll(-1, 1).index_fill(1, torch.tensor(mask.shape[1] - 1), 0) - values
        weights = (gamma * gae_lambda) ** torch.arange(mask.shape[1])
        return torch.stack([deltas[:, t:] @ weights[: len(weights) - t] for t in range(len(weights))], 1)""",
    "clipped-loss": """
        ratio = logprobs.exp() / old_logprobs.exp()
        clipped = ratio.clip(1 - clip_range, 1 + clip_range)
        return -torch.min(ratio * advantages, clipped * advantages)""",
}


def answer(name, *replacements, file=None):
    body = textwrap.indent(textwrap.dedent(ANSWERS[name]).strip(), "    ")
    for old, new in replacements:
        assert old in body
        body = body.replace(old, new)
    exercise.start(name, file)
    path = file or exercise.file_for(name)
    path.write_text(path.read_text("utf-8").replace("    raise NotImplementedError", body), "utf-8")


def report(name, capsys):
    with pytest.raises(SystemExit, match="1"):
        exercise.check(name)
    return capsys.readouterr().out


@pytest.mark.parametrize("name", exercise.EXERCISES)
def test_a_right_answer_passes_and_trains_as_the_script_does(name, capsys):
    path = Path(exercise.EXERCISES[name].script)
    script, file = path.name, Path(f"{path.name}_student.py")
    answer(name, file=file)
    exercise.check(name, file)
    assert capsys.readouterr().out.splitlines()[-1].startswith("Right.")

    sys.modules.pop(f"{script}_student", None)
    with kit.gradients() as seen:
        if path.parent.name == "standalone":
            plain_form.train(script, max_steps=1, output_dir="real")
            plain_form.train(script, exercise.load(file), max_steps=1)
        else:
            kit.train(script, max_steps=1, output_dir="real")
            kit.train(f"{script}_student", max_steps=1, model=kit.tiny())
    real, students = seen[len(seen) // 2 - 1], seen[-1]
    assert (real - students).norm() < 1e-3 * real.norm()


@pytest.mark.parametrize("name", exercise.EXERCISES)
def test_the_copy_lacks_the_body_and_nothing_else(name, capsys):
    exercise.start(name)
    assert "still raises NotImplementedError" in report(name, capsys)
    head, _, rest = exercise.file_for(name).read_text("utf-8").partition("    # YOUR TURN")
    tail = rest.partition("raise NotImplementedError\n")[2]
    source = exercise.real_source(exercise.EXERCISES[name])
    assert source.startswith(head) and head.endswith('"""\n')
    assert source.endswith(tail) and tail.startswith("\n\ndef ")


@pytest.mark.parametrize("name", exercise.EXERCISES)
def test_each_usual_mistake_still_applies_and_gets_its_own_advice(name):
    task = exercise.EXERCISES[name]
    script = exercise.load(kit.ROOT / f"{task.script}.py")
    for mistake in task.mistakes:
        assert exercise.faults_of(exercise.with_mistakes(task, script, (mistake,)), task)[-1:] == [mistake.advice]
    for two, make in itertools.product(itertools.combinations(task.mistakes, 2), task.cases.values()):
        case = make(exercise.Draw(2, 3))
        assert exercise.results_of(exercise.with_mistakes(task, script, two), case, task, script)


@pytest.mark.parametrize(
    ("name", "replacements", "expected"),
    [
        ("dpo-loss", [("bad - good", "good - bad")], ["swapped"]),
        ("dpo-loss", [("F.softplus(bad - good)", "-(good - bad).sigmoid().log()")], ["F.logsigmoid"]),
        ("dpo-loss", [("F.softplus(bad - good)", "F.softplus(bad - good).mean()")], ["the loss should be"]),
        ("dpo-loss", [("bad - good", "bad - good.detach()")], ["gradient"]),
        ("gae", [("values = values * mask", "")], ["mask is missing"]),
        ("gae", [("values = values * mask", "values *= mask")], ["in place"]),
        ("dpo-loss", [("bad - good", "bad.detach() - good")], ["gradient for rejected"]),
        ("reward-loss", [("rejected - chosen", "rejected.detach() - chosen")], ["gradient for rejected"]),
        ("kl-reward", [("- kl_coef *", "- (1 - kl_coef) *")], ["Not yet"]),
        ("group-advantages", [("split(config.group_size)", "chunk(2)")], ["Not yet"]),
        ("gae", [("values = values * mask", ""), ("return ", "return mask * ")], ["bootstrap from the padding"]),
        ("gae", [("return ", "")], ["yours is\nNone"]),
        ("kl-reward", [("- kl_coef * kl.where(mask, 0)", "+ kl_coef * kl")], ["sign is wrong", "mask is missing"]),
        ("group-advantages", [("group.nanmean()", "rewards.nanmean()")], ["whole batch's mean"]),
        ("clipped-loss", [("-torch.min", "torch.min")], ["sign is wrong"]),
        ("clipped-loss", [("-torch.min", "-torch.max")], ["the better of the two"]),
        ("token-values", [("t - 1", "t")], ["already read that token"]),
        ("whitening", [("mask.sum() + 1e-8", "(mask.sum() - 1) + 1e-8")], ["n - 1"]),
        ("whitening", [(" + 1e-8", "")], ["0 / 0"]),
        ("value-loss", [("torch.max", "torch.min"), (" / 2", "")], ["0.5 is missing", "Take the larger"]),
        ("value-loss", [("returns - values", "returns - values.detach()")], ["gradient for values"]),
    ],
)
def test_a_students_own_mistake_is_named(name, replacements, expected, capsys):
    answer(name, *replacements)
    printed = report(name, capsys)
    assert all(words in printed for words in expected), printed


def test_the_paddings_gradient_has_no_say(capsys):
    answer("sft-loss", ("row.sum()", "row[row != 0].sum()"))
    exercise.check("sft-loss")
    assert "Right." in capsys.readouterr().out


def test_a_file_from_a_windows_editor_is_checked_alike(capsys):
    answer("gae")
    Path(GAE).write_text(Path(GAE).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    exercise.check("gae")
    assert "Right." in capsys.readouterr().out


def test_work_is_never_overwritten_and_a_wrong_file_is_named(monkeypatch, capsys):
    answer("gae")
    work = Path(GAE).read_bytes()
    for words, message in [("start gae", f"cannot write {GAE}"), ("check sft-loss", "there is no my_sft_loss.py")]:
        monkeypatch.setattr(sys, "argv", ["plainrlhf", "exercise", *words.split()])
        with pytest.raises(SystemExit, match="2"):
            cli.main()
        assert message in capsys.readouterr().err
    assert Path(GAE).read_bytes() == work
    with pytest.raises(console.UserError, match="has no function preference_loss"):
        exercise.check("dpo-loss", Path(GAE))


def test_a_standalone_copy_beside_the_roots_common_is_warned_of(capsys):
    exercise.start("sft-loss")
    exercise.start("gae")
    assert not capsys.readouterr().err
    exercise.start("gae", Path("mine.py"))
    assert "common.py is another file" in capsys.readouterr().err
