"""The share of the possible gain that each script takes on the tasks of examples/answer_key.py, beside TRL.

python benchmarks/shares.py table
python benchmarks/shares.py table --scripts grpo --flags='--advantage-scale std'
python benchmarks/shares.py table --scripts grpo dpo --trl
python benchmarks/shares.py long-answers --flags='--gae-lambda 0.95'
python benchmarks/shares.py long-answers --separate-critic
"""

import contextlib
import importlib
import io
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import records
import torch
import transformers
import tyro

sys.path.insert(0, str(records.ROOT))

from plainrlhf import console
from plainrlhf.examples import answer_key

_SEEDS = (0, 1, 2)


def train(script: str, flags: list[str]) -> None:
    module = importlib.import_module(script)
    module.main(console.parse(module.Config, flags))


def train_with_trl(script: str, flags: list[str]) -> None:
    """With the same model, rows, beta, batch, steps and learning rate, and TRL's defaults for the rest."""
    import datasets
    import trl

    ours = console.parse(importlib.import_module(script).Config, flags)
    options = {
        "output_dir": ours.run.output_dir,
        "per_device_train_batch_size": ours.batch_size,
        "max_steps": ours.max_steps,
        "learning_rate": ours.learning_rate,
        "seed": ours.seed,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
    }
    rows = datasets.Dataset.from_json(ours.source.datasets[0], cache_dir=ours.run.output_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ours.weights.model, pad_token=answer_key.EOS)
    given = {"model": ours.weights.model, "train_dataset": rows, "processing_class": tokenizer}
    if script == "dpo":
        config = trl.DPOConfig(beta=ours.beta, max_length=ours.source.max_length, **options)
        trainer = trl.DPOTrainer(args=config, **given)
    else:

        def reward(prompts: list[str], completions: list[str], task: list[str], **unused: object) -> list[float]:
            return answer_key.reward(prompts, completions, task)

        config = trl.GRPOConfig(beta=ours.kl_coef, max_completion_length=ours.max_new_tokens, **options)
        trainer = trl.GRPOTrainer(reward_funcs=reward, args=config, **given)
    trainer.train()
    trainer.save_model()


def over_seeds(measure: Callable[[Path, int], float], seeds: tuple[int, ...]) -> str:
    shares = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            shares.append(measure(Path(folder), seed))
    return ", ".join(f"{share:.1%}" for share in shares)


def table(
    scripts: tuple[str, ...] = tuple(answer_key.FLAGS),
    seeds: tuple[int, ...] = _SEEDS,
    flags: str = "",
    trl: bool = False,
) -> None:
    """A row for each script, with both tasks."""

    def measure(key: answer_key.Table, folder: Path, seed: int) -> float:
        words = [*answer_key.prepare(key, folder, seed), *flags.split()]
        if not trl:
            train(key.algorithm, words)
            return answer_key.grade(key, folder).share
        train_with_trl(key.algorithm, words)
        used = console.flags(console.parse(importlib.import_module(key.algorithm).Config, words))
        return answer_key.grade_policy(key, folder, used).share

    for script in scripts:
        cells = [over_seeds(partial(measure, answer_key.Table(script, task)), seeds) for task in ("letters", "length")]
        print(f"| {'TRL ' * trl}{script} {flags} | {' | '.join(cells)} |", flush=True)


def starts_with_prompt(prompts: list[str], completions: list[str]) -> list[float]:
    return [float(completion.startswith(prompt)) for prompt, completion in zip(prompts, completions, strict=True)]


@torch.no_grad()
def share_on_long_answers(folder: Path, length: int) -> float:
    """The score and the best objective are exact. The KL is exact at each state of 256 sampled answers a prompt."""
    ref, policy = (transformers.AutoModelForCausalLM.from_pretrained(folder / name) for name in ("start", "run"))
    gain = possible_gain = torch.zeros(())
    for prompt in answer_key.PROMPTS:
        token = 1 + answer_key.LETTERS.index(prompt)
        ids = policy.generate(torch.full((256, 1), token), do_sample=True, top_k=0, max_new_tokens=length)[:, :-1]
        ours, theirs = (model(ids).logits.log_softmax(-1) for model in (policy, ref))  # (256, length, V)
        has_not_ended = (ids != 0).cumprod(1)
        kl = ((ours.exp() * (ours - theirs)).sum(-1) * has_not_ended).sum(1).mean()
        score, first_score = ours[0, 0, token].exp(), theirs[0, 0, token].exp()
        best = answer_key.BETA * torch.log(1 - first_score + first_score * torch.tensor(1 / answer_key.BETA).exp())
        gain = gain + score - answer_key.BETA * kl - first_score
        possible_gain = possible_gain + best - first_score
    return float(gain / possible_gain)


def long_answers(
    length: int = 96,
    flags: str = "",
    separate_critic: bool = False,
    script: str = "ppo",
    seeds: tuple[int, ...] = _SEEDS,
) -> None:
    """PPO where only an answer's first token earns a score, which it gets after its last.

    A separate critic starts from the policy's weights, and its goal is a share of 85%. `script` may name a copy.
    """

    def measure(folder: Path, seed: int) -> float:
        words = answer_key.prepare(answer_key.Table("ppo", "letters"), folder, seed)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "start").requires_grad_(False)
        # One feature of the last norm becomes a constant, which rules the EOS token out.
        model.transformer.ln_f.weight[0] = 0
        model.transformer.ln_f.bias[0] = 1
        model.lm_head.weight[0, 0] = -20
        model.save_pretrained(folder / "start")
        words[words.index("--reward-fn") + 1] = f"{__file__}:starts_with_prompt"
        own = f"--max-new-tokens {length} --batch-size 32 --max-steps 100 --learning-rate 3e-4 {flags}"
        if separate_critic:
            words += ["--value-model", str(folder / "start")]
        train(script, [*words, *own.split()])
        return share_on_long_answers(folder, length)

    critic = "a separate critic" if separate_critic else "a head"
    print(f"| {script} {flags} | {critic} | {over_seeds(measure, seeds)} |", flush=True)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"table": table, "long-answers": long_answers}, description=__doc__)
