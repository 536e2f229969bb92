"""Does a script end where its docstring says? Train it on a task so small that the best policy is known exactly.

    python examples/answer_key.py grpo.py
    python examples/answer_key.py standalone/ppo.py
    python examples/answer_key.py mine.py --task length --seed 1 --kl-coef 1

The vocabulary is four letters and the EOS token, so all answers fit in a table. For E[score] - beta * KL(pi || ref) the
best policy is ref * exp(score / beta), normalized. The run passes if it has gone at least 95% of the way from the
starting model's objective to the best one. The last line says so, and the exit status is 0 for a pass and 1 for a fail.
Flags that are not listed here go to the script.

None of the scripts' code is used to grade them. Shapes: P prompts, A answers to each.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import time
import uuid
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
PASS_MARK = 0.95

# The flags that each script gets beside those that describe the task. Every other flag stays at its default.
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
ONLINE_DPO_FLAGS = f"--batch-size 256 --max-steps 330 --learning-rate 3e-3 --beta {BETA}"
# Letters in the longest answer. Labels have to cover every answer, so the scripts that learn from labels get fewer.
LONGEST = {"sft": 4, "reward": 2, "dpo": 2, "kto": 2, "ppo": 4, "grpo": 4, "agent": 2, "distill": 4}


def new_folder(prefix: str) -> Path:
    """A name in runs/ that no other run gets, even one that starts in the same second."""
    return Path(f"runs/{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}")


@dataclass
class Config:
    script: tyro.conf.Positional[Path]
    """One of the training scripts, in the root or in standalone/, or an edited copy of one."""
    task: Literal["letters", "length"] = "letters"
    """What earns a score: certain letters, or a longer answer."""
    layout: Layout = "chats"
    """How the pairs for dpo.py are written."""
    data: Literal["usual", "prompts"] = "usual"
    """With prompts, a copy of dpo.py that samples its own pairs gets prompts and a --reward-fn in place of pairs."""
    seed: int = 0
    """Decides the starting model, the labels and the run."""
    output_dir: Path = field(default_factory=lambda: new_folder("answer-key"))
    """A new folder for the task, the run and answer_key.png."""


# The task


def score(task: str, prompt: str, answer: str) -> float:
    if task == "length":
        return 0.5 * len(answer) - (1.0 if prompt in answer else 0.0)
    total = 0.0
    if answer.startswith(prompt):
        total += 1.0
    if "c" in answer:
        total += 0.5
    if "d" in answer:
        total -= 0.5
    return total


def reward(prompts: list[str], completions: list[str], task: list[str]) -> list[float]:
    """The score as a --reward-fn, which reads each row's task from the column of that name."""
    return list(map(score, task, prompts, completions))


def letters_reward(prompts: list[str], completions: list[str], **unused: object) -> list[float]:
    """The score of the task `letters`, for a standalone script, which passes no columns on."""
    return reward(prompts, completions, ["letters"] * len(prompts))


def length_reward(prompts: list[str], completions: list[str], **unused: object) -> list[float]:
    """The score of the task `length`, for a standalone script, which passes no columns on."""
    return reward(prompts, completions, ["length"] * len(prompts))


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


def one_turn(task: str, prompt: str, answer: str, max_tokens: int, is_chat: bool) -> Episode:
    given = [prompt, EOS] if is_chat else [prompt]
    sampled = [*answer, EOS][:max_tokens]
    is_answer = [False] * len(given) + [True] * len(sampled)
    return Episode(prompt, answer, given + sampled, is_answer, score(task, prompt, answer))


def two_turns(task: str, prompt: str, answers: tuple[str, ...], longest: int) -> Episode:
    """An agent's episode as the chat template writes it, with an EOS token after every message."""
    first, second = ([*answer, EOS][:longest] for answer in answers)
    between = [next_prompt(answers[0]), EOS]
    if EOS not in first:  # the template closes an answer that was cut off
        between.insert(0, EOS)
    tokens = [prompt, EOS, *first, *between, *second]
    is_answer = [False] * 2 + [True] * len(first) + [False] * len(between) + [True] * len(second)
    total = score(task, prompt, answers[0]) + score(task, next_prompt(answers[0]), answers[1])
    return Episode(prompt, " / ".join(answers), tokens, is_answer, total)


