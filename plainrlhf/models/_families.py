"""Where a family of models departs from the usual, and what we do about it."""

from __future__ import annotations

import functools
import importlib.util

import torch
import transformers
from torch import Tensor, nn

from plainrlhf import console
from plainrlhf.console import UserError

_DELTA_NET_PACKAGES = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}  # by the name to import


def check_quantized(config: transformers.PretrainedConfig, label: str, stays_frozen: bool, needs_plain: bool) -> None:
    """Refuse what a model with quantized files cannot do. Sharding and merging need plain tensors."""
    if not getattr(config, "quantization_config", None):
        return
    if not stays_frozen:
        raise UserError(f"{label} is quantized, so its own weights cannot be trained. Add --lora-rank 16.")
    if needs_plain:
        raise UserError(f"{label} is quantized, which rules out --fsdp and --merge-lora. Name the unquantized model.")


def point_to_trunk(model: transformers.PreTrainedModel) -> None:
    """Make `base_model` the layers under the head. Llama 4's class gives the whole model there."""
    if model.base_model is model and isinstance(getattr(model, "model", None), transformers.PreTrainedModel):
        model.base_model_prefix = "model"


def check_score_head(model: transformers.PreTrainedModel, label: str) -> None:
    """Refuse a classifier of our own class whose trunk gives logits and no hidden states, as Llama 4's does."""
    if hasattr(model, "is_our_class") and model.base_model.can_generate():
        raise UserError(
            f"{label}: a {model.config.model_type} cannot become a reward model or a critic. Name another model."
        )


def classifier_class(config: transformers.PretrainedConfig) -> type[transformers.PreTrainedModel]:
    """transformers' own classifier class or, for a family that has none, its trunk with the usual score head."""
    kind: type = type(config)
    has_stock = kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    has_remote = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    if has_stock or has_remote or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSequenceClassification
    return _with_score_head(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind], kind)


@functools.cache
def _with_score_head(language_model: type, config_class: type) -> type:
    from transformers.modeling_layers import GenericForSequenceClassification

    family = next(base for base in language_model.__mro__ if base.__name__.endswith("PreTrainedModel"))
    name = language_model.__name__.rpartition("For")[0] + "ForSequenceClassification"
    fields = {"__module__": language_model.__module__, "config_class": config_class, "is_our_class": True}
    return type(name, (GenericForSequenceClassification, family), fields)


def warn_of_limits(
    model: transformers.PreTrainedModel, config: transformers.PretrainedConfig, is_saved: bool, is_4bit: bool
) -> None:
    family = config.model_type
    if is_saved and hasattr(model, "is_our_class"):
        console.warn(
            f"stock transformers has no classifier class for {family}, so it will not load this reward model. "
            "--reward-model and --value-model will."
        )
    if is_4bit:
        experts = [weight for key, weight in model.named_parameters() if weight.ndim == 3 and "experts" in key]
        if count := sum(weight.numel() for weight in experts):
            console.warn(f"--load-in-4bit cannot quantize {family}'s experts, so {count:,} weights stay as they are.")


def name_missing_kernels(model: transformers.PreTrainedModel, device: torch.device) -> None:
    """Qwen3.5's linear attention has fast kernels for CUDA in two packages. Without them it runs in plain torch."""
    if device.type != "cuda" or not any(type(layer).__name__.endswith("GatedDeltaNet") for layer in model.modules()):
        return
    if missing := [package for module, package in _DELTA_NET_PACKAGES.items() if not importlib.util.find_spec(module)]:
        _warn_once(f"this model's linear attention is slow without its kernels: pip install {' '.join(missing)}")


@functools.cache
def _warn_once(message: str) -> None:
    """A run loads the same family several times: on the meta device, as the policy, and as a critic."""
    console.warn(message)


class LongRope:
    """A forward hook that gives each row the frequencies that it would get alone.

    Stock LongRoPE changes its frequencies for a whole batch as soon as one row is longer than `limit`.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.long_rows: Tensor | None = None  # for the next call. Padding hides them, so a padded call has to say

    def __call__(
        self, layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        is_long = self.long_rows
        if is_long is None:
            is_long = positions.amax(1) >= self.limit
        self.long_rows = None
        short_output = layer.forward(args[0], positions.clamp(max=self.limit - 1))
        pairs = zip(output, short_output, strict=True)  # the cosines, and the sines
        return tuple(torch.where(is_long[:, None, None], long, short) for long, short in pairs)


def hook_long_ropes(model: nn.Module, config: transformers.PretrainedConfig) -> list[LongRope]:
    """Put a `LongRope` on each of the model's LongRoPE layers."""
    hooks = []
    for layer in model.modules():
        if getattr(layer, "rope_type", None) == "longrope":
            hook = LongRope(config.rope_parameters["original_max_position_embeddings"])
            layer.register_forward_hook(hook, with_kwargs=True)
            hooks.append(hook)
    return hooks
