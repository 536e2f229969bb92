"""The plumbing that reward.py, dpo.py and ppo.py share: padding and collation, rows, batches, the log and saving.

Shapes: B sequences, P tokens in the longest prompt, T tokens in the longest answer.
"""

import json
import math
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import datasets
import huggingface_hub  # transformers installs it
import torch
import wandb
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

Chat = list[dict[str, str]]  # messages, each with a role and a content
Row = dict[str, Any]
Item = TypeVar("Item")

ROOT_SCRIPT = "The script of the same name in plainrlhf's root handles more kinds of data, model and reward."


def fail(message: str) -> NoReturn:
    """End the run because of a mistake in its flags or its data."""
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def check_numbers(config: Any, above_zero: list[str]) -> None:
    """No flag may be negative, and those named in `above_zero` may not be 0 either."""
    for name, value in asdict(config).items():
        if isinstance(value, int | float) and (value < 0 or (value == 0 and name in above_zero)):
            fail(f"--{name.replace('_', '-')} cannot be {value}.")


def check_finite(grad_norm: float) -> None:
    if not math.isfinite(grad_norm):
        fail(f"The gradient's norm is {grad_norm}, so the run has diverged and saves nothing. Lower --learning-rate.")


# Padding and collation


class Tokens(NamedTuple):
    prompt: list[int]
    answer: list[int]

    @property
    def size(self) -> int:
        return len(self.prompt) + len(self.answer)


class Batch(NamedTuple):
    """Prompts are padded on the left and answers on the right, so that all answers start in the same column.

    . . p p a a a
    p p p p a a .
    """

    input_ids: Tensor  # (B, P + T)
    attention_mask: Tensor  # (B, P + T), false on padding
    position_ids: Tensor  # (B, P + T)
    answer_ids: Tensor  # (B, T), the last T columns of input_ids
    answer_mask: Tensor  # (B, T), false on padding


