"""Models that come from elsewhere: TRL's reward models, teachers with another EOS, padded and 4-bit weights."""

import shutil
from pathlib import Path

import datasets
import kit
import peft
import pytest
import torch
import trl

import common
import compare
from plainrlhf import data, models, parallel, report, scoring
from plainrlhf.records import Prompt

ENDS_WITH_EOS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    + kit.EOS
    + "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"template": ENDS_WITH_EOS, "pad_token": None}, kit.CHATS),
        ({"pad_token": None}, kit.PAIRS),
        ({"pad_token": "<|im_start|>"}, kit.PAIRS),
        ({"kind": "distilbert"}, kit.PAIRS),
    ],
)
def test_a_reward_model_from_trl_gives_the_scores_that_trl_gave(options, rows, lora):
    rows = rows[:3]
    base = kit.tiny(**options)
    is_encoder = "kind" in options
    settings = {"max_steps": 1, "learning_rate": 1e-2, "bf16": False, "use_cpu": True, "gradient_checkpointing": False}
    trainer = trl.RewardTrainer(
        base,
        trl.RewardConfig(
            "trl", report_to="none", save_strategy="no", eos_token="[SEP]" if is_encoder else None, **settings
        ),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin" if is_encoder else "q_proj"])
        if lora
        else None,
    )
    trainer.train()
    trainer.save_model("theirs")
    batch = trainer.data_collator(list(trainer.train_dataset))
    chosen, rejected = trainer.model.eval()(**batch).logits[:, 0].detach().chunk(2)

    workers = parallel.Workers(parallel.Flags())
    tokenizer = data.load_tokenizer(kit.tiny())
    rewards = scoring.Rewards(scoring.Flags("theirs"), models.Flags(), tokenizer, workers, None, common.collate)
    texts = [row["chosen"] if isinstance(row["chosen"], str) else row["chosen"][0]["content"] for row in rows]
    scores, _ = rewards([Prompt([5], row["prompt"]) for row in rows], [tokenizer.hf.encode(text) for text in texts])
    torch.testing.assert_close(scores, chosen, atol=1e-5, rtol=0)

    scorer = models.load_reward_model("theirs", None, models.Flags(), workers)
    pairs = report.pairs_to_judge(data.Flags(kit.write_rows(rows)), scorer.tokenizer, [], for_scorer=True)
    torch.testing.assert_close(compare.pair_margins(scorer, pairs, workers), chosen - rejected, atol=1e-5, rtol=0)


def changed(folder, name, change):
    model = kit.stock(folder)
    with torch.no_grad():
        change(model)
    shutil.copytree(folder, name)
    model.save_pretrained(name)
    return name


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 4}])
def test_a_student_learns_to_stop_with_the_teachers_eos(lora):
    def always_ends(model):
        model.model.embed_tokens.weight[:, 0] = 9
        model.lm_head.weight[model.config.eos_token_id, 0] = 9

    teacher = changed(kit.tiny(template=None, eos_token="<|im_end|>"), "teacher", always_ends)
    flags = {
        "model": kit.tiny(template=None),
        "teacher": teacher,
        "learning_rate": 0.03,
        "max_steps": 25,
        "jsd_beta": 0,
    }
    lines = kit.train("distill", **flags, **lora)
    assert lines[0]["ended"] < 0.5 and lines[-1]["ended"] == 1 and lines[-1]["length"] < 2
    end = data.load_tokenizer(teacher).hf.eos_token_id
    assert end in data.load_tokenizer("run").stop_ids
    assert kit.stock("run").generate(torch.tensor([[5, 6]]), max_new_tokens=9)[0].tolist() == [5, 6, end]


@pytest.mark.parametrize("sampler", ["slots", "plain"])
def test_the_padding_of_the_embeddings_is_never_drawn_and_never_scored(sampler):
    padded = changed(kit.tiny(), "padded", lambda model: model.resize_token_embeddings(900, mean_resizing=False))
    workers = parallel.Workers(parallel.Flags())
    episodes = []
    for folder in (padded, kit.tiny()):
        policy = kit.load_policy(folder)
        assert policy.sampler == "slots"
        policy.sampler = sampler
        torch.manual_seed(0)
        episodes.append(models.sample_episodes(policy, workers, [[5, 6]] * 8, 6))
    assert episodes[0] == episodes[1]
    episode = episodes[0][0]
    right = kit.naive_logprobs(kit.stock(kit.tiny()), episode.prompt, episode.answer)
    torch.testing.assert_close(kit.load_policy(padded)(common.collate([episode]))[0], right)
    torch.testing.assert_close(torch.tensor(episode.sampled), right)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("way", ["at once", "resumed copy", "another run"])
def test_a_merge_after_4_bit_training_is_the_model_that_was_trained(kind, way):
    flags = {"model": kit.tiny(kind), "lora_rank": 2, "load_in_4bit": True, "save_every": 2}
    kit.train("sft", **flags)
    if way == "another run":
        flags |= {"model": "run", "learning_rate": 0, "max_steps": 1}
    if way == "resumed copy":
        shutil.copytree("run", "merged")
    kit.train("sft", output_dir="merged", merge_lora=True, resume=True, **flags)
    trained = kit.load_policy("run", load_in_4bit=True)(common.collate([common.Tokens.join([5, 6], [7, 8, 9])]))
    assert not Path("merged/adapter_config.json").exists()
    torch.testing.assert_close(
        kit.naive_logprobs(kit.stock("merged"), [5, 6], [7, 8, 9]), trained[0], atol=1e-4, rtol=0
    )
