"""The exercises pass a right answer in a student's own words, and name what is wrong with a wrong one."""

import itertools
import sys
import textwrap
from pathlib import Path

import kit
import pytest

import exercise
from plainrlhf import cli, console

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
        good, bad = config.beta * (chosen - ref_chosen), config.beta * (rejected - ref_rejected)
        return PairLoss(F.softplus(bad - good), good, bad)""",
    "gae": """
        values = values * mask
        deltas = rewards + gamma * values.roll(-1, 1).index_fill(1, torch.tensor(mask.shape[1] - 1), 0) - values
        weights = (gamma * gae_lambda) ** torch.arange(mask.shape[1])
        return torch.stack([deltas[:, t:] @ weights[: len(weights) - t] for t in range(len(weights))], 1)""",
    "clipped-loss": """
        ratio = logprobs.exp() / old_logprobs.exp()
        clipped = ratio.clip(1 - config.clip_range, 1 + config.clip_range)
        return {"policy_loss": -torch.min(ratio * advantages, clipped * advantages)}""",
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
    script = exercise.EXERCISES[name].script
    answer(name, file=Path(f"{script}_student.py"))
    exercise.check(name, Path(f"{script}_student.py"))
    assert capsys.readouterr().out.splitlines()[-1].startswith("Right.")

    sys.modules.pop(f"{script}_student", None)
    with kit.gradients() as seen:
        kit.train(script, max_steps=1, output_dir="real")
        kit.train(f"{script}_student", max_steps=1, model=kit.tiny())
    assert (seen[0] - seen[len(seen) // 2]).norm() < 1e-3 * seen[0].norm()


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
        ("clipped-loss", [('{"policy_loss": ', "("), ("}", ")")], ["the policy_loss should be"]),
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
    Path("my_gae.py").write_text(Path("my_gae.py").read_text("utf-8"), "utf-8-sig", newline="\r\n")
    exercise.check("gae")
    assert "Right." in capsys.readouterr().out


def test_work_is_never_overwritten_and_a_wrong_file_is_named(monkeypatch, capsys):
    answer("gae")
    work = Path("my_gae.py").read_bytes()
    for words, message in [("start gae", "cannot write my_gae.py"), ("check dpo-loss", "there is no my_dpo_loss.py")]:
        monkeypatch.setattr(sys, "argv", ["plainrlhf", "exercise", *words.split()])
        with pytest.raises(SystemExit, match="2"):
            cli.main()
        assert message in capsys.readouterr().err
    assert Path("my_gae.py").read_bytes() == work
    with pytest.raises(console.UserError, match="has no function preference_loss"):
        exercise.check("dpo-loss", Path("my_gae.py"))