def pad(rows: list[list[int]], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and their mask. The mask comes from the lengths, since a pad token is often the EOS token too."""
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)
    mask = pad_sequence([torch.ones(len(row), dtype=torch.bool) for row in rows], batch_first=True, padding_side=side)
    return ids.to(device), mask.to(device)


def positions(attention_mask: Tensor) -> Tensor:
    """Count from each row's first real token. Left to itself, a model would count the padding on the left too."""
    return (attention_mask.cumsum(dim=1) - 1).clamp(min=0)


def collate(sequences: list[Tokens], device: torch.device) -> Batch:
    prompt_ids, prompt_mask = pad([tokens.prompt for tokens in sequences], "left", device)
    answer_ids, answer_mask = pad([tokens.answer for tokens in sequences], "right", device)
    input_ids = torch.cat([prompt_ids, answer_ids], dim=1)
    attention_mask = torch.cat([prompt_mask, answer_mask], dim=1)
    return Batch(input_ids, attention_mask, positions(attention_mask), answer_ids, answer_mask)


# BOS and EOS


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids of a plain string, with exactly one BOS token if the model uses one. A chat template writes its own."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    uses_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    if uses_bos and ids[:1] != [tokenizer.bos_token_id]:
        return [tokenizer.bos_token_id, *ids]
    return ids


def with_one_eos(tokenizer: PreTrainedTokenizerBase, text: str) -> str:
    while text.rstrip().endswith(tokenizer.eos_token):
        text = text.rstrip().removesuffix(tokenizer.eos_token)
    return text + tokenizer.eos_token


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    return {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}


def find_stop_ids(tokenizer: PreTrainedTokenizerBase, config: GenerationConfig | PretrainedConfig) -> list[int]:
    """The tokens that end an answer: the EOS tokens, and the one with which the chat template closes a turn."""
    eos = getattr(config, "eos_token_id", None)
    stop_ids = [tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
        closing = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("Answer")[2]
        closing_ids = tokenizer.encode(closing, add_special_tokens=False)
        stop_ids += [token for token in closing_ids if token in special_tokens(tokenizer)][:1]
    return [token for token in dict.fromkeys(stop_ids) if token is not None]


def through_first_stop(ids: list[int], stop_ids: list[int]) -> list[int]:
    for position, token in enumerate(ids):
        if token in stop_ids:
            return ids[: position + 1]
    return ids


# Rows


class Unusable(Exception):
    """Raised for a row that is to be dropped and counted. Its message is the reason."""


class Data(NamedTuple):
    train: list[Row]
    held_out: list[Row]
    is_chat: bool


def load_data(dataset: str, eval_dataset: str | None, columns: list[str], tokenizer: PreTrainedTokenizerBase) -> Data:
    """The rows to train on and to evaluate, with the given columns: strings throughout, or chats throughout."""
    train = load_rows(dataset, "train")
    if eval_dataset:
        held_out = load_rows(eval_dataset, "test")
    elif not Path(dataset).is_file() and "test" in datasets.load_dataset(dataset):
        held_out = load_rows(dataset, "test")
    else:
        held_out = []

    is_chat = isinstance(train[0].get(columns[-1]), list)
    for name, rows in ((dataset, train), (eval_dataset or f"{dataset} (test)", held_out)):
        for number, row in enumerate(rows, start=1):
            if not fits(row, columns, is_chat):
                fail(
                    f"{name}, row {number}: found the columns {list(row)}, and needs {columns} as strings in every "
                    f"row or as chats in every row. {ROOT_SCRIPT}"
                )
    if is_chat and not tokenizer.chat_template:
        fail(f"The rows are chats, and the model has no chat template. Name an instruct model. {ROOT_SCRIPT}")
    if tokenizer.chat_template and not is_chat:
        say("The rows are strings, so they are used as they are, without the model's chat template.")
    if unused := [column for column in train[0] if column not in columns]:
        say(f"The columns {unused} are not used.")
    return Data(train, held_out, is_chat)


def load_rows(name: str, split: str) -> list[Row]:
    """All the rows of a JSONL file, or one split of a Hub data set."""
    try:
        if Path(name).is_file():
            return datasets.load_dataset("json", data_files=name, split="train").to_list()
        return datasets.load_dataset(name, split=split).to_list()
    except Exception as error:  # the Hub client, datasets and pyarrow each raise their own kinds
        cause = " ".join(str(error.__cause__ or error).split())
        fail(f"{name} cannot be read as a JSONL file or a Hub data set ({cause}). {ROOT_SCRIPT}")


def is_a_chat(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and item.keys() == {"role", "content"} and isinstance(item["content"], str)

    return isinstance(value, list) and len(value) > 0 and all(map(is_message, value))


def fits(row: Row, columns: list[str], as_chats: bool) -> bool:
    """True if the row's columns all hold strings or, `as_chats`, all hold chats.

    Chosen and rejected may be whole conversations with no prompt column. Beside a prompt, each must be one message.
    """
    if not as_chats:
        return all(isinstance(row.get(column), str) for column in columns)
    answers = [row.get(column, []) for column in columns if column != "prompt"]
    if answers and "prompt" not in row:
        return all(map(is_a_chat, answers))
    return is_a_chat(row.get("prompt")) and all(is_a_chat(answer) and len(answer) == 1 for answer in answers)


def split_pair(row: Row) -> tuple[str | Chat, str, str]:
    """A row's prompt, and the texts of its chosen and its rejected answer."""
    prompt, chosen, rejected = row.get("prompt", []), row["chosen"], row["rejected"]
    if isinstance(chosen, list):
        if chosen[:-1] != rejected[:-1]:
            raise Unusable("the two chats differ before their last message")
        if {chosen[-1]["role"], rejected[-1]["role"]} != {"assistant"}:
            raise Unusable("an answer is not the assistant's")
        prompt, chosen, rejected = prompt or chosen[:-1], chosen[-1]["content"], rejected[-1]["content"]
    if not chosen.strip() or not rejected.strip():
        raise Unusable("an empty answer")
    if chosen == rejected:
        raise Unusable("identical answers")
    check_prompt(prompt)
    return prompt, chosen, rejected


def tokenize_data(
    data: Data, tokenizer: PreTrainedTokenizerBase, tokenize: Callable[[Row], Item]
) -> tuple[list[Item], list[Item]]:
    """Tokenize the training rows and the held-out rows, and count by their reasons those that cannot be used."""
    specials = list(special_tokens(tokenizer).values())

    def tokenize_rows(rows: list[Row], purpose: str) -> list[Item]:
        say(f"tokenizing {len(rows):,} rows for {purpose}")
        kept = []
        dropped: Counter[str] = Counter()
        for row in rows:
            try:
                check_messages(row, specials)
                kept.append(tokenize(row))
            except Unusable as reason:
                dropped[str(reason)] += 1
        for why, count in dropped.items():
            say(f"dropped {count:,}: {why}")
        if not kept:
            fail(f"No row is left for {purpose}. {ROOT_SCRIPT}")
        return kept

    train = tokenize_rows(data.train, "training")
    if not data.held_out:
        say("Nothing is held out, so this run cannot show whether it helps. --eval-dataset FILE would.")
        return train, []
    return train, tokenize_rows(data.held_out, "evaluation")


def check_messages(row: Row, specials: list[str]) -> None:
    """A message that spells a special token would be tokenized as that token, and so could end or forge a turn."""
    chats = [row[column] for column in ("prompt", "chosen", "rejected") if isinstance(row.get(column), list)]
    if any(special in message["content"] for chat in chats for message in chat for special in specials):
        raise Unusable("a message spells a special token")


def check_prompt(prompt: str | Chat) -> None:
    if isinstance(prompt, list) and (not prompt or prompt[-1]["role"] != "user"):
        raise Unusable("the prompt does not end with a message of the user")
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    if not text.strip():
        raise Unusable("an empty prompt")


def length_limit(model: PreTrainedModel) -> int:
    return getattr(model.config, "max_position_embeddings", sys.maxsize)


# Batches and processes


def make_accelerator(precision: str) -> Accelerator:
    """Inside its `autocast()`, matrix products run in bf16 if that is asked for. The weights stay fp32 either way."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention makes a slow plan for each new shape of a batch
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    uses_bf16 = precision == "bf16" or (precision == "auto" and has_bf16)
    return Accelerator(mixed_precision="bf16" if uses_bf16 else "no", cpu=not torch.accelerator.is_available())


def make_batches(
    items: list[Item], batch_size: int, epochs: int, max_steps: int | None, seed: int, always_full: bool = False
) -> list[list[Item]]:
    """Every step's batch, from shuffled epochs. An epoch ends with a smaller batch, unless all are `always_full`."""
    shuffler = random.Random(seed)
    waiting: list[Item] = []
    batches = []
    for _ in range(max_steps or epochs * math.ceil(len(items) / batch_size)):
        while not waiting or (always_full and len(waiting) < batch_size):
            waiting = shuffler.sample(items, len(items)) + waiting
        batches.append(waiting[-batch_size:])
        del waiting[-batch_size:]
    return batches


def micro_batches(
    items: Iterable[Item], size: Callable[[Item], int], max_tokens: int, accelerator: Accelerator
) -> list[list[Item]]:
    """This process's share of a batch, in groups of similar size that have about `max_tokens` with their padding."""
    share = sorted(items, key=size)[accelerator.process_index :: accelerator.num_processes]
    groups: list[list[Item]] = []
    for item in share:
        if groups and (len(groups[-1]) + 1) * size(item) <= max_tokens:
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def sum_gradients(weights: list[torch.nn.Parameter], accelerator: Accelerator) -> None:
    """Give every process the gradient of the whole batch, which is the sum of the gradients of their shares.

    DistributedDataParallel does this inside `backward`. Done afterwards, it lets the processes have different numbers
    of micro-batches, or none.
    """
    if accelerator.num_processes > 1:
        for weight in weights:
            own = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad = accelerator.reduce(own, reduction="sum")


def mean_metrics(micro_batch_metrics: list[dict[str, Tensor]], count: float) -> dict[str, float]:
    """Each metric's sum over the micro-batches of all processes, divided by `count`."""
    own = [{name: values.sum().item() for name, values in metrics.items()} for metrics in micro_batch_metrics]
    sums = gather_object(own)
    return {name: sum(each[name] for each in sums) / count for name in sums[0]}


# The log and saving


def say(line: str) -> None:
    """Print a line once, however many processes there are."""
    if os.environ.get("RANK", "0") == "0":
        print(line, flush=True)


def is_due(step: int, every: int, last_step: int) -> bool:
    return step == last_step or (every > 0 and step % every == 0)


@dataclass
class Output:
    """Where the results go."""

    output_dir: str | None = None
    """A new folder for the model, its flags.json and its metrics.jsonl. By default one in runs/."""
    track: bool = False
    """Send the flags and metrics to wandb."""
    push_to_hub: str | None = None
    """Upload the final model to this Hub repository, which must be new or empty."""
    hub_public: bool = False
    """Create that repository as public, or upload to one that is."""


class Run:
    """Writes to the terminal, the output folder, wandb and the Hub. Only the main process writes."""

    def __init__(self, name: str, flags: dict[str, Any], output: Output, accelerator: Accelerator) -> None:
        """Whatever would keep the model from being saved is found here, before the training."""
        self.output = output
        self.is_main = accelerator.is_main_process
        self.flags = flags
        self.folder = Path(output.output_dir or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        if not self.is_main:
            return
        if self.folder.exists() and (self.folder.is_file() or any(self.folder.iterdir())):
            fail(f"{self.folder} is not empty, and nothing is overwritten. Choose another --output-dir.")
        self.folder.mkdir(parents=True, exist_ok=True)
        if output.hub_public and not output.push_to_hub:
            fail("--hub-public needs --push-to-hub REPO.")
        if output.push_to_hub:
            self.repo = create_repo(output.push_to_hub, output.hub_public)
        if output.track:
            wandb.init(project=os.environ.get("WANDB_PROJECT", "plainrlhf"), name=self.folder.name, config=flags)

    def start_clock(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.started = self.last_logged = time.perf_counter()

    def speed(self, tokens: int) -> dict[str, float]:
        """A step's speed. It is timed from the log's last line, and so leaves out any evaluation before the step."""
        return {"tokens_per_second": tokens / (time.perf_counter() - self.last_logged)}

    def log(self, step: int, metrics: dict[str, float], prefix: str = "") -> None:
        if not self.is_main:
            return
        self.last_logged = time.perf_counter()
        seconds = self.last_logged - self.started
        metrics = {prefix + name: value for name, value in metrics.items()}
        shown = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        say(f"step {step}/{self.total_steps}  {seconds:.0f} s  {shown}")
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, "seconds": seconds} | metrics) + "\n")
        if self.output.track:
            wandb.log(metrics, step=step)

    def save(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        """Write the model as `from_pretrained` reads it, and upload it if that is asked for."""
        if not self.is_main:
            return
        if model.can_generate():
            try:
                model.generation_config.validate(strict=True)
            except ValueError:  # transformers loads sampling settings that lack do_sample, but refuses to save them
                model.generation_config.do_sample = True
        model.save_pretrained(self.folder)
        tokenizer.save_pretrained(self.folder)
        (self.folder / "flags.json").write_text(json.dumps(self.flags, indent=2) + "\n")
        say(f"saved to {self.folder}")
        if self.output.track:
            wandb.finish()
        if self.output.push_to_hub:
            private_files = ["flags.json", "metrics.jsonl"]
            huggingface_hub.upload_folder(repo_id=self.repo, folder_path=self.folder, ignore_patterns=private_files)
            say(f"uploaded to {self.repo}")


def create_repo(name: str, is_public: bool) -> str:
    """Gives the repository's full id. One that exists already must be empty, and private unless `is_public`."""
    try:
        repo = huggingface_hub.create_repo(name, private=not is_public, exist_ok=True).repo_id
        info = huggingface_hub.model_info(repo)
    except Exception as error:  # no token, a read-only token, or no network
        fail(f"--push-to-hub {name}: {' '.join(str(error).split())} Log in with `hf auth login`.")
    if not info.private and not is_public:
        fail(f"--push-to-hub {name}: that repository is public. Add --hub-public, or name another.")
    if any(file.rfilename != ".gitattributes" for file in info.siblings or []):
        fail(f"--push-to-hub {name}: that repository is not empty. Name another.")
    return repo
