"""Where a family of models departs from the usual, and what we do about it."""

from __future__ import annotations

import functools
from typing import Any

import torch
import transformers
from torch import Tensor

from plainrlhf import console
from plainrlhf.console import UserError
from plainrlhf.models._flags import Flags


def check_quantized(
    config: transformers.PretrainedConfig, name: str, flags: Flags, stays_frozen: bool, is_sharded: bool
) -> None:
    if not getattr(config, "quantization_config", None):
        return
    if not stays_frozen:
        raise UserError(f"{name} is quantized, so its own weights cannot be trained. Add --lora-rank 16.")
    if is_sharded or (flags.merge_lora and name.startswith("--model")):
        raise UserError(f"{name} is quantized, which rules out --fsdp and --merge-lora. Name the unquantized model.")


def classifier_class(config: transformers.PretrainedConfig) -> type[transformers.PreTrainedModel]:
    """transformers' own, or for a language model that has none, the same head on its trunk."""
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


def adapt(
    model: transformers.PreTrainedModel,
    stored_config: transformers.PretrainedConfig,
    says_limits: bool,
    four_bits: bool,
) -> None:
    """Prepare a model that has just been loaded."""
    name = stored_config.model_type
    if says_limits and hasattr(model, "is_our_class"):
        console.warn(
            f"stock transformers has no classifier class for {name}, so it will not load this reward model. "
            "--reward-model and --value-model will."
        )
    if four_bits:
        experts = [weight for key, weight in model.named_parameters() if weight.ndim == 3 and "experts" in key]
        if count := sum(weight.numel() for weight in experts):
            console.warn(f"--load-in-4bit cannot quantize {name}'s experts: their {count:,} weights stay as they are.")
    for layer in model.modules():
        if getattr(layer, "rope_type", None) == "longrope":
            layer.limit = model.config.get_text_config().rope_parameters["original_max_position_embeddings"]
            layer.long_rows = None  # a padded call says which they are
            layer.register_forward_hook(_rope_row_by_row, with_kwargs=True)


def _rope_row_by_row(
    layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """LongRoPE changes its frequencies for a whole batch once any row is long. A row must not depend on the others."""
    positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
    is_long = layer.long_rows
    if is_long is None:
        is_long = positions.amax(1) >= layer.limit
    layer.long_rows = None
    short = layer.forward(args[0], positions.clamp(max=layer.limit - 1))
    return tuple(torch.where(is_long[:, None, None], *both) for both in zip(output, short, strict=True))
