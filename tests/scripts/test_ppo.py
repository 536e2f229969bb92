import functools
import json
import math
import shutil
from pathlib import Path

import accelerate
import kit
import plain_form
import pytest
import torch

import common
import ppo
from common import Tokens

QUERIES, RESPONSES = [[5, 6, 7], [8], [9, 5]], [[10, 11, 0], [0], [12, 13, 14, 15]]
SCORES = [1.0, -0.5, 0.25]


def mask_of(*lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


BOTH_FORMS = pytest.mark.parametrize("ppo", [ppo, plain_form.load("ppo")], ids=["root", "standalone"])


@BOTH_FORMS
def test_gae_on_paper_for_eos_first_eos_later_and_no_eos(ppo):
    mask = mask_of(1, 2, 3)
    values = torch.tensor([[0.5, 99, 99], [0.5, 1.0, 99], [0.5, 1.0, 2.0]])
    rewards = ppo.token_rewards(torch.tensor([1.0, 2.0, 3.0]), torch.full((3, 3), 2.0), mask, kl_coef=0.1)
    torch.testing.assert_close(rewards, torch.tensor([[0.8, 0, 0], [-0.2, 1.8, 0], [-0.2, -0.2, 2.8]]))
    expected = [[0.3, 0, 0], [0.2 + 0.45 * 0.8, 0.8, 0], [0.2 + 0.45 * (0.6 + 0.45 * 0.8), 0.6 + 0.45 * 0.8, 0.8]]
    torch.testing.assert_close(ppo.gae(rewards, values, mask, gamma=0.9, gae_lambda=0.5), torch.tensor(expected))


@BOTH_FORMS
def test_whitening_ignores_padding(ppo):
    whitened = ppo.whiten(torch.tensor([[1.0, 500.0], [3.0, -500.0]]), torch.tensor([[True, False]] * 2))
    torch.testing.assert_close(whitened, torch.tensor([[-1.0, 0.0], [1.0, 0.0]]))


def test_clipped_losses_on_paper():
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0])
    terms = ppo.policy_loss(ratios.log(), torch.zeros(4), advantages, ppo.Config())
    assert terms["policy_loss"].tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])
    assert terms["clip_fraction"].tolist() == [1, 0, 0, 1]
    losses = ppo.value_loss(torch.tensor([0.9, -0.5]), torch.zeros(2), torch.ones(2), clip_range=0.2)
    assert losses.tolist() == pytest.approx([0.5 * 0.8**2, 0.5 * 1.5**2])


def test_a_log_ratio_of_200_gives_finite_gradients():
    logprobs = torch.tensor([200.0, 0.0], requires_grad=True)
    loss = ppo.policy_loss(logprobs, torch.zeros(2), -torch.ones(2), ppo.Config())["policy_loss"]
    (loss * torch.tensor([0, 1])).sum().backward()
    assert logprobs.grad.tolist() == [0, 1]


def test_the_kl_coefficient_adapts_only_with_a_target():
    assert [ppo.adapt_kl_coef(1, kl, 10) for kl in (0, 11, 99)] == pytest.approx([0.98, 1.01, 1.02])
    assert [line["kl_coef"] for line in kit.train("ppo", kl_coef=1)] == [1, 1]
    assert [line["kl_coef"] for line in kit.train("ppo", kl_coef=1, kl_target=6, output_dir="adaptive")] == [1, 0.98]


@pytest.mark.parametrize(("pad_id", "entropy_coef"), [(0, 0), (7, 0.2)])
def test_an_update_equals_a_naive_one(pad_id, entropy_coef, monkeypatch):
    """The naive one is that of standalone/ppo.py, on stock models."""
    monkeypatch.setattr(common, "collate", functools.partial(common.collate, pad_id=pad_id))
    policy_folder, critic_folder = kit.tiny("gpt2"), kit.tiny("gpt2", labels=1)
    flags = {"ppo_epochs": 1, "num_minibatches": 1, "max_grad_norm": 0, "temperature": 0.7, "kl_coef": 0.3}
    flags |= {"entropy_coef": entropy_coef, "gae_lambda": 0.95}
    config = kit.configure("ppo", model=policy_folder, value_model=critic_folder, micro_batch_tokens=8, **flags)
    learner = ppo.build(config)
    policy, reference, critic = kit.stock(policy_folder), kit.stock(policy_folder), kit.stock(critic_folder, True)
    for model in (reference, learner.reference.core):
        model.transformer.ln_f.weight.data *= 1.5
    with kit.gradients() as seen:
        metrics = ppo.update(learner, QUERIES, RESPONSES, SCORES, config)

    plain = plain_form.load("ppo")
    if entropy_coef:  # it has no entropy bonus, but the bonus is a reward like the KL's: -entropy_coef * log pi
        logprobs = [kit.naive_logprobs(policy, *episode, 0.7) for episode in zip(QUERIES, RESPONSES, strict=True)]
        bonus = -entropy_coef * torch.nn.utils.rnn.pad_sequence(logprobs, batch_first=True).detach()
        token_rewards = plain.token_rewards
        monkeypatch.setattr(plain, "token_rewards", lambda *arguments: token_rewards(*arguments) + bonus)
    del flags["entropy_coef"]
    plain_config = plain.Config("unused", **flags)
    models = plain.Models(policy, reference, critic, None, [0], accelerate.Accelerator(cpu=True))
    episodes = list(map(plain.Tokens, QUERIES, RESPONSES))
    experience = plain.estimate_advantages(models, episodes, torch.tensor(SCORES), plain_config)
    optimizer = torch.optim.SGD([*policy.parameters(), *critic.parameters()])
    with kit.gradients() as expected:
        losses = plain.update(models, optimizer, experience, torch.Generator(), plain_config)
    torch.testing.assert_close(seen[0], expected[0], atol=1e-4, rtol=0)
    assert metrics["value_loss"] == pytest.approx(losses["value_loss"], abs=1e-5)
    assert metrics["kl"] == pytest.approx(experience.kl.sum().item() / 3, abs=1e-5)


