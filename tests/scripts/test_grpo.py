import math

import kit
import pytest
import torch

import grpo
from common import Tokens
from plainrlhf import models
from plainrlhf.console import UserError

QUERIES = [[5, 6, 7]] * 3 + [[8]] * 3
RESPONSES = [[10, 11, 0], [0], [12, 13, 14, 15], [3, 0], [4, 4, 4, 4], [9, 9, 0]]
SCORES = torch.tensor([1.0, -0.5, 0.25, 3.0, 0.0, 0.0])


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
    loss = grpo.policy_loss(logprobs, torch.zeros(2), -torch.ones(2), grpo.Config(), torch.ones(2))["policy_loss"]
    ((loss + grpo.kl_loss(logprobs, torch.zeros(2), "k3")) * 0).sum().backward()
    assert logprobs.grad.tolist() == [0, 0]


@pytest.mark.parametrize(
    "variant",
    [
        {},
        kit.PAPERS_GRPO,
        {"advantage_scale": "none", "loss_mean": "constant"},
        {"baseline": "leave-one-out", "advantage_scale": "none"},
        {"clip_range_high": 0.28, "loss_mean": "token", "kl_coef": 0},
        {"ratio": "sequence", "clip_range": 0.01},
        {"advantage_scale": "batch", "entropy_coef": 0.5, "kl_estimator": "k2"},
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

    optimizer, losses, entropies = torch.optim.SGD(policy.parameters(), 0.01), [], []
    for gradient in seen:
        loss = 0
        for index, (query, response) in enumerate(zip(QUERIES, RESPONSES, strict=True)):
            group = SCORES[index // 3 * 3 :][:3]
            baseline = (group.sum() - SCORES[index]) / 2 if config.baseline == "leave-one-out" else group.mean()
            scale = {"std": group.std() + 1e-4, "batch": SCORES.std() + 1e-4, "none": 1}[config.advantage_scale]
            advantage = (SCORES[index] - baseline) / scale
            start = kit.naive_logprobs(reference, query, response, 0.7).detach()
            ratio = (kit.naive_logprobs(policy, query, response, 0.7) - start).exp()
            kl = 1 / ratio + ratio.log() - 1 if config.kl_estimator == "k3" else ratio.log() ** 2 / 2
            ratio = ratio.prod() ** (1 / len(response)) if config.ratio == "sequence" else ratio
            limits = 1 - config.clip_range, 1 + variant.get("clip_range_high", config.clip_range)
            gain = torch.minimum(ratio * advantage, ratio.clamp(*limits) * advantage)
            logits = policy(torch.tensor([query + response])).logits[0, len(query) - 1 : -1] / 0.7
            entropies.append(torch.distributions.Categorical(logits=logits).entropy())
            kl = 0 if config.kl_estimator == "k1" else kl  # the first update's log-ratios are 0
            total = (config.kl_coef * kl - gain - config.entropy_coef * entropies[-1]).sum()
            loss += total / {"sequence": 6 * len(response), "token": 17, "constant": 6 * 6}[config.loss_mean]
        optimizer.zero_grad()
        loss.backward()
        torch.testing.assert_close(gradient, kit.flat_gradient(policy), atol=1e-4, rtol=0)
        optimizer.step()
        losses.append(loss.item())
    assert metrics["exact_entropy"] == pytest.approx(torch.cat(entropies).mean().item(), abs=1e-5)
    assert len(seen) == 2 and metrics["clip_fraction"] > 0
    assert metrics["loss"] == pytest.approx(sum(losses) / 2, abs=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"ratio": "sequence", "clip_range": 0.01}, {"importance_sampling_level": "sequence", "epsilon": 0.01}),
        ({"advantage_scale": "batch", "loss_mean": "token"}, {"scale_rewards": "batch", "loss_type": "dapo"}),
        ({"entropy_coef": 0.5, "loss_mean": "token"}, {"entropy_coef": 0.5, "loss_type": "dapo"}),
    ],
)
def test_updates_on_a_fixed_rollout_equal_trls(ours, theirs, monkeypatch):
    import trl

    flags = {"group_size": 6, "batch_size": 6, "ppo_epochs": 2, "num_minibatches": 1, "learning_rate": 1e-3}
    config, query = kit.configure("grpo", **kit.PAPERS_GRPO | flags | ours), kit.make_tokenizer().encode("How")
    with kit.gradients() as seen:
        grpo.update(grpo.build(config), [query] * 6, RESPONSES, SCORES, config)
    monkeypatch.setattr(
        trl.GRPOTrainer, "_generate_single_turn", lambda *unused: (list(map(list, RESPONSES)), None, None)
    )
    options = {
        "num_generations": 6,
        "num_iterations": 2,
        "beta": 0.1,
        "loss_type": "grpo",
        "use_bias_correction_kl": False,
        "lr_scheduler_type": "constant",
    }
    reward = {"reward_funcs": lambda **unused: SCORES.tolist()}
    with kit.gradients() as expected:
        kit.trl_losses(
            "GRPO", kit.stock(kit.tiny()), kit.tiny(), [{"prompt": "How"}] * 6, 2, reward, **options | theirs
        )
    torch.testing.assert_close(seen, expected, atol=5e-4, rtol=0)


