"""What PPO's critic starts from, and how fast it learns."""

import json
from pathlib import Path

import kit
import pytest
import torch

import reward
from common import Pair, Tokens
from plainrlhf.console import UserError


def train_with_offset(offset, **flags):
    Path(f"plus_{offset}.py").write_text(
        "def score(completion_ids):\n"
        f"    return [{offset} + sum(token < 200 for token in ids) / 4 for ids in completion_ids]"
    )
    return kit.train("ppo", reward_fn=f"plus_{offset}.py:score", output_dir=f"run-{offset}", max_steps=4, **flags)


@pytest.mark.parametrize("is_separate", [False, True])
@pytest.mark.parametrize("flags", [{}, {"gamma": 0.9, "gae_lambda": 0.9, "weight_decay": 1}])
def test_a_constant_added_to_every_score_changes_no_weight(is_separate, flags):
    flags = flags | {"value_model": kit.tiny() if is_separate else None}
    plain, shifted = (train_with_offset(offset, **flags) for offset in (0, 75))
    assert shifted[-1]["score"] == pytest.approx(plain[-1]["score"] + 75)
    torch.testing.assert_close(kit.weights("run-75"), kit.weights("run-0"), atol=1e-5, rtol=0)


def test_a_reward_model_as_the_critic_keeps_its_own_level():
    train_with_offset(75, value_model=kit.tiny(labels=1), save_every=4)
    assert json.loads(Path("run-75/checkpoint-4/state.json").read_text())["state"]["score_level"] == 0


@pytest.mark.parametrize(("labels", "rate"), [(0, 3e-5), (1, 3e-6)], ids=["new", "a reward model"])
def test_only_a_new_separate_critic_gets_ten_times_the_policys_rate(labels, rate):
    flags = {"value_model": kit.tiny(labels=labels), "max_steps": 1, "learning_rate": None}
    (line,) = kit.train("ppo", **flags)
    assert (line["learning_rate"], line["learning_rate/2"]) == pytest.approx((3e-6, rate))
    (line,) = kit.train("ppo", value_learning_rate=1e-6, output_dir="given", **flags)
    assert line["learning_rate/2"] == 1e-6


@pytest.mark.parametrize("flags", [{"critic_trains_policy": True, "weight_decay": 1}, {"value_model": "critic"}])
def test_in_the_critics_warm_up_only_the_critic_changes(flags):
    Path("critic").symlink_to(kit.tiny(labels=1))
    kit.train("ppo", critic_warmup_steps=2, max_steps=3, save_every=1, keep_checkpoints=3, **flags)
    assert kit.same_weights("run/checkpoint-2", kit.tiny()) and not kit.same_weights("run", kit.tiny())
    first, second = (kit.safetensors.torch.load_file(f"run/checkpoint-{step}/state.safetensors") for step in (1, 2))
    of_critic = [name for name in first if name.startswith("critic.") and "/" not in name]
    assert of_critic and not any(torch.equal(first[name], second[name]) for name in of_critic)
    with pytest.raises(UserError, match="--critic-warmup-steps must be below the run's 2 steps"):
        kit.train("ppo", critic_warmup_steps=2, output_dir="never")


def test_the_share_of_prompts_whose_best_answer_comes_first_on_paper():
    # A prompt, its chosen and its rejected answer. An answer's score is its number.
    rows = [(1, 9, 2), (1, 9, 3)]  # the best beats both
    rows += [(2, 5, 4), (2, 5, 6), (2, 4, 6)]  # the best beats one of two
    rows += [(3, 8, 2), (3, 2, 7)]  # the best is first, though the others are in the wrong order
    rows += [(4, 1, 9)]  # a single pair does not count
    pairs = [
        Pair(Tokens.join([prompt], [chosen]), Tokens.join([prompt], [rejected])) for prompt, chosen, rejected in rows
    ]
    _, chosen, rejected = torch.tensor(rows).float().unbind(1)
    assert reward.best_ranked_first(pairs, chosen, rejected) == pytest.approx(2 / 3)
    assert reward.best_ranked_first(pairs[-1:], chosen[-1:], rejected[-1:]) is None
    assert reward.best_ranked_first(pairs[:2], torch.ones(2), torch.ones(2)) == 0  # a tie is no win


def test_an_evaluation_reports_that_share_only_where_a_prompt_has_several_pairs():
    several = [{"prompt": "Well?", "chosen": " Yes.", "rejected": worse} for worse in (" No.", " Never.", " Hm.")]
    metrics = kit.train("reward", dataset=several, eval_dataset="rows.jsonl", max_steps=8)
    assert metrics[-1]["eval/best_first"] == 1
    assert "eval/best_first" not in kit.train("reward", eval_dataset="rows.jsonl", output_dir="single")[-1]