@pytest.mark.parametrize(
    "flags", [{}, {"gradient_checkpointing": True}, {"lora_rank": 2, "gradient_checkpointing": True}]
)
def test_the_first_ratio_is_one_and_the_first_kl_zero(flags):
    first = kit.train("ppo", model=kit.tiny("gpt2"), ppo_epochs=1, num_minibatches=1, temperature=0.7, **flags)[0]
    assert first["kl"] == first["clip_fraction"] == 0
    assert first["approx_kl"] < 1e-7
    assert {"score", "entropy", "policy_loss", "value_loss", "explained_variance", "length", "ended"} < set(first)


@pytest.mark.parametrize("sign", [1, -1])
def test_it_learns_a_rule_unless_the_advantage_is_flipped(sign, monkeypatch):
    whiten = ppo.whiten
    monkeypatch.setattr(ppo, "whiten", lambda *args: sign * whiten(*args))
    flags = {
        "max_steps": 25,
        "batch_size": 16,
        "learning_rate": 0.01,
        "lr_schedule": "constant",
        "kl_coef": 0.01,
        "max_new_tokens": 4,
    }
    metrics = kit.train("ppo", reward_fn=f"{kit.REWARDS}:low_ids", **flags)
    assert 0.1 < metrics[0]["score"] < 0.4
    final = sum(line["score"] for line in metrics[-3:]) / 3
    assert final > 0.7 if sign == 1 else final < 0.1


@pytest.mark.parametrize("separate", [False, True])
def test_an_update_reaches_every_policy_and_critic_weight_and_no_other(separate):
    critic = kit.tiny(labels=1) if separate else None
    config = kit.configure("ppo", value_model=critic, num_minibatches=1, ppo_epochs=1)  # so that nothing is clipped
    learner = ppo.build(config)
    scores = [1, torch.tensor(0.5, dtype=torch.float64), torch.tensor([2.0], requires_grad=True)]
    ppo.update(learner, list(map(torch.tensor, QUERIES)), RESPONSES, scores, config)
    assert all(weight.grad.any() for weight in [*learner.policy.parameters(), *learner.critic.parameters()])
    assert all(weight.grad is None for weight in learner.reference.parameters())
    start = kit.weights(kit.tiny())
    assert all(torch.equal(weight, start[name]) for name, weight in learner.reference.hf.named_parameters())


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (torch.ones(3, 1), r"shape \(3, 1\)"),
        ([1, 2, torch.ones(1, 1)], r"scores\[2\] has the shape"),
        ([1, 2], "2 scores for 3"),
        ([1, math.nan, 2], r"scores\[1\] is nan"),
        ([1, 2, "3"], r"scores\[2\] is '3'"),
        ([None, 1, 2], r"scores\[0\] is None"),
    ],
)
def test_bad_scores_are_named_before_any_weight_changes(scores, message):
    config = kit.configure("ppo")
    with kit.gradients() as steps, pytest.raises(ValueError, match=message):
        ppo.update(ppo.build(config), QUERIES, RESPONSES, scores, config)
    assert not steps


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_output_of_reward_py_is_reward_and_critic(lora_rank, monkeypatch):
    kit.train("reward", lora_rank=lora_rank, output_dir="rm")
    built, make = [], ppo.scoring.Rewards
    monkeypatch.setattr(ppo.scoring, "Rewards", lambda *args, **kw: built.append(make(*args, **kw)) or built[0])
    metrics = kit.train("ppo", reward_model="rm", value_model="rm")
    assert metrics[0]["score"] == metrics[0]["reward/model"] != 0
    assert all(weight.grad is None and not weight.requires_grad for weight in built[0]._model.parameters())
    assert kit.weights("run").keys() == kit.weights(kit.tiny()).keys()


def test_a_critic_may_lack_the_tokens_that_a_template_adds():
    Path("template.jinja").write_text(kit.CHATML.replace("im_", "turn_"))
    flags = {"chat_template": "template.jinja", "dataset": kit.CHATS[:8], "value_model": kit.tiny(labels=1)}
    assert kit.train("ppo", **flags)[-1]["value_loss"] > 0
    assert kit.stock("run").config.vocab_size > kit.stock(kit.tiny()).config.vocab_size


def test_every_save_loads_as_the_policy_in_a_fresh_process(monkeypatch):
    learners, build = [], ppo.build
    monkeypatch.setattr(ppo, "build", lambda *args: learners.append(build(*args)) or learners[-1])
    kit.train("ppo", save_every=2, value_model=kit.tiny(labels=1))
    kit.train("ppo", save_every=2, lora_rank=2, output_dir="lora")
    untrained = ppo.build(kit.configure("ppo"))
    common.save_model(untrained.policy.hf, untrained.tokenizer.hf, "untrained")
    shutil.copytree("run/checkpoint-2", "moved")
    folders = {"run": 0, "moved": 0, "lora": 1, "lora/checkpoint-2": 1, "untrained": 2}
    code = (
        "import sys, torch, transformers; load = transformers.AutoModelForCausalLM.from_pretrained\n"
        "print([load(name)(torch.tensor([[5, 6]])).logits[0, 1].log_softmax(0)[7].item() for name in sys.argv[1:]])"
    )
    batch = common.collate([Tokens.join([5, 6], [7])])
    expected = [learners[index].policy(batch).item() for index in folders.values()]
    assert json.loads(kit.python("-c", code, *folders).stdout) == pytest.approx(expected, abs=1e-5)
    assert len(set(expected)) == 3
