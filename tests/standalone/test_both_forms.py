"""The standalone scripts and the root's have the same flags, losses, gradients and scores."""

import dataclasses
import importlib
import json
from pathlib import Path

import kit
import plain_form
import pytest
import running
import torch
from plain_form import NAMES, assert_both_forms_agree

from plainrlhf import console

ROWS = {"strings": kit.PAIRS[:5], "chats": kit.CHATS[:5]}
CASES = [(script, kind, form) for script in NAMES for kind in ("qwen2", "gpt2") for form in ROWS]


def flags_for(script, kind="gpt2", form="strings", **flags):
    """Two steps, each on all five rows. A reward model starts with a head, since the forms draw a new one apart."""
    rows = ROWS[form]
    own = {
        "reward": {"model": kit.tiny(kind, labels=1, **plain_form.WITH_PAD)},
        "dpo": {"nll_weight": 0.5},
        "ppo": {"num_minibatches": 1, "missing_eos_penalty": 0.3, "dataset": plain_form.prompts_of(rows)},
    }
    own["ppo"]["reward_fn"] = None if "reward_model" in flags else f"{kit.REWARDS}:low_ids"
    return {"model": kit.tiny(kind), "dataset": rows, "batch_size": 5} | own[script] | flags


@pytest.mark.parametrize("script", NAMES)
def test_a_flag_has_the_same_name_and_default_in_both(script):
    root = console.flags(importlib.import_module(script).Config())
    plain = dataclasses.asdict(plain_form.load(script).Config(dataset="rows.jsonl"))
    plain |= plain.pop("output")
    assert plain.keys() <= root.keys()
    differing = {name for name, default in plain.items() if default != root[name] and (default or root[name])}
    decided_by_the_root = {"dataset", "max_length", "micro_batch_tokens"}
    assert differing - {name for name in plain if root[name] is console.AUTO} == decided_by_the_root


@pytest.mark.parametrize(("script", "kind", "form"), CASES)
def test_both_give_the_same_losses_and_gradients(script, kind, form):
    assert_both_forms_agree(script, **flags_for(script, kind, form, micro_batch_tokens=100))


@pytest.mark.parametrize("script", NAMES)
def test_the_optimizers_flags_mean_the_same(script):
    flags = {"lr_schedule": "cosine", "warmup_steps": 1, "weight_decay": 20.0, "max_grad_norm": 0, "epochs": 4}
    assert_both_forms_agree(script, **flags_for(script, max_steps=None, **flags))


@pytest.mark.parametrize("labels", [0, 1])
def test_both_agree_with_a_separate_critic_whether_it_is_new_or_a_reward_model(labels):
    assert_both_forms_agree("ppo", **flags_for("ppo", value_model=kit.tiny("gpt2", labels=labels), learning_rate=1e-4))


def test_both_agree_on_minibatches_and_with_every_number_of_ppo_changed(monkeypatch):
    def in_order(count, **unused):
        return torch.arange(count)

    monkeypatch.setattr(torch, "randperm", in_order)
    flags = {"temperature": 0.7, "kl_coef": 0.4, "gamma": 0.9, "gae_lambda": 0.8, "value_learning_rate": 0.01}
    flags |= {"ppo_epochs": 3, "clip_range": 0.05, "value_clip_range": 0.02, "value_coef": 0.6}
    assert_both_forms_agree("ppo", **flags_for("ppo", **flags))

    # With one prompt, the order of a batch is that of its responses in both forms.
    flags = flags_for("ppo", dataset=[{"prompt": "Hello"}], num_minibatches=2, max_steps=1)
    steps = []
    for train in (kit.train, plain_form.train):
        responses = iter([[50, 0], [60, 70, 80, 0], [90] * 6, [0], [65, 66, 0]])
        with plain_form.answering(lambda prompt, responses=responses: next(responses)), kit.gradients() as gradients:
            (line,) = train("ppo", **flags, output_dir=f"minibatches-{len(steps)}")
        steps.append(([line["loss"]], gradients))
    plain_form.assert_same_steps(*steps)


