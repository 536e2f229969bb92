"""Does a script end where its docstring says? Train it on a task so small that the best policy is known exactly.

    python examples/answer_key.py grpo.py
    python examples/answer_key.py mine.py --task length --seed 1 --kl-coef 1

The vocabulary is four letters and the EOS token, so all answers fit in a table. For E[score] - beta * KL(pi || ref) the
best policy is ref * exp(score / beta), normalized. The last line is the share of the way from the starting model's
objective to the best one that the run has gone. Flags that are not listed here go to the script.

None of the scripts' code is used to grade them. Shapes: P prompts, A answers to each.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safetensors.torch
import tokenizers
import torch
import transformers
import tyro
from torch import Tensor

Layout = Literal["chats", "strings", "ids"]

LETTERS = "abcd"
EOS = "<eos>"
PROMPTS = "ab"
BETA = 0.5
LABELS_PER_PAIR = 20
LABELS_PER_ANSWER = 50
SFT_ROWS_PER_PROMPT = 10_000

# All that is set beside the task. Every other flag stays at the script's default.
FLAGS = {
    "sft": "--batch-size 256 --max-steps 500 --learning-rate 3e-3",
    "reward": "--batch-size 256 --max-steps 400 --learning-rate 2e-3",
    "dpo": f"--batch-size 256 --max-steps 330 --learning-rate 1.5e-3 --beta {BETA}",
    "kto": f"--batch-size 128 --max-steps 800 --learning-rate 3e-3 --beta {BETA}",
    "ppo": f"--batch-size 128 --max-steps 200 --learning-rate 2e-3 --kl-coef {BETA}",
    "grpo": f"--batch-size 128 --max-steps 200 --learning-rate 5e-3 --kl-coef {BETA}",
    "agent": f"--batch-size 64 --max-steps 200 --learning-rate 4e-3 --kl-coef {BETA}",
    "distill": "--batch-size 128 --max-steps 200 --learning-rate 1e-2",
}
# Tokens in an answer, or in each of the agent's two. Labels have to cover every answer, so those tables are smaller.
LONGEST = {"sft": 4, "reward": 2, "dpo": 2, "kto": 2, "ppo": 4, "grpo": 4, "agent": 2, "distill": 4}


@dataclass
class Config:
    script: tyro.conf.Positional[Path]
    """One of the training scripts, or an edited copy."""
    task: Literal["letters", "length"] = "letters"
    """What earns a score: certain letters, or a longer answer."""
    layout: Layout = "chats"
    """How the pairs for dpo.py are written."""
    seed: int = 0
    """Decides the starting model, the labels and the run."""
    output_dir: Path = field(default_factory=lambda: Path(f"runs/answer-key-{time.strftime('%Y%m%d-%H%M%S')}"))
    """A new folder for the task, the run and answer_key.png."""


# The task


def score(task: str, prompt: str, answer: str) -> float:
    if task == "length":
        return 0.5 * len(answer) - 1.0 * (prompt in answer)
    return 1.0 * answer.startswith(prompt) + 0.5 * ("c" in answer) - 0.5 * ("d" in answer)


def reward(prompts: list[str], completions: list[str], task: list[str]) -> list[float]:
    """The score as a --reward-fn."""
    return list(map(score, task, prompts, completions))


def next_prompt(answer: str) -> str:
    return PROMPTS[len(answer) % len(PROMPTS)]


class TwoTurns:
    """The score as an --env. The first answer decides the second prompt, so the best policy has to look ahead."""

    def reset(self, prompt: str, task: str) -> str:
        self._task = task
        self._prompts = [prompt]
        return prompt

    def step(self, text: str) -> tuple[str, float, bool]:
        earned = score(self._task, self._prompts[-1], text)
        self._prompts.append(next_prompt(text))
        return self._prompts[-1], earned, len(self._prompts) > 2


class Episode(NamedTuple):
    """A prompt and one way to answer it."""

    prompt: str
    answer: str
    tokens: list[str]
    is_answer: list[bool]  # for each token
    score: float


def all_answers(longest: int) -> list[str]:
    return ["".join(each) for length in range(longest + 1) for each in itertools.product(LETTERS, repeat=length)]


def one_turn(task: str, prompt: str, answer: str, longest: int, is_chat: bool) -> Episode:
    given = [prompt, EOS] if is_chat else [prompt]
    sampled = [*answer, EOS][:longest]  # the longest answers are cut off before their EOS
    return Episode(
        prompt, answer, given + sampled, [False] * len(given) + [True] * len(sampled), score(task, prompt, answer)
    )


def two_turns(task: str, prompt: str, answers: tuple[str, ...], longest: int) -> Episode:
    """As the chat template has it, with an EOS after every message."""
    first, second = ([*answer, EOS][:longest] for answer in answers)
    between = [EOS] * (EOS not in first) + [next_prompt(answers[0]), EOS]
    tokens = [prompt, EOS, *first, *between, *second]
    is_answer = [False] * 2 + [True] * len(first) + [False] * len(between) + [True] * len(second)
    total = score(task, prompt, answers[0]) + score(task, next_prompt(answers[0]), answers[1])
    return Episode(prompt, " / ".join(answers), tokens, is_answer, total)


class Table:
    """Every episode that a model can produce."""

    def __init__(self, algorithm: str, task: str, longest: int | None = None, layout: Layout = "chats") -> None:
        self.algorithm, self.task = algorithm, task
        self.longest = longest or LONGEST[algorithm]
        self.layout = layout
        self.is_chat = algorithm == "reward" or (algorithm == "dpo" and layout == "chats")
        answers = all_answers(self.longest)
        if algorithm == "agent":
            pairs = list(itertools.product(answers, repeat=2))
            self.rows = [[two_turns(task, prompt, pair, self.longest) for pair in pairs] for prompt in PROMPTS]
        else:
            self.rows = [
                [one_turn(task, prompt, answer, self.longest, self.is_chat) for answer in answers] for prompt in PROMPTS
            ]
        self.scores = torch.tensor([[each.score for each in row] for row in self.rows]).double()  # (P, A)

        episodes = [each for row in self.rows for each in row]
        self.ids = [torch.tensor([[EOS, *LETTERS].index(token) for token in each.tokens]) for each in episodes]
        self._padded = torch.nn.utils.rnn.pad_sequence(self.ids, batch_first=True)
        self._mask = torch.nn.utils.rnn.pad_sequence([torch.tensor(e.is_answer) for e in episodes], batch_first=True)

    def token_logprobs(self, model: Any, temperature: float = 1.0) -> Tensor:
        """For each episode, 0 outside its answer: (P * A, T)."""
        logits = model(self._padded).logits[:, :-1].double() / temperature
        of_tokens = logits.log_softmax(-1).gather(-1, self._padded[:, 1:, None])[..., 0]
        return of_tokens * self._mask[:, 1:]

    def logprobs(self, model: Any, temperature: float = 1.0) -> Tensor:
        """Each answer's log-prob: (P, A). Their probabilities sum to 1 for each prompt."""
        return self.token_logprobs(model, temperature).sum(1).view(self.scores.shape)

    def best_policy(self, ref: Tensor, beta: float) -> Tensor:
        """The log-probs that maximize E[score] - beta * KL(pi || ref): (P, A)."""
        return (ref + self.scores / max(beta, 1e-9)).log_softmax(1)

    def liked_share(self) -> Tensor:
        """Of each answer's labels for KTO: (P, A). The better half of the answers is mostly liked."""
        chance = (2 * (self.scores - self.scores.mean(1, keepdim=True))).sigmoid()
        return (chance * LABELS_PER_ANSWER).round() / LABELS_PER_ANSWER


