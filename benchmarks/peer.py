"""One timed TRL run, for speed.py or preferences.py, which pass the job as JSON.

It uses none of the scripts' code, unless the job asks for our way of multiplying through oneDNN.
"""

import functools
import json
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import free_reward
import peak
import peft
import torch
import transformers
import trl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer


def through_onednn(load: Callable[..., Any]) -> Callable[..., Any]:
    """`load`, but its models get the matrix library that our scripts use."""
    # The file is loaded by its path, since the environment of the older TRL lacks what the package imports.
    use_in = runpy.run_path(str(Path(__file__).resolve().parent.parent / "plainrlhf/parallel/_onednn.py"))["use_in"]

    def load_and_switch(*args: Any, **kwargs: Any) -> Any:
        model = load(*args, **kwargs)
        use_in(model)
        return model

    return load_and_switch


def language_model(name: str, dtype: torch.dtype = torch.float32) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def classifier(name: str, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    return AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype, **options)


def timed(function: Any, seconds: list[float]) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    return wrapper


def judged_by(name: str, dtype: torch.dtype) -> Any:
    judge, its_tokenizer = classifier(name, dtype), AutoTokenizer.from_pretrained(name)
    judge.to("cuda" if torch.cuda.is_available() else "cpu")

    @torch.no_grad()
    def reward(prompts: list[str], completions: list[str], **unused: Any) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        inputs = its_tokenizer(texts, padding=True, return_tensors="pt").to(judge.device)
        return judge(**inputs).logits[:, -1].tolist()

    return reward


def play(prompts: list[str], trainer: Any, turns: int, new_tokens: int) -> dict[str, Any]:
    """TRL's own environments answer tool calls alone, so for `Chatter` it needs a rollout. This one is for ChatML."""
    tokenizer, model = trainer.processing_class, trainer.model
    chats = [free_reward.Chatter().reset(prompt) for prompt in prompts]
    openings = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    between = tokenizer.encode("<|im_end|>\n<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n")
    episodes: list[list[int]] = [[] for _ in prompts]
    masks: list[list[int]] = [[] for _ in prompts]
    for turn in range(1, turns + 1):
        so_far = {"input_ids": [opening + ids for opening, ids in zip(openings, episodes, strict=True)]}
        inputs = tokenizer.pad(so_far, padding_side="left", return_tensors="pt").to(model.device)
        output = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=new_tokens, use_cache=True)
        for ids, mask, new in zip(episodes, masks, output[:, inputs.input_ids.shape[1] :].tolist(), strict=True):
            new = new[: [*new, between[0]].index(between[0]) + 1]
            if turn == turns:
                observation = []
            elif new[-1] == between[0]:  # the model has closed its turn itself
                observation = between[1:]
            else:
                observation = between
            ids += new + observation
            mask += [1] * len(new) + [0] * len(observation)
    return {"prompt_ids": openings, "completion_ids": episodes, "env_mask": masks, "logprobs": None}


def build(job: dict[str, Any], seconds: list[float]) -> Any:
    script, name, setting = job["script"], job["model"], dict(job["setting"])
    rows = datasets.Dataset.from_json(job["data"], cache_dir=job["folder"])
    rows = rows.select(range(min(len(rows), job["steps"] * job["batch_size"])))  # a one-step trial precomputes less
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    micro_batch = setting.pop("micro_batch")
    per_update = job["batch_size"] // job["minibatches"]
    options = {
        "output_dir": job["folder"],
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": per_update // micro_batch,
        "max_steps": job["steps"] * job["minibatches"],
        "learning_rate": job["learning_rate"],
        "bf16": torch.cuda.is_available() or job.get("bf16", False),
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
    } | setting
    common = {"train_dataset": rows, "processing_class": tokenizer}
    frozen = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    rank = job.get("lora_rank")
    base = frozen if rank else torch.float32
    if rank:
        task = "SEQ_CLS" if script == "reward" else "CAUSAL_LM"
        common["peft_config"] = peft.LoraConfig(
            task_type=task, r=rank, lora_alpha=2 * rank, target_modules="all-linear"
        )

    if script == "dpo":
        # TRL precomputes the reference's log-probs in its constructor. That time counts, as it does for our script.
        trl.DPOTrainer._precompute_ref_logps = timed(trl.DPOTrainer._precompute_ref_logps, seconds)
        return trl.DPOTrainer(language_model(name, base), args=trl.DPOConfig(**options), **common)
    if script == "kto":
        trl.KTOTrainer._precompute_ref_logps = timed(trl.KTOTrainer._precompute_ref_logps, seconds)
        return trl.KTOTrainer(language_model(name, base), args=trl.KTOConfig(**options), **common)
    if script == "distill":
        config = trl.DistillationConfig(max_completion_length=job["new_tokens"], disable_dropout=True, **options)
        teacher = language_model(job["teacher"], frozen)
        return trl.DistillationTrainer(language_model(name, base), teacher_model=teacher, args=config, **common)
    if script == "reward":
        return trl.RewardTrainer(classifier(name, base, num_labels=1), args=trl.RewardConfig(**options), **common)
    if script == "sft":
        common["train_dataset"] = rows.rename_column("chosen", "completion").remove_columns("rejected")
        return trl.SFTTrainer(language_model(name, base), args=trl.SFTConfig(**options), **common)
    if script in ("grpo", "agent"):
        reward = judged_by(job["reward_model"], frozen) if job["reward_model"] else free_reward.letters
        if script == "agent":
            common["rollout_func"] = functools.partial(play, turns=job["turns"], new_tokens=job["new_tokens"])
        options |= {"generation_batch_size": job["batch_size"], "num_generations": job["group_size"]}
        options["max_completion_length"] = job["new_tokens"]
        config = trl.GRPOConfig(beta=0.1, loss_type="grpo", disable_dropout=True, **options)
        return trl.GRPOTrainer(language_model(name, base), reward, args=config, **common)

    from trl.experimental import ppo

    tokenizer.padding_side = "left"
    common["train_dataset"] = rows.map(lambda row: tokenizer(row["prompt"]), remove_columns=rows.column_names)
    options |= {"total_episodes": job["steps"] * job["batch_size"], "num_sample_generations": 0, "stop_token": "eos"}
    config = ppo.PPOConfig(response_length=job["new_tokens"], temperature=1.0, kl_coef=0.1, num_ppo_epochs=4, **options)
    scorers = {"reward_model": classifier(job["reward_model"], frozen), "value_model": classifier(job["reward_model"])}
    return ppo.PPOTrainer(
        config,
        model=language_model(name, base),
        ref_model=None if rank else language_model(name, frozen),
        **scorers,
        **common,
    )


if __name__ == "__main__":
    transformers.set_seed(0)
    parts: list[float] = []
    asked = json.loads(sys.argv[1])
    if asked.get("onednn"):  # every model is loaded by this method, also the reference that TRL makes for itself
        models: Any = transformers.PreTrainedModel
        models.from_pretrained = classmethod(through_onednn(models.from_pretrained.__func__))
    trainer = build(asked, parts)
    timed(trainer.train, parts)()
    if asked.get("saves"):
        trainer.save_model()
    print("\n" + json.dumps({"seconds": sum(parts), "gigabytes": peak.gigabytes()}))