class Table:
    """Every answer of up to `longest` letters to each prompt. `is_online` is for a DPO that samples its own pairs."""

    def __init__(
        self, algorithm: str, task: str, longest: int | None = None, layout: Layout = "chats", is_online: bool = False
    ) -> None:
        self.algorithm = algorithm
        self.task = task
        self.longest = longest or LONGEST[algorithm]
        self.layout = layout
        self.is_online = is_online
        self.has_pairs = algorithm in ("reward", "dpo") and not is_online
        self.is_chat = self.has_pairs and (algorithm == "reward" or layout == "chats")

        # Sampling cuts the longest answers off before their EOS token. In a pair, every answer has one.
        max_tokens = self.longest + 1 if self.has_pairs else self.longest
        answers = all_answers(self.longest)
        if algorithm == "agent":
            pairs = list(itertools.product(answers, repeat=2))
            self.rows = [[two_turns(task, prompt, pair, self.longest) for pair in pairs] for prompt in PROMPTS]
        else:
            self.rows = [
                [one_turn(task, prompt, answer, max_tokens, self.is_chat) for answer in answers] for prompt in PROMPTS
            ]
        self.scores = torch.tensor([[each.score for each in row] for row in self.rows]).double()  # (P, A)

        episodes = [each for row in self.rows for each in row]
        self.ids = [torch.tensor([[EOS, *LETTERS].index(token) for token in each.tokens]) for each in episodes]
        self._padded = torch.nn.utils.rnn.pad_sequence(self.ids, batch_first=True)
        self._mask = torch.nn.utils.rnn.pad_sequence([torch.tensor(e.is_answer) for e in episodes], batch_first=True)

    def token_logprobs(self, model: Any, temperature: float = 1.0) -> Tensor:
        """The log-prob of each token of each episode, and 0 outside its answers: (P * A, T)."""
        logits = model(self._padded).logits[:, :-1].double() / temperature
        of_tokens = logits.log_softmax(-1).gather(-1, self._padded[:, 1:, None])[..., 0]
        return of_tokens * self._mask[:, 1:]

    def logprobs(self, model: Any, temperature: float = 1.0) -> Tensor:
        """Each answer's log-prob: (P, A). Their probabilities sum to 1 for each prompt."""
        logprobs = self.token_logprobs(model, temperature).sum(1).view(self.scores.shape)
        if self.has_pairs:  # pairs say nothing of longer answers, so we ask how the model chooses among these
            return logprobs.log_softmax(1)
        return logprobs

    def best_policy(self, ref: Tensor, beta: float) -> Tensor:
        """The log-probs that maximize E[score] - beta * KL(pi || ref): (P, A)."""
        return (ref + self.scores / max(beta, 1e-9)).log_softmax(1)

    def liked_share(self) -> Tensor:
        """The share of thumbs up among each answer's labels for KTO: (P, A). It rises with the score."""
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
    """Fit a second model to the log-probs in `target`, and save it."""
    teacher = save_tiny_model(folder)
    optimizer = torch.optim.Adam(teacher.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        kl(target, table.logprobs(teacher)).backward()
        optimizer.step()
    teacher.save_pretrained(folder)


def rounded(count: Tensor) -> int:
    """Round up or down at random, so as to be right on average. That gives less noise than drawing each label."""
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
    """The rows of the data set. A completion spells its EOS token, since a blank one would be dropped."""
    rows: list[dict[str, Any]] = []
    for prompt, episodes, logprobs, shares in zip(PROMPTS, table.rows, target, table.liked_share(), strict=True):
        if table.has_pairs:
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


def prepare(table: Table, folder: Path, seed: int, is_standalone: bool = False) -> list[str]:
    """Write the task into `folder`, and give the script's command line."""
    torch.manual_seed(seed)
    model = save_tiny_model(folder / "start")
    target = table.best_policy(table.logprobs(model).detach(), BETA)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in make_rows(table, target)))

    flags = ["--model", folder / "start", "--dataset", folder / "rows.jsonl", "--output-dir", folder / "run"]
    longest_episode = max(map(len, table.ids))
    if table.has_pairs:
        flags += ["--max-length", longest_episode]
    elif table.algorithm in ("sft", "kto"):
        flags += ["--max-length", longest_episode, "--truncate"]  # as sampling cuts the longest answers off
    else:
        flags += ["--max-new-tokens", table.longest]
    if table.algorithm in ("ppo", "grpo") or table.is_online:
        function = f"{table.task}_reward" if is_standalone else "reward"
        flags += ["--reward-fn", f"{__file__}:{function}"]
    if table.algorithm == "agent":
        flags += ["--env", f"{__file__}:TwoTurns"]
    if table.algorithm == "distill":
        save_teacher(folder / "teacher", table, target)
        flags += ["--teacher", folder / "teacher"]
    if not is_standalone:
        flags += ["--num-samples", 0]
    hyperparameters = ONLINE_DPO_FLAGS if table.is_online else FLAGS[table.algorithm]
    return [*map(str, flags), "--seed", str(seed), *hyperparameters.split()]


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
    """1 - KTO's loss over all rows. Its reference point averages over other prompts' answers, which is the table."""
    log_ratios = logprobs - ref
    reference_point = log_ratios.mean().clamp(min=0).detach()
    value = (beta * (log_ratios - reference_point)).sigmoid()
    return (liked_share * value + (1 - liked_share) * (1 - value)).mean()