def test_both_find_the_same_answers_in_awkward_rows():
    rows = [
        {"prompt": "The fil", "chosen": "m was good", "rejected": "ter was bad"},  # tokens merge over the boundary
        {"prompt": "t", "chosen": "he end", "rejected": "o be"},  # no token of the prompt is left
        {"prompt": "<s>Two and two", "chosen": f" is 4{kit.EOS}", "rejected": f" is 5{kit.EOS}{kit.EOS}\n"},
    ]
    assert_both_forms_agree("dpo", model=kit.tiny("gpt2", bos="<s>"), dataset=rows, nll_weight=0)


@pytest.mark.parametrize("script", ["reward", "dpo"])
def test_both_read_whole_chats_with_no_prompt_column(script):
    earlier = [{"role": "system", "content": "Be kind."}, *kit.CHATS[9]["prompt"], *kit.CHATS[9]["chosen"]]
    rows = [{side: earlier + row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in kit.CHATS[:5]]
    assert_both_forms_agree(script, **flags_for(script, dataset=rows))


@pytest.mark.parametrize("form", ROWS)
@pytest.mark.parametrize("train_reward_model", [kit.train, plain_form.train], ids=["root", "standalone"])
def test_a_reward_model_of_either_form_gives_the_same_scores_in_both(train_reward_model, form):
    """Its tokenizer is not the policy's. A step has one prompt, so the logged mean is that episode's score."""
    train_reward_model("reward", model=kit.tiny("gpt2", bos="<s>", size=300), dataset=ROWS[form], output_dir="judge")
    flags = flags_for("ppo", form=form, reward_model="judge", batch_size=1, max_steps=5, ppo_epochs=1)
    with plain_form.answering():
        root, plain = (
            sorted(line["score"] for line in train("ppo", **flags, output_dir=name))
            for name, train in (("root", kit.train), ("plain", plain_form.train))
        )
    assert plain == pytest.approx(root, abs=1e-5) and len(set(root)) == 5


def test_two_processes_give_the_root_scripts_losses_and_gradients():
    jobs = {"-".join(case): (case[0], flags_for(*case, micro_batch_tokens=100)) for case in CASES}
    jobs["critic"] = ("ppo", flags_for("ppo", value_model=kit.tiny("gpt2", labels=1), learning_rate=1e-4))
    for script in NAMES:  # the second process gets no row, in training or in evaluation
        flags = flags_for(script, batch_size=1, eval_dataset=f"one-{script}.jsonl")
        jobs[f"one-{script}"] = (script, flags | {"dataset": flags["dataset"][:1]})
    jobs["one-ppo"][1]["value_model"] = kit.tiny("gpt2", labels=1)  # a new critic would predict a lone score exactly
    sampled = ("ppo", flags_for("ppo", dataset=[{"prompt": "Hello"}], batch_size=4, num_minibatches=2))
    sampled[1]["reward_fn"] = f"{kit.REWARDS}:spy"
    for name, (_, flags) in (jobs | {"sampled": sampled}).items():
        flags["dataset"] = kit.write_rows(flags["dataset"], f"{name}.jsonl")
    Path("jobs.json").write_text(json.dumps(jobs | {"sampled": sampled}))

    # --multi_gpu is what makes the launcher start several processes. Without a GPU, they compute on the CPU.
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", running.free_port()]
    done = kit.python(*launcher, Path(__file__).with_name("standalone_worker.py"), env=kit.environment())
    assert done.returncode == 0, done.stderr[-3000:]

    for name, (script, flags) in jobs.items():
        root = plain_form.steps_of(kit.train, script, **flags, output_dir=f"root-{name}")
        plain_form.assert_same_steps(root, torch.load(f"{name}-0.pt"))
    for name in [*jobs, "sampled"]:
        (_, first), (_, second) = (torch.load(f"{name}-{rank}.pt") for rank in (0, 1))
        assert torch.equal(torch.stack(first), torch.stack(second))
    responses = [tuple(ids) for call in kit.read_rows("spy.jsonl") for ids in call["completion_ids"]]
    assert len(set(responses)) == 8  # the processes do not draw the same samples
