import json
import math
from pathlib import Path

import huggingface_hub
import kit
import pytest
import torch
import transformers

import reward
from plainrlhf import models, parallel
from plainrlhf.console import UserError

HELD_OUT = kit.PAIRS[-4:]
# Stock transformers in a process of its own, under another seed: scores alone and in a padded batch.
STOCK_SCORES = """
import json, sys, torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
torch.manual_seed(99)
scores = {}
for folder, texts in json.loads(sys.argv[1]).items():
    tokenizer = AutoTokenizer.from_pretrained(folder)
    options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id} if "adapter" in folder else {}
    model = AutoModelForSequenceClassification.from_pretrained(folder, **options)
    score = lambda texts: model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].tolist()
    scores[folder] = [score(texts), [score([text])[0] for text in texts]]
print(json.dumps(scores))
"""


def train(**flags):
    return kit.train("reward", **{"eval_dataset": kit.write_rows(HELD_OUT, "held_out.jsonl")} | flags)


def logged_scores(folder):
    samples = [sample for sample in kit.read_rows(f"{folder}/samples.jsonl") if sample["step"]]
    return [sample["chosen_score"] for sample in sorted(samples, key=lambda sample: sample["row"])]


def test_stock_transformers_gives_the_scores_of_training():
    cases = {kind: {"model": kit.tiny(kind)} for kind in [*kit.DECODERS, "distilbert"]}
    cases["adapter"] = {"lora_rank": 4}
    cases["encoder-adapter"] = {"model": kit.tiny("distilbert"), "lora_rank": 4}
    cases["merged"] = {"lora_rank": 4, "merge_lora": True}
    cases["no-spare-token"] = {"model": kit.tiny("gpt2", specials=(), template=None, pad_token=None)}
    cases["chat"] = {"chat": True}
    texts = {}
    for folder, flags in cases.items():
        train(output_dir=folder, **flags)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        texts[folder] = [row["prompt"] + row["chosen"] + (tokenizer.eos_token or "") for row in HELD_OUT]
    turns = [
        [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["chosen"]}] for r in HELD_OUT
    ]
    texts["chat"] = tokenizer.apply_chat_template(turns, tokenize=False)
    done = kit.python("-c", STOCK_SCORES, json.dumps(texts))
    assert done.returncode == 0, done.stderr
    for folder, (batched, alone) in json.loads(done.stdout).items():
        assert batched == pytest.approx(logged_scores(folder), abs=1e-4), folder
        assert alone == pytest.approx(logged_scores(folder), abs=1e-4), folder


@pytest.mark.parametrize(("margins", "centring"), [(False, None), (True, None), (True, 0.1)])
def test_losses_equal_trl(margins, centring):
    folder = kit.tiny("qwen2", labels=1, pad_token="<|im_start|>")
    rows = [pair | ({"margin": index / 2} if margins else {}) for index, pair in enumerate(kit.PAIRS[:4])]
    flags = {"center_rewards_coefficient": centring}
    ours = [line["loss"] for line in kit.train("reward", model=folder, dataset=rows, max_steps=4, **flags)]
    assert ours == pytest.approx(kit.trl_losses("Reward", kit.stock(folder, True), folder, rows, **flags), abs=1e-4)
    assert ours[-1] < ours[0] - 0.1


@pytest.mark.parametrize("margins", [[0.1, None, 0.3], [None, 0.3, 0.1], [0.3, 0.1, None]])
def test_margins_in_any_order_on_paper(margins):
    pairs = kit.load_pairs([pair | {"margin": margin} for pair, margin in zip(kit.PAIRS, margins, strict=False)])
    scores = torch.tensor([1.0, 2.0, 3.0, 0.0, 0.0, 0.0])
    losses = reward.forward(lambda batch: scores, pairs, reward.Config())["loss"]
    assert losses.tolist() == pytest.approx([math.log(1 + math.exp((m or 0) - i)) for i, m in enumerate(margins, 1)])


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", [*kit.DECODERS, "distilbert"])
def test_full_training_changes_every_weight(kind, checkpointing):
    flags = {"model": kit.tiny(kind), "gradient_checkpointing": checkpointing, "center_rewards_coefficient": 0.1}
    kit.train("reward", learning_rate=0, output_dir="start", **flags)
    kit.train("reward", **flags)
    before, after = kit.weights("start"), kit.weights("run")
    assert not [name for name in before if torch.equal(before[name], after[name])]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("kind", "targets"),
    [(kind, None) for kind in [*kit.DECODERS, "distilbert"]] + [("qwen3_moe", ["q_proj", "gate_up_proj", "down_proj"])],
)
def test_lora_changes_the_adapter_and_the_head_and_no_base_weight(kind, targets, checkpointing, monkeypatch):
    loaded, load = [], models.load_scorer

    def spy(*args):
        model = load(*args)
        loaded.append((model, {name: weight.clone() for name, weight in model.named_parameters()}))
        return model

    monkeypatch.setattr(models, "load_scorer", spy)
    flags = {"lora_targets": targets, "gradient_checkpointing": checkpointing, "center_rewards_coefficient": 0.1}
    kit.train("reward", model=kit.tiny(kind), lora_rank=2, **flags)
    ((model, before),) = loaded
    changed = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if "lora_" in name or "modules_to_save" in name}
    assert any("experts" in name for name in changed) == bool(targets)
    assert any("lora_" in name for name in changed) and any("modules_to_save" in name for name in changed)