def test_by_default_the_kl_comes_off_the_score_before_the_groups_baseline():
    config = kit.configure("grpo", group_size=3, batch_size=6, kl_coef=0.3, max_grad_norm=0)
    learner, policy, reference = grpo.build(config), kit.stock(kit.tiny()), kit.stock(kit.tiny())
    for model in (reference, learner.reference.core):
        model.model.norm.weight.data *= 1.5
    with kit.gradients() as seen:
        metrics = grpo.update(learner, QUERIES, RESPONSES, SCORES, config)

    ours, theirs = (
        torch.stack([kit.naive_logprobs(model, *episode).sum() for episode in zip(QUERIES, RESPONSES, strict=True)])
        for model in (policy, reference)
    )
    rewards = (SCORES - 0.3 * (ours - theirs)).detach().view(2, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten() / (rewards.std() + 1e-4)
    (-(advantages * ours).sum() / 17).backward()
    torch.testing.assert_close(seen, [kit.flat_gradient(policy)], atol=1e-4, rtol=0)
    assert metrics["kl"] == pytest.approx((ours - theirs).mean().item(), abs=1e-5)


def test_the_kl_has_a_weight_by_default_only_with_a_reward_model():
    assert kit.configure("grpo").kl_coef == kit.configure("agent").kl_coef == 0
    assert kit.configure("grpo", reward_model=kit.tiny(labels=1)).kl_coef == 0.1
    assert kit.configure("grpo", reward_model=kit.tiny(labels=1), kl_coef=0).kl_coef == 0


def test_cut_off_responses_are_warned_of_and_can_be_left_out(monkeypatch, capsys):
    responses = [[10, 11, 0], [12, 13, 14], [300, 0], [4, 4, 4], [5, 5, 5]]
    flags = {"max_steps": 1, "dataset": kit.PAIRS[:1], "reward_fn": f"{kit.REWARDS}:low_ids"}
    monkeypatch.setattr(
        grpo.models, "sample_episodes", lambda *unused, **options: [Tokens.join([5], ids) for ids in responses]
    )
    with kit.gradients() as seen:
        (metrics,) = kit.train("grpo", drop_cut_off=True, group_size=5, batch_size=5, **flags)
        assert "Most responses are cut off" in capsys.readouterr().err
        responses = responses[0:3:2]
        (ended,) = kit.train("grpo", group_size=2, batch_size=2, output_dir="ended", **flags)
        assert "cut off" not in capsys.readouterr().err
    torch.testing.assert_close(*seen)
    assert metrics["ended"] == 0.4 and metrics["score"] > ended["score"]
    assert ended["score_std"] == pytest.approx(0.5 / 2**0.5)


def test_it_learns_a_rule():
    flags = {
        "max_steps": 40,
        "batch_size": 32,
        "group_size": None,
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


def test_the_example_sums_are_right_and_the_test_adds_other_numbers():
    operands = []
    for name in ("train", "test"):
        rows = kit.read_rows(kit.ROOT / "examples" / f"sums_{name}.jsonl")
        sums = [[int(word) for word in row["prompt"].split() if word.isdecimal()] for row in rows]
        assert [sum(numbers[3:]) for numbers in sums] == [row["answer"] for row in rows]
        operands.append({number for numbers in sums for number in numbers[3:]})
    assert not operands[1] & (operands[0] | set(sums[0][:3]))
