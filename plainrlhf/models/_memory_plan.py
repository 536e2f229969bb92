"""A run's models on the meta device, so that a mistake or a lack of memory shows before any weights are loaded."""

from __future__ import annotations

import dataclasses
from typing import Any, Protocol

from torch import nn

from plainrlhf import console, data, parallel
from plainrlhf.console import UserError
from plainrlhf.models import _loading, _lora, _packing, _roles, _weight_files
from plainrlhf.models._fast_path_checks import has_flash_attention
from plainrlhf.models._flags import Flags
from plainrlhf.models._model import Model
from plainrlhf.parallel import Workers

_BYTES_IN_4_BITS = 0.5 + 4 / 64  # with a scale in fp32 for each block of 64 weights
# The flags that save memory. The first changes the training least.
_SAVINGS: dict[str, Any] = {"gradient_checkpointing": True, "lora_rank": 16, "load_in_4bit": True}


class _RewardFlags(Protocol):
    reward_model: str | None
    reward_label: str | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """The models that a run will hold beside --model, which it trains, and what it does with them."""

    has_copy: bool = False  # a frozen copy of --model serves as the reference
    reference: str | None = None  # a model that is read once, ahead of training
    teacher: str | None = None
    critic: str | None = None
    rewards: _RewardFlags | None = None
    passes: int = 1  # over each batch
    balances_routers: bool = False  # the script calls `balance_routers`, which some MoE models' configs ask for

    def fingerprints(self, flags: Flags) -> dict[str, str]:
        """A fingerprint of each model's weights, by the flag that names the model."""
        names = {
            "--model": flags.model,
            "--ref-model": self.reference,
            "--teacher": self.teacher,
            "--value-model": self.critic,
            "--reward-model": self.rewards.reward_model if self.rewards else None,
        }
        return {flag: _weight_files.fingerprint(name) for flag, name in names.items() if name}

    def check(self, flags: Flags, train: data.Dataset, workers: Workers) -> None:
        """Refuse what loading would refuse, say what memory the run needs, and refuse a run that cannot fit."""
        try:
            least = self.least_bytes(flags, train, workers)
        except UserError:
            raise
        except Exception as error:  # a model's own code may need real weights
            console.say(f"The models cannot be checked before they load ({console.first_line(error)}).")
            return
        free = min(workers.gather(parallel.free_memory(workers.device)))
        console.say(f"memory: at least {_size(least)} is needed, and {_size(free)} is free")
        if least > free and workers.device.type != "cpu" and not workers.flags.micro_batch_tokens:
            raise UserError(
                f"This run needs at least {_size(least)}, and {_size(free)} is free. "
                f"{self._advice(flags, train, free, workers)} To try all the same, set --micro-batch-tokens."
            )

    def least_bytes(self, flags: Flags, train: data.Dataset, workers: Workers) -> float:
        """The memory that the run needs with one row in each micro-batch."""
        tokenizer = train.tokenizer
        task: _loading.Task = "SEQ_CLS" if train.is_for_scorer else "CAUSAL_LM"
        request = _loading.Request(flags.model, "--model", task, "saved", on_meta=True)
        trained = [Model(_loading.load(request, flags, tokenizer, workers), tokenizer, workers)]
        frozen: list[Model] = []
        passing: list[Model] = []  # models that are freed before the first step
        if self.has_copy:
            frozen.append(_roles.frozen_copy(trained[0]))
        if self.reference:
            passing.append(_roles.load_reference(self.reference, flags, tokenizer, workers, on_meta=True))
        if self.teacher:
            frozen.append(_roles.load_reference(self.teacher, flags, tokenizer, workers, "--teacher", on_meta=True))
        if self.critic:
            trained.append(_roles.load_critic(self.critic, flags, tokenizer, workers, on_meta=True))
        if self.rewards and (name := self.rewards.reward_model):
            frozen.append(_roles.load_reward_model(name, self.rewards.reward_label, flags, workers, on_meta=True))
            prompt = next(train.sample(1))  # to learn now whether the reward model's chat template refuses the rows
            frozen[-1].tokenizer.encode_for_reward(prompt.text, "Yes.", prompt.template_kwargs)
        for model in (*trained, *frozen, *passing):
            parallel.cast_frozen_layers(model, workers.compute_dtype)
        for model in trained:
            model.packed = _may_pack(model, workers) and _packing.enable(model.core)
            model.longest_row = train.longest

        shards = workers.count if workers.flags.fsdp else 1
        training = parallel.training_bytes(trained, train.largest(trained[0].packed), shards)
        return _weight_bytes(trained + frozen) / shards + max(training, _weight_bytes(passing) / shards)

    def _advice(self, flags: Flags, train: data.Dataset, free: float, workers: Workers) -> str:
        """Add flags that save memory, one by one, until the run fits, and name them."""
        can_add = {
            "gradient_checkpointing": not flags.gradient_checkpointing,
            "lora_rank": not flags.uses_lora,
            "load_in_4bit": not flags.load_in_4bit and not workers.flags.fsdp and workers.device.type == "cuda",
        }
        words = []
        for name, value in _SAVINGS.items():
            if not can_add[name]:
                continue
            flags = dataclasses.replace(flags, **{name: value})
            words.append(f"{console.flag_name(name)} {value}".removesuffix(" True"))
            if self.least_bytes(flags, train, workers) <= parallel.USABLE * free:
                return f"It would fit with: {' '.join(words)}. On several GPUs, --fsdp helps too."
        return "Take a smaller model, lower --max-length, or shard it over more GPUs with --fsdp."


def _may_pack(model: Model, workers: Workers) -> bool:
    """False where packing is ruled out before its check, which needs real weights."""
    is_encoder = not model.core.can_generate() and not hasattr(model.core, "score")
    has_kernel = workers.device.type == "cpu" or has_flash_attention(workers.device, workers.compute_dtype)
    return has_kernel and not is_encoder and not workers.flags.plain_kernels


def _weight_bytes(models: list[Model]) -> float:
    sizes: dict[nn.Parameter, float] = {}  # by the weight, since a frozen copy shares some with its original
    for model in models:
        layers = [model.core.get_input_embeddings(), model.core.get_output_embeddings()]
        embeddings = {weight for layer in layers if layer is not None for weight in layer.parameters()}
        for name, weight in model.hf.named_parameters():
            sizes[weight] = weight.nbytes
            is_quantized = weight.ndim in _quantized_ndims(model) and weight not in embeddings
            if is_quantized and "lora_" not in name and not _lora.HEAD.search(name):
                sizes[weight] = weight.numel() * _BYTES_IN_4_BITS
    return sum(sizes.values())


def _quantized_ndims(model: Model) -> list[int]:
    """The numbers of dimensions of the weights that are quantized. A matrix has 2, and stacked experts have 3."""
    if getattr(model.core.config, "quantization_config", None):
        return [2, 3]
    if model.origin.is_4bit:  # bitsandbytes leaves stacked experts alone
        return [2]
    return []


def _size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