@torch.enable_grad()
def maximized(objective: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """The log-probs that maximize `objective`, found by gradient ascent on a free logit for each answer."""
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
    """The share of the true scores' variance that the model explains, up to a constant for each prompt."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "run", num_labels=1)
    learned = torch.cat([model(ids[None]).logits for ids in table.ids]).view(table.scores.shape)
    true, learned = (scores - scores.mean(1, keepdim=True) for scores in (table.scores, learned))
    share = 1 - (learned - true).square().sum() / true.square().sum()
    return Grade(torch.zeros_like(true), true, learned, share.item())


def flags_of_run(folder: Path) -> dict[str, Any]:
    """The flags that the script really had. A root script keeps them in run.json, a standalone one in flags.json."""
    if (folder / "run" / "run.json").exists():
        return json.loads((folder / "run" / "run.json").read_text())["flags"]
    return json.loads((folder / "run" / "flags.json").read_text())


def grade(table: Table, folder: Path) -> Grade:
    if table.algorithm == "reward":
        return grade_reward_model(table, folder)
    return grade_policy(table, folder, flags_of_run(folder))


class CriticGrade(NamedTuple):
    """The tensors have a number for each state in which a token is drawn."""

    true: Tensor
    learned: Tensor
    visits: Tensor  # the share of all tokens that are drawn in each state
    share: float  # of the true values' variance that the critic explains

    def in_words(self) -> str:
        if not self.share > 0:
            return "The critic has not learned: a constant would predict the true values better."
        if self.share < 0.25:
            return f"The critic has learned little: it explains {self.share:.0%} of the true values' variance."
        return f"The critic has learned: it explains {self.share:.0%} of the true values' variance."


@torch.no_grad()
def grade_critic(table: Table, folder: Path) -> CriticGrade | None:
    """Compare PPO's critic with the true values. Gives None unless the critic is a linear head that was saved.

    A state's true value is the mean, over the episodes through it, of the score less the KL still to be paid.
    """
    flags = flags_of_run(folder)
    saved = [*folder.glob("run/checkpoint-*/state.safetensors"), *folder.glob("critic.safetensors")]
    head = safetensors.torch.load_file(max(saved, key=os.path.getmtime)) if saved else {}
    if "critic.weight" not in head:
        return None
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
    learned = learned + visits @ (true - learned)  # the critic measures scores from a level of its own
    share = 1 - visits @ (learned - true).square() / (visits @ (true - visits @ true).square())
    return CriticGrade(true, learned, visits, share.item())


def draw_critic(critic: CriticGrade, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 4.5), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="a state's true value", ylabel="the critic's value")
    axes.scatter(critic.true, critic.learned, 3 + 3000 * critic.visits, alpha=0.5)
    axes.axline((1, 1), slope=1, color="0.7")
    figure.savefig(path, dpi=80)


def draw(table: Table, result: Grade, title: str, path: Path) -> None:
    """Draw bars for the starting, the best and the trained model, on the answers where one of them is highest."""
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


# The command


class Script(NamedTuple):
    algorithm: str
    is_standalone: bool


def identify(path: Path) -> Script | None:
    """Tell a script, and so any copy of it, by the call with which it names its run."""
    source = path.read_text("utf-8", "replace") if path.is_file() else ""
    code = re.sub(r"#.*", "", source)  # a comment may stand between the call's bracket and the name
    found = re.search(rf"""(begin|TrainingRun|common\.Run)\(\s*["']({"|".join(FLAGS)})["']""", code)
    if not found:
        return None
    return Script(algorithm=found[2], is_standalone=found[1] == "common.Run")


def train(path: Path, script: Script, flags: list[str], folder: Path) -> int:
    """Run the script in a process of its own. Gives its exit status."""
    here = Path(__file__).resolve().parent
    command = [str(path), *flags]
    environment = dict(os.environ)
    if not script.is_standalone:  # a copy in another folder imports the package from the checkout
        search_path = [os.environ.get("PYTHONPATH"), str(here.parent)]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    elif script.algorithm == "ppo":
        command = [str(here / "keep_critic.py"), str(folder / "critic.safetensors"), *command]
    return subprocess.run([sys.executable, *command], env=environment).returncode


def report_on_critic(table: Table, folder: Path) -> None:
    critic = grade_critic(table, folder)
    if critic is None:
        print("The critic is not graded: the key reads only a linear head, from the run's last checkpoint.")
        return
    draw_critic(critic, critic.in_words().replace(": ", ":\n"), folder / "critic.png")
    print(f"picture: {folder / 'critic.png'}\n{critic.in_words()}")


def refuse(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 2


def main(config: Config, script_flags: list[str]) -> int:
    """Gives the exit status: 0 for a pass, 1 for a fail, and 2 for a mistake in the command."""
    folder = config.output_dir
    script = identify(config.script)
    if script is None:
        return refuse(f"{config.script} is no copy of a training script: {', '.join(FLAGS)}.")
    if config.data == "prompts" and script.algorithm != "dpo":
        return refuse(f"--data prompts is for a copy of dpo.py, and this is one of {script.algorithm}.py. Drop it.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        return refuse(f"{folder} is not empty. Choose another --output-dir.")

    transformers.logging.disable_progress_bar()
    table = Table(script.algorithm, config.task, layout=config.layout, is_online=config.data == "prompts")
    flags = prepare(table, folder, config.seed, script.is_standalone)
    if status := train(config.script, script, [*flags, *script_flags], folder):
        print(f"FAIL: {config.script.name} ended with the exit status {status}, so there is no model to grade.")
        return status

    if script.algorithm == "ppo":
        report_on_critic(table, folder)
    result = grade(table, folder)
    summary = f"{config.script.name} took {result.share:.1%} of the possible gain"
    draw(table, result, summary, folder / "answer_key.png")
    print(f"picture: {folder / 'answer_key.png'}")
    if result.share >= PASS_MARK:
        print(f"PASS: {summary}.")
        return 0
    print(f"FAIL: {summary}, and a pass needs {PASS_MARK:.0%}.")
    return 1


if __name__ == "__main__":
    sys.exit(main(*tyro.cli(Config, description=__doc__, return_unknown_args=True)))
