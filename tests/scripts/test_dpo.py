import json
import math
from pathlib import Path

import kit
import pytest
import torch

import dpo


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, math.log(1 + math.exp(-1.5))),  # the log-ratios are 1 and -2
        ({"label_smoothing": 0.1}, 0.9 * math.log(1 + math.exp(-1.5)) + 0.1 * math.log(1 + math.exp(1.5))),
        ({"loss": "hinge", "beta": 0.1}, 0.7),
        ({"loss": "ipo", "beta": 0.25}, (1 / 2 + 2 / 4 - 2) ** 2),
    ],
)
def test_losses_on_paper(flags, expected):
    values = torch.tensor([[-4.0], [-8.0], [-5.0], [-6.0], [2.0], [4.0]])
    loss, _, _ = dpo.preference_loss(*values, dpo.Config(**{"beta": 0.5} | flags))
    assert loss.item() == pytest.approx(expected)


@pytest.mark.parametrize(("margin", "accuracy"), [(1e-5, 0.5), (-1e-5, 0.5), (0.01, 1), (-0.01, 0)])
def test_a_rounding_error_does_not_break_a_tie(margin, accuracy, monkeypatch):
    (pair,) = kit.load_pairs(kit.PAIRS[:1])
    monkeypatch.setattr(dpo, "answer_logprobs", lambda *unused: torch.tensor([[margin], [0.0], [0.0]]))
    assert dpo.forward(None, {pair.key: [0.0] * 3}, [pair], 1, dpo.Config())["accuracy"].item() == accuracy


@pytest.mark.parametrize("loss", ["sigmoid", "sigmoid_norm", "ipo", "hinge"])
def test_losses_equal_trl(loss):
    folder, rows = kit.tiny("qwen2"), kit.PAIRS[:4]
    ours = [line["loss"] for line in kit.train("dpo", model=folder, dataset=rows, loss=loss, max_steps=4)]
    assert ours == pytest.approx(kit.trl_losses("DPO", kit.stock(folder), folder, rows, loss_type=loss), abs=1e-4)
    assert ours[-1] < ours[0] - (0.01 if loss == "sigmoid_norm" else 0.1)  # a mean over tokens moves less
    assert loss != "sigmoid" or ours[0] == pytest.approx(math.log(2), abs=1e-6)


def test_simpo_with_nll_equals_a_naive_loss_and_gradient():
    with kit.gradients() as seen:
        flags = {"loss": "simpo", "beta": 2, "nll_weight": 0.3, "max_grad_norm": 0, "micro_batch_tokens": 1}
        metrics = kit.train("dpo", dataset=kit.PAIRS[:4], max_steps=1, **flags)
    model, pairs = kit.stock(kit.tiny()), kit.load_pairs(kit.PAIRS[:4])
    chosen = [kit.naive_logprobs(model, pair.chosen.prompt, pair.chosen.answer) for pair in pairs]
    rejected = [kit.naive_logprobs(model, pair.rejected.prompt, pair.rejected.answer) for pair in pairs]
    leads = torch.stack([2 * (good.mean() - bad.mean()) - 0.5 for good, bad in zip(chosen, rejected, strict=True)])
    loss = -leads.sigmoid().log().mean() - 0.3 * torch.cat(chosen).mean()
    loss.backward()
    assert metrics[0]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(seen[0], kit.flat_gradient(model), atol=1e-5, rtol=1e-4)


@pytest.mark.curves
@pytest.mark.parametrize("flags", [{}, {"lora_rank": 4, "learning_rate": 0.01}, {"streaming": True}])
def test_it_learns_and_stock_transformers_gives_the_logged_logprobs(flags):
    held_out = kit.write_rows(kit.PAIRS[-12:], "held_out.jsonl")
    metrics = kit.train("dpo", dataset=kit.PAIRS[:-12], eval_dataset=held_out, max_steps=25, **flags)
    assert metrics[0]["eval/accuracy"] == 0.5
    assert all(key == "step" or key.startswith("eval/") for key in metrics[0])
    assert metrics[-1]["eval/accuracy"] > 0.9
    model = kit.stock("run")
    logprobs = [kit.naive_logprobs(model, p.chosen.prompt, p.chosen.answer).sum() for p in kit.load_pairs(held_out)]
    assert metrics[-1]["eval/chosen_logprob"] == pytest.approx(sum(logprobs).item() / 12, abs=1e-3)
    assert {sample["step"] for sample in kit.read_rows("run/samples.jsonl")} == {0, 25}
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_a_merged_model_equals_its_adapter(kind):
    flags = {"model": kit.tiny(kind), "lora_rank": 4, "learning_rate": 0.01}
    kit.train("dpo", output_dir="adapter", **flags)
    kit.train("dpo", output_dir="merged", merge_lora=True, **flags)
    assert not list(Path("merged").glob("adapter_*"))
    adapter, merged, base = (
        kit.stock(name)(torch.arange(9)[None]).logits for name in ("adapter", "merged", flags["model"])
    )
    torch.testing.assert_close(merged, adapter, atol=1e-4, rtol=0)
    assert (merged - base).abs().max() > 0.01


def test_drift_is_warned_of_unless_the_nll_holds_it(capsys):
    kit.train("sft", learning_rate=0.01, max_steps=40, output_dir="sft")
    rows = [pair | {"rejected": pair["chosen"][:-1] + "?"} for pair in kit.PAIRS[:10]]
    flags = {"model": "sft", "dataset": rows, "learning_rate": 0.005, "max_steps": 15}
    kit.train("dpo", nll_weight=0, **flags)
    assert "--nll-weight" in (warning := capsys.readouterr().err) and "--learning-rate" in warning
    healthy = kit.train("dpo", output_dir="by_default", **flags)
    assert "--nll-weight" not in capsys.readouterr().err and healthy[-1]["chosen_drift"] < 0


def test_qlora_trains_an_adapter_over_four_bit_weights(monkeypatch):
    # On such a CPU bitsandbytes has a kernel for inference, which must stay unused.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    policy = kit.load_policy(kit.tiny(), lora_rank=4, load_in_4bit=True)
    assert policy.core.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    metrics = kit.train("dpo", lora_rank=4, load_in_4bit=True, dataset=kit.PAIRS[:4], max_steps=5, learning_rate=0.01)
    assert metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert metrics[-1]["loss"] < 0.5
    assert hasattr(kit.stock("run"), "peft_config")


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_token_loss_is_for_near_copies_in_any_layout(is_chat):
    near_copies = [pair | {"rejected": pair["chosen"][:-1] + "?"} for pair in kit.PAIRS[:10]]
    for name, rows, weight in [("ordinary", kit.PAIRS[:10], 0), ("near", near_copies, 1)]:
        kit.train("dpo", dataset=rows, chat=is_chat, output_dir=name, max_steps=1)
        assert json.loads(Path(name, "run.json").read_text())["flags"]["nll_weight"] == weight


@pytest.mark.parametrize("script", ["dpo", "kto"])
def test_a_short_run_gets_a_higher_rate_and_keeps_it_when_it_grows(script, capsys):
    for steps, rate in [(5, "1e-05"), (50, "4e-06"), (5000, "1e-06")]:
        kit.preview(script, kit.PAIRS[:4], learning_rate=None, max_steps=steps)
        assert f"--learning-rate is {rate}, its default for {steps:,} steps" in capsys.readouterr().out
    flags = {"learning_rate": None, "lr_schedule": "constant", "save_every": 2, "resume": True, "batch_size": 2}
    kit.train(script, **flags)
    assert kit.train(script, max_steps=21, **flags)[-1]["learning_rate"] == pytest.approx(1e-5)
