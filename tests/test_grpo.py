import math
import runpy

import kit
import pytest
import torch

import grpo
import models
from console import UserError

QUERIES = [[5, 6, 7]] * 3 + [[8]] * 3
RESPONSES = [[10, 11, 0], [0], [12, 13, 14, 15], [3, 0], [4, 4, 4, 4], [9, 9, 0]]
SCORES = torch.tensor([1.0, -0.5, 0.25, 3.0, 0.0, 0.0])
EXAMPLES = runpy.run_path(str(kit.ROOT / "examples" / "rewards.py"))


def advantages(scores, **flags):
    config = grpo.Config(group_size=len(scores), batch_size=len(scores), **flags)
    return grpo.group_advantages(torch.tensor(scores), config).tolist()


@pytest.mark.parametrize("size", [3, 7, 8])
@pytest.mark.parametrize("baseline", ["mean", "leave-one-out"])
def test_a_constant_group_gives_zeros(size, baseline):
    assert advantages([0.35] * size, baseline=baseline) == [0] * size


def test_a_missing_reward_is_left_out_of_the_baseline():
    assert advantages([1, math.nan, 0], advantage_scale="none") == [0.5, 0, -0.5]
    assert advantages([1, math.nan, 0], advantage_scale="none", baseline="leave-one-out") == [1, 0, -1]
    assert advantages([math.nan, math.nan]) == advantages([math.nan, 4.0]) == [0, 0]


@pytest.mark.parametrize("group_size", [1, 3])
def test_a_group_of_one_or_one_that_does_not_divide_is_refused(group_size):
    with pytest.raises(UserError, match="--group-size"):
        kit.train("grpo", group_size=group_size)


def test_a_log_ratio_of_200_gives_finite_gradients():
    logprobs = torch.tensor([200.0, -200.0], requires_grad=True)
    loss = grpo.policy_loss(logprobs, torch.zeros(2), -torch.ones(2), grpo.Config())["policy_loss"]
    ((loss + grpo.kl_loss(logprobs, torch.zeros(2))) * 0).sum().backward()
    assert logprobs.grad.tolist() == [0, 0]


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"advantage_scale": "none", "loss_mean": "constant"},
        {"baseline": "leave-one-out", "advantage_scale": "none"},
        {"clip_range_high": 0.28, "loss_mean": "token", "kl_coef": 0},
    ],
)
def test_two_updates_on_a_fixed_rollout_equal_naive_ones(variant):
    flags = {
        "group_size": 3,
        "batch_size": 6,
        "ppo_epochs": 2,
        "num_minibatches": 1,
        "max_grad_norm": 0,
        "kl_coef": 0.3,
    }
    config = kit.configure("grpo", temperature=0.7, micro_batch_tokens=12, learning_rate=0.01, **flags | variant)
    learner, policy, reference = grpo.build(config), kit.stock(kit.tiny()), kit.stock(kit.tiny())
    learner.optimizer = torch.optim.SGD(learner.policy.parameters(), 0.01)  # Adam would blow up rounding errors
    with kit.gradients() as seen:
        metrics = grpo.update(learner, QUERIES, RESPONSES, SCORES, config)

    optimizer, losses = torch.optim.SGD(policy.parameters(), 0.01), []
    for gradient in seen:
        loss = 0
        for index, (query, response) in enumerate(zip(QUERIES, RESPONSES, strict=True)):
            group = SCORES[index // 3 * 3 :][:3]
            baseline = (group.sum() - SCORES[index]) / 2 if config.baseline == "leave-one-out" else group.mean()
            advantage = (SCORES[index] - baseline) / (group.std() + 1e-4 if config.advantage_scale == "std" else 1)
            start = kit.naive_logprobs(reference, query, response, 0.7).detach()
            ratio = (kit.naive_logprobs(policy, query, response, 0.7) - start).exp()
            gain = torch.minimum(
                ratio * advantage, ratio.clamp(0.8, 1 + variant.get("clip_range_high", 0.2)) * advantage
            )
            total = (config.kl_coef * (1 / ratio + ratio.log() - 1) - gain).sum()
            loss += total / {"sequence": 6 * len(response), "token": 17, "constant": 6 * 6}[config.loss_mean]
        optimizer.zero_grad()
        loss.backward()
        torch.testing.assert_close(gradient, kit.flat_gradient(policy), atol=1e-4, rtol=0)
        optimizer.step()
        losses.append(loss.item())
    assert len(seen) == 2 and metrics["clip_fraction"] > 0
    assert metrics["loss"] == pytest.approx(sum(losses) / 2, abs=1e-5)


def test_it_learns_a_rule():
    flags = {
        "max_steps": 30,
        "batch_size": 16,
        "learning_rate": 0.01,
        "lr_schedule": "constant",
        "kl_coef": 0.01,
        "max_new_tokens": 4,
    }
    metrics = kit.train("grpo", reward_fn=f"{kit.REWARDS}:low_ids", **flags)
    assert metrics[0]["score"] < 0.4 < 0.7 < metrics[-1]["score"]


def test_no_kl_loads_no_reference(monkeypatch):
    monkeypatch.delattr(models, "frozen_copy")
    assert "kl" not in kit.train("grpo", kl_coef=0, eval_dataset="rows.jsonl")[-1]


def test_equal_groups_are_logged_and_warned_of(capsys):
    assert kit.train("grpo", reward_fn=f"{kit.REWARDS}:noisy")[0]["equal_groups"] == 0
    assert "nearly all groups" not in capsys.readouterr().err
    assert kit.train("grpo", reward_fn=f"{kit.REWARDS}:constant", output_dir="flat")[0]["equal_groups"] == 1
    assert "nearly all groups" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("So it is 1234.", "2 * 617 = 1234\n#### 1,234", 1),
        ("#### $1,234.00 in 3 days", "#### 1234", 1),
        ([{"role": "assistant", "content": "#### -5"}], -5, 1),
        ("#### 5", "#### -5", 0),
        ("#### 234", "#### 1,234", 0),
        ("I do not know", "#### 0", 0),
        ("7", None, None),
    ],
)
def test_the_maths_reward(completion, answer, expected):
    assert EXAMPLES["maths"](completions=[completion], answer=[answer], prompts=["?"]) == [expected]


def test_the_format_reward():
    completions = ["2 + 2\n#### 4", "#### 4", "a\n#### 4\n#### 5", "a\n#### four"]
    assert EXAMPLES["answer_format"](completions=completions) == [1, 0, 0, 0]