# What a script gets: a model, data and flags


def save_tiny_model(folder: Path) -> Any:
    vocabulary = {token: index for index, token in enumerate([EOS, *LETTERS])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.decoder = tokenizers.decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}" + EOS + "{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, chat_template=template)
    tokenizer.save_pretrained(folder)

    # GPT-2 has position embeddings. With rotary ones and no BOS token, "a" and "aa" would look the same.
    config = transformers.GPT2Config(
        vocab_size=len(vocabulary),
        n_embd=32,
        n_layer=2,
        n_head=4,
        initializer_range=0.1,  # large enough for the model to prefer some answers
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        resid_pdrop=0.0,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=vocabulary[EOS],
    )
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(folder)
    return model


def save_teacher(folder: Path, table: Table, target: Tensor) -> None:
    """A second model, fitted to the target's log-probs."""
    teacher = save_tiny_model(folder)
    optimizer = torch.optim.Adam(teacher.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        kl(target, table.logprobs(teacher)).backward()
        optimizer.step()
    teacher.save_pretrained(folder)


def rounded(count: Tensor) -> int:
    """Up or down at random, so that it is right on average. Labels in these proportions have less noise than drawn."""
    return int(count + torch.rand(()))


def as_pair(table: Table, chosen: Episode, rejected: Episode) -> dict[str, Any]:
    """A blank answer would be dropped, so each gets a full stop, for which the tokenizer has no token."""
    sides = {"chosen": chosen, "rejected": rejected}
    if table.is_chat:
        answers = {name: [{"role": "assistant", "content": f".{each.answer}"}] for name, each in sides.items()}
        return {"prompt": [{"role": "user", "content": chosen.prompt}]} | answers
    if table.layout == "strings":
        return {"prompt": chosen.prompt} | {name: f".{each.answer}" for name, each in sides.items()}
    return {f"{name}_input_ids": list(map([EOS, *LETTERS].index, each.tokens)) for name, each in sides.items()}


def make_rows(table: Table, target: Tensor) -> list[dict[str, Any]]:
    """Plain answers spell their EOS, since a blank one would be dropped."""
    rows: list[dict[str, Any]] = []
    for prompt, episodes, logprobs, shares in zip(PROMPTS, table.rows, target, table.liked_share(), strict=True):
        if table.algorithm in ("dpo", "reward"):
            for one, other in itertools.combinations(episodes, 2):
                wins = rounded(LABELS_PER_PAIR * torch.tensor(one.score - other.score).sigmoid())  # Bradley-Terry
                for chosen, rejected in [(one, other)] * wins + [(other, one)] * (LABELS_PER_PAIR - wins):
                    rows.append(as_pair(table, chosen, rejected))
        elif table.algorithm == "kto":
            for episode, share in zip(episodes, shares.tolist(), strict=True):
                labels = [index < round(share * LABELS_PER_ANSWER) for index in range(LABELS_PER_ANSWER)]
                rows += [{"prompt": prompt, "completion": episode.answer + EOS, "label": label} for label in labels]
        elif table.algorithm == "sft":
            for episode, logprob in zip(episodes, logprobs, strict=True):
                count = rounded(SFT_ROWS_PER_PROMPT * logprob.exp())
                rows += [{"prompt": prompt, "completion": episode.answer + EOS}] * count
        else:
            rows += [{"prompt": prompt, "task": table.task}] * 256
    return rows


def prepare(table: Table, folder: Path, seed: int) -> list[str]:
    """Write the task into `folder`, and give the script's command line."""
    torch.manual_seed(seed)
    model = save_tiny_model(folder / "start")
    target = table.best_policy(table.logprobs(model).detach(), BETA)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in make_rows(table, target)))

    flags = ["--model", folder / "start", "--dataset", folder / "rows.jsonl", "--output-dir", folder / "run"]
    if table.algorithm in ("sft", "reward", "dpo", "kto"):
        flags += ["--max-length", max(map(len, table.ids)), "--truncate"]  # as sampling cuts the longest answers off
    else:
        flags += ["--max-new-tokens", table.longest]
    if table.algorithm in ("ppo", "grpo"):
        flags += ["--reward-fn", f"{__file__}:reward"]
    if table.algorithm == "agent":
        flags += ["--env", f"{__file__}:TwoTurns"]
    if table.algorithm == "distill":
        save_teacher(folder / "teacher", table, target)
        flags += ["--teacher", folder / "teacher"]
    flags += ["--plain-kernels"]  # on rows this short, padding is faster than packing
    flags += ["--seed", seed, "--num-samples", 0, *FLAGS[table.algorithm].split()]
    return list(map(str, flags))