@pytest.mark.parametrize(
    "flags", [{}, {"lora_rank": 2}, {"lora_rank": 2, "lora_targets": ["gate_up_proj", "down_proj", "v_proj"]}]
)
def test_training_goes_on_from_a_classifier_or_its_adapter(flags):
    first = train(model=kit.tiny("qwen3_moe"), output_dir="first", **flags)
    second = train(model="first", seed=5)
    assert second[0]["eval/loss"] == pytest.approx(first[-1]["eval/loss"], abs=1e-6)
    assert kit.weights("first").keys() == kit.weights("run").keys()
    assert not kit.same_weights("first", "run")


def test_an_sft_adapter_becomes_a_reward_adapter():
    kit.train("sft", lora_rank=2, output_dir="sft")
    train(model="sft", learning_rate=0)
    before, after = kit.weights("sft"), kit.weights("run/adapter")
    assert set(after) - set(before) == {"base_model.model.score.weight"}
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_a_new_head_starts_at_the_stated_size():
    flags, workers = models.Flags(kit.tiny()), parallel.Workers(parallel.Flags())
    torch.manual_seed(0)
    heads = [models.load_scorer(flags, models.load_tokenizer(flags), workers).core.score.weight for _ in range(20)]
    assert torch.cat(heads).std().item() == pytest.approx(33**-0.5, rel=0.1)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("source", ["file", "model"])
def test_a_new_template_adds_tokens_and_trains_them(source, lora_rank):
    base = kit.tiny(specials=(), template=None)
    Path("chat.jinja").write_text(kit.CHATML)
    flags = {"model": base, "dataset": kit.CHATS[:4], "chat_template": "chat.jinja" if source == "file" else kit.tiny()}
    flags |= {"lora_rank": lora_rank, "merge_lora": bool(lora_rank)}
    kit.train("reward", learning_rate=0, output_dir="start", **flags)
    kit.train("reward", **flags)
    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    assert tokenizer.chat_template == kit.CHATML
    new = tokenizer.encode("<|im_start|><|im_end|>")
    assert len(new) == 2 and min(new) >= 420
    before, after = (kit.weights(name)["model.embed_tokens.weight"] for name in ("start", "run"))
    assert (before[new] != after[new]).any(1).all()
    assert torch.equal(before[:420], after[:420]) == bool(lora_rank)


@pytest.mark.parametrize(
    "flags",
    [
        {"dataset": kit.CHATS[:4]},
        {"dataset": [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in kit.CHATS[:4]]},
        {"dataset": [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in kit.PAIRS[:4]]},
        {"dataset": [{"chosen_input_ids": [5, 6, 7], "rejected_input_ids": [5, 8]}]},
        {"dataset": kit.PAIRS[:4], "streaming": True},
        *({"dataset": kit.PAIRS[:4], "precision": precision} for precision in ("fp32", "bf16", "fp16")),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_learns_from_each_kind_of_data_at_each_precision(flags, dtype):
    metrics = kit.train("reward", model=kit.tiny(dtype=dtype), max_steps=8, **flags)
    assert metrics[-1]["accuracy"] == 1 and metrics[-1]["loss"] < metrics[0]["loss"] - 0.1
    assert {weight.dtype for weight in kit.weights("run").values()} == {torch.float32}


def test_evaluation_of_several_sets_shows_the_length_rules_and_the_worst_pairs():
    rows = [{"prompt": "a", "chosen": "!" * length, "rejected": "??"} for length in (1, 3, 4, 5)]
    last = train(eval_dataset=[kit.write_rows(rows, "lengths.jsonl"), kit.write_rows(HELD_OUT, "other.jsonl")])[-1]
    assert (last["eval/lengths/longer_wins"], last["eval/lengths/shorter_wins"]) == (0.75, 0.25)
    assert -1 <= last["eval/other/length_correlation"] <= 1
    worst = [s for s in kit.read_rows("run/samples.jsonl") if s["step"] and s["set"] == "eval/other"]
    leads = [sample["chosen_score"] - sample["rejected_score"] for sample in worst]
    assert len(leads) == 4 and leads == sorted(leads)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_card_names_the_base_the_data_and_the_flags(lora_rank):
    kit.train("reward", lora_rank=lora_rank, seed=77)
    card = huggingface_hub.ModelCard.load("run/README.md")
    assert card.data.tags == ["plainrlhf", "reward-model"]
    assert all(fact in card.text for fact in (Path(kit.tiny()).name, "rows.jsonl", '"seed": 77'))
    assert kit.tiny() not in card.content


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"dataset": [kit.PAIRS[0], kit.PAIRS[1] | {"margin": "high"}]},
            r"rows.jsonl, row 2: .*'margin'.*not a number",
        ),
        ({"dataset": [{"chosen_input_ids": [1, 9999], "rejected_input_ids": [2]}]}, "row 1: .*9999.*vocabulary"),
        ({"streaming": True, "max_steps": None}, "--streaming needs --max-steps"),
        ({"lora_rank": 2, "lora_targets": ["nowhere"]}, "--lora-targets.*nowhere.*q_proj"),
    ],
)
def test_clear_errors(flags, message):
    with pytest.raises(UserError, match=message):
        kit.train("reward", **flags)


def test_a_classifier_with_several_labels_is_refused():
    with pytest.raises(UserError, match="has 3 labels"):
        kit.train("reward", model=kit.tiny(labels=3))