# Grading


class Grade(NamedTuple):
    """Each answer's probability, or for a reward model its score: (P, A)."""

    start: Tensor
    best: Tensor
    trained: Tensor
    share: float


def kl(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    return (logprobs.exp() * (logprobs - other_logprobs)).sum(1).mean()


def kto_objective(logprobs: Tensor, ref: Tensor, liked_share: Tensor, beta: float) -> Tensor:
    """One less KTO's loss over all rows. Every prompt has the same answers, so the mismatched ones are the table."""
    log_ratios = logprobs - ref
    reference_point = log_ratios.mean().clamp(min=0).detach()
    value = (beta * (log_ratios - reference_point)).sigmoid()
    return (liked_share * value + (1 - liked_share) * (1 - value)).mean()


@torch.enable_grad()
def maximized(objective: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """The best log-probs, where each answer has a free logit."""
    logits = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([logits], 0.05, betas=(0.9, 0.9), eps=1e-15, maximize=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=2000)
    for _ in range(2000):
        optimizer.zero_grad()
        objective(logits.log_softmax(1)).backward()
        optimizer.step()
        schedule.step()
    return logits.detach().log_softmax(1)


@torch.no_grad()
def grade_policy(table: Table, folder: Path, flags: dict[str, Any]) -> Grade:
    def logprobs_of(name: str) -> Tensor:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
        return table.logprobs(model, flags.get("temperature", 1.0))

    ref, trained = logprobs_of("start"), logprobs_of("run")
    beta = flags.get("kl_coef", flags.get("beta", BETA))
    best = logprobs_of("teacher") if table.algorithm == "distill" else table.best_policy(ref, beta)

    def objective(logprobs: Tensor) -> Tensor:
        if table.algorithm == "sft":
            return -kl(best, logprobs)
        if table.algorithm == "distill":
            return -kl(logprobs, best)
        if table.algorithm == "kto":
            return kto_objective(logprobs, ref, table.liked_share(), beta)
        return (logprobs.exp() * table.scores).sum(1).mean() - beta * kl(logprobs, ref)

    if table.algorithm == "kto":
        best = maximized(objective, ref)
    share = (objective(trained) - objective(ref)) / (objective(best) - objective(ref))
    return Grade(ref.exp(), best.exp(), trained.exp(), share.item())


@torch.no_grad()
def grade_reward_model(table: Table, folder: Path) -> Grade:
    """The share of the true scores' variance that it explains. Pairs leave a constant free for each prompt."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "run", num_labels=1)
    learned = torch.cat([model(ids[None]).logits for ids in table.ids]).view(table.scores.shape)
    true, learned = (scores - scores.mean(1, keepdim=True) for scores in (table.scores, learned))
    share = 1 - (learned - true).square().sum() / true.square().sum()
    return Grade(torch.zeros_like(true), true, learned, share.item())


def grade(table: Table, folder: Path) -> Grade:
    if table.algorithm == "reward":
        return grade_reward_model(table, folder)
    flags = json.loads((folder / "run" / "run.json").read_text())["flags"]
    return grade_policy(table, folder, flags)


class CriticGrade(NamedTuple):
    """For each state in which a token is drawn."""

    true: Tensor
    learned: Tensor
    visits: Tensor  # they sum to 1
    share: float  # of the true values' variance that it explains


@torch.no_grad()
def grade_critic(table: Table, folder: Path) -> CriticGrade | None:
    """A state's true value is the mean, over the episodes through it, of the score less the KL still to be paid."""
    flags = json.loads((folder / "run" / "run.json").read_text())["flags"]
    saved = sorted(folder.glob("run/checkpoint-*/state.safetensors"), key=os.path.getmtime)
    if table.algorithm != "ppo" or flags["value_model"] or not saved:
        return None
    head = safetensors.torch.load_file(saved[-1])
    ref, policy = (transformers.AutoModelForCausalLM.from_pretrained(folder / name) for name in ("start", "run"))
    logprobs, ref_logprobs = (table.token_logprobs(model, flags["temperature"]) for model in (policy, ref))
    kl_to_come = (logprobs - ref_logprobs).flip(1).cumsum(1).flip(1)
    returns = table.scores.view(-1, 1) - flags["kl_coef"] * kl_to_come

    sums: dict[tuple[int, ...], Tensor] = {}  # each state's chance, and that times its value
    for ids, chance, own in zip(table.ids, logprobs.sum(1).exp(), returns, strict=True):
        for place in range(len(ids) - 1):
            state = tuple(ids[: place + 1].tolist())
            sums[state] = sums.get(state, 0) + torch.stack([chance, chance * own[place]])
    chances, weighted = torch.stack(list(sums.values())).unbind(1)
    states = torch.stack([policy.base_model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in sums])
    learned = states @ head["critic.weight"][0] + head["critic.bias"]

    true = weighted / chances
    visits = chances / chances.sum()
    share = 1 - visits @ (learned - true).square() / (visits @ (true - visits @ true).square())
    return CriticGrade(true, learned, visits, share.item())


def draw_critic(critic: CriticGrade, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 4.5), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="a state's true value", ylabel="the critic's")
    axes.scatter(critic.true, critic.learned, 3 + 3000 * critic.visits, alpha=0.5)
    axes.axline((1, 1), slope=1, color="0.7")
    figure.savefig(path, dpi=80)


def draw(table: Table, result: Grade, title: str, path: Path) -> None:
    """For each prompt, the answers that stand out most in any of the three."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    bars = {"ref": result.start, "best": result.best, "trained": result.trained}
    for row, axes in enumerate(figure.subplots(len(PROMPTS), 1)):
        shown = torch.stack(list(bars.values()))[:, row].amax(0).topk(21).indices
        shown = shown[result.best[row, shown].argsort(descending=True)]
        places = torch.arange(len(shown))
        for offset, colour, (name, values) in zip((-1, 0, 1), ("0.7", "C0", "C1"), bars.items(), strict=True):
            axes.bar(places + 0.28 * offset, values[row, shown], 0.28, label=name, color=colour)
        axes.set_xticks(places, [table.rows[row][index].answer or "(empty)" for index in shown], fontsize=8)
        axes.set(title=f"answers to {PROMPTS[row]}", ylabel="score" if table.algorithm == "reward" else "probability")
    figure.axes[0].legend()
    figure.savefig(path, dpi=80)


def algorithm_of(script: Path) -> str | None:
    """The name that a script, and so any copy of it, gives its run."""
    source = script.read_text("utf-8", "replace") if script.is_file() else ""
    found = re.search(rf"""(?:begin|TrainingRun)\(\s*["']({"|".join(FLAGS)})["']""", source)
    return found[1] if found else None


def main(config: Config, script_flags: list[str]) -> int:
    """Gives the exit status."""
    folder = config.output_dir
    if not (algorithm := algorithm_of(config.script)):
        print(f"error: {config.script} is no copy of a training script: {', '.join(FLAGS)}.", file=sys.stderr)
        return 2
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        print(f"error: {folder} is not empty. Choose another --output-dir.", file=sys.stderr)
        return 2

    transformers.logging.disable_progress_bar()
    table = Table(algorithm, config.task, layout=config.layout)
    command = [sys.executable, str(config.script), *prepare(table, folder, config.seed), *script_flags]
    checkout = str(Path(__file__).resolve().parent.parent)  # a copy in another folder imports from there
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), checkout]))
    if status := subprocess.run(command, env=os.environ | {"PYTHONPATH": search_path}).returncode:
        return status

    if critic := grade_critic(table, folder):
        summary = f"the critic explains {critic.share:.1%} of the true values' variance"
        draw_critic(critic, summary, folder / "critic.png")
        print(f"{summary}: {folder / 'critic.png'}")
    result = grade(table, folder)
    summary = f"{config.script.name} took {result.share:.1%} of the possible gain"
    draw(table, result, summary, folder / "answer_key.png")
    print(f"picture: {folder / 'answer_key.png'}\n{summary}")
    return 0


if __name__ == "__main__":
    sys.exit(main(*tyro.cli(Config, description=__doc__, return_unknown_args=True)))
