"""Weights in: a transformers model from the Hub or a folder, with LoRA, in the right dtype and without dropout."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
import transformers
from torch import nn

from plainrlhf import console, data, parallel
from plainrlhf._checksum import checksum
from plainrlhf.console import UserError
from plainrlhf.models import _families, _lora
from plainrlhf.models._flags import Flags
from plainrlhf.parallel import Workers

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

Task = Literal["CAUSAL_LM", "SEQ_CLS"]
BASE_FILE = "adapter_base.json"  # says how an adapter's base has to be loaded


def load(
    name: str,
    flag: str,
    task: Task,
    flags: Flags,
    tokenizer: data.Tokenizer,
    workers: Workers,
    frozen: bool = False,
    on_meta: bool = False,
) -> PreTrainedModel:
    """Load `name` as a language model or as a classifier. `flag` is for messages."""
    if Path(name).is_dir():
        name = str(Path(name).resolve())  # an adapter must find its base from anywhere
    label = f"{flag} {name}"
    base = data.base_model(name)
    if base and has_rounded_base(name):
        flags = dataclasses.replace(flags, load_in_4bit=True)
    uses_lora = bool(base or (flags.lora_rank and not frozen))
    if flag == "--model" and not uses_lora:
        _refuse_lora_flags(flags)
    config = transformers.AutoConfig.from_pretrained(base or name, trust_remote_code=flags.trust_remote_code)
    _families.check_quantized(config, label, flags, frozen or uses_lora, workers.flags.fsdp)
    _fit_config_to_task(config, label, task, frozen)

    options = _dtype_options(config, flags, workers, stays_frozen=frozen or uses_lora)
    if on_meta:
        model, missing = _outline(task, config, flags.trust_remote_code, options["dtype"])
    else:
        model, missing = from_pretrained(base or name, flag, task, config, flags.trust_remote_code, **options)
    _start_new_head(model, missing, label, workers)
    fit_to_tokenizer(model, tokenizer, task, knows_its_pad=frozen and not base and not tokenizer.format)
    if not on_meta:
        _families.adapt(model, config, says_limits=flag == "--model", four_bits="quantization_config" in options)
    if base:
        model, loaded = _lora.saved_adapter(model, name, task, flags, tokenizer, frozen)
        missing = {key for key in missing if not any(saved.endswith(key) for saved in loaded)}
    elif uses_lora:
        model = _lora.new_adapter(model, task, flags, tokenizer)
    if frozen and missing:
        raise UserError(f"{label} has an untrained head ({min(missing)} is missing). Train it with reward.py.")

    if frozen:
        model.requires_grad_(False)
    model.has_rounded_base = "quantization_config" in options
    model.awaits_sharding = workers.flags.fsdp
    for weight in model.parameters():
        if weight.requires_grad and not workers.flags.fsdp:
            weight.data = weight.data.float()
    _tune_modules(model)
    if _is_other_half(options["dtype"], flags, workers):  # layer by layer, so that the host never holds all in fp32
        parallel.cast_frozen_layers(model, workers.compute_dtype)
        for weight in model.parameters():
            if weight.dtype == options["dtype"]:
                weight.data = weight.data.float()
    if on_meta:  # of the weights that would be quantized. bitsandbytes leaves stacked experts alone
        model.quantized_ranks = [2] * ("quantization_config" in options)
        if getattr(config, "quantization_config", None):
            model.quantized_ranks = [2, 3]
    recomputes = flags.gradient_checkpointing and not frozen
    if recomputes:
        model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
    return model.train(recomputes)  # checkpointing only acts in training mode


def _refuse_lora_flags(flags: Flags) -> None:
    for option in ("lora_targets", "lora_alpha", "merge_lora", "adapter_only", "load_in_4bit"):
        if getattr(flags, option):
            raise UserError(f"{console.flag_name(option)} needs --lora-rank.")


def is_classifier(config: PretrainedConfig) -> bool:
    return any("SequenceClassification" in name for name in config.architectures or [])


def _fit_config_to_task(config: PretrainedConfig, label: str, task: Task, frozen: bool) -> None:
    if task == "CAUSAL_LM":
        if is_classifier(config):
            raise UserError(f"{label} is a classifier. This needs a language model.")
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "auto_map"):
            raise UserError(f"{label}: transformers cannot load a {config.model_type} as a language model for text.")
    elif any("TokenClassification" in name for name in config.architectures or []):
        raise UserError(
            f"{label} scores each token, and a reward model scores a whole text. Name a sequence classifier."
        )
    elif not is_classifier(config):
        config.num_labels = 1
    elif config.num_labels != 1 and not frozen:
        raise UserError(f"{label} has {config.num_labels} labels. Name a language model or a one-label classifier.")


def _dtype_options(config: PretrainedConfig, flags: Flags, workers: Workers, stays_frozen: bool) -> dict[str, Any]:
    """Trained weights are fp32, so that small updates survive. Frozen ones may stay in the compute dtype."""
    stored = config.dtype or config.get_text_config().dtype
    options: dict[str, Any] = {"dtype": torch.float32}
    if workers.flags.fsdp:  # as stored, they stay mapped from the file until each layer is cast and sharded
        options["dtype"] = "auto"
    elif stays_frozen and (stored == workers.compute_dtype or _is_other_half(stored, flags, workers)):
        options["dtype"] = stored
    if flags.load_in_4bit and stays_frozen and not getattr(config, "quantization_config", None):
        if workers.flags.fsdp:
            raise UserError("--load-in-4bit, or an adapter that was trained with it, does not combine with --fsdp.")
        options |= four_bits(workers.compute_dtype, workers.device)
    return options


def _is_other_half(stored: object, flags: Flags, workers: Workers) -> bool:
    """Are the weights stored in one 16-bit type and computed in the other, as on a GPU without bf16?"""
    return {stored, workers.compute_dtype} == {torch.bfloat16, torch.float16} and not flags.load_in_4bit


def four_bits(compute_dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """The options of `from_pretrained` for QLoRA."""
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError("4-bit weights need bitsandbytes: pip install bitsandbytes")
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=compute_dtype,
        llm_int8_skip_modules=["lm_head", "embed_out", "score", "classifier", "pre_classifier", "pooler"],
    )
    return {"quantization_config": quantization, "device_map": {"": device}}


def has_rounded_base(adapter: str) -> bool:
    """Was it trained with --load-in-4bit? Earlier releases said so only in the run's own files."""
    for name in (BASE_FILE, "run.json", "state.json"):
        with contextlib.suppress(OSError):
            return '"load_in_4bit": true' in Path(transformers.utils.cached_file(adapter, name)).read_text("utf-8")
    return False


def _class_for(task: Task, config: PretrainedConfig) -> type[PreTrainedModel]:
    return transformers.AutoModelForCausalLM if task == "CAUSAL_LM" else _families.classifier_class(config)


def _outline(task: Task, config: PretrainedConfig, trusted: bool, dtype: object) -> tuple[PreTrainedModel, set[str]]:
    """As `_from_pretrained`, where the config alone says whether there is a head."""
    kind = _class_for(task, config)
    with torch.device("meta"):
        model = kind(config) if hasattr(kind, "is_our_class") else kind.from_config(config, trust_remote_code=trusted)
    if isinstance(dtype, torch.dtype):
        model.to(dtype)
    heads = {name for name, _ in model.named_parameters() if _lora.HEAD.search(name)}
    return model, set() if is_classifier(config) else heads


def from_pretrained(
    name: str, flag: str, task: Task, config: PretrainedConfig, trusted: bool, **options: object
) -> tuple[PreTrainedModel, set[str]]:
    """The model, and the names of the weights that its files lack."""
    # For a model with .bin weights alone, transformers would send its id to a service that converts it.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:  # With `use_kernels`, it would fetch code from the Hub and run it.
        model, report = _class_for(task, config).from_pretrained(
            name, config=config, trust_remote_code=trusted, output_loading_info=True, use_kernels=False, **options
        )
    except Exception as error:  # the Hub client, safetensors and transformers each raise their own kinds
        if console.is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            raise UserError(f"{flag} {name} brings its own code. Add --trust-remote-code if you trust it.") from None
        raise UserError(f"{flag} {name}: cannot load the weights ({console.first_line(error)}).") from None
    model.is_text_part = type(model.config) is not type(config)
    return model, set(report["missing_keys"])


def _start_new_head(model: PreTrainedModel, missing: set[str], label: str, workers: Workers) -> None:
    """At the size that Huang et al. 2024 (arXiv 2403.17031) give it. Nothing but a head may be missing."""
    for key in sorted(missing):
        if not _lora.HEAD.search(key):
            raise UserError(f"{label} lacks weights that this script needs, such as {key}. Name another model.")
        if key.endswith(("score.weight", "classifier.weight", "out_proj.weight")):
            weight = model.get_parameter(key)
            if len(weight) == 1:
                if workers.flags.fsdp:
                    weight.data = weight.data.float()
                nn.init.normal_(weight, std=(weight.shape[1] + 1) ** -0.5)


def fit_to_tokenizer(model: PreTrainedModel, tokenizer: data.Tokenizer, task: Task, knows_its_pad: bool) -> None:
    if tokenizer.size > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(tokenizer.size, mean_resizing=model.device.type != "meta")
    if task == "SEQ_CLS":
        pad_id = tokenizer.hf.pad_token_id
        if not knows_its_pad:  # the score is read before any pads. Trainers pad with EOS where there is no other
            model.config.get_text_config().pad_token_id = tokenizer.hf.eos_token_id if pad_id is None else pad_id
        return
    generation = model.generation_config
    generation.eos_token_id = tokenizer.stop_ids
    try:
        generation.validate(strict=True)
    except ValueError:  # sampling settings without do_sample: transformers loads those, but refuses to save them
        generation.do_sample = True


def fingerprint(name: str) -> str:
    """Checksums of a model's weights, and for an adapter first those of its base."""
    return str([_checksums(each) for each in (data.base_model(name), name) if each])


def _checksums(name: str) -> list[int]:
    """Of the weights' files, which have just been read and so are at hand."""
    config = "adapter_config.json" if data.base_model(name) else "config.json"
    folder = Path(transformers.utils.cached_file(name, config)).parent
    files = sorted(folder.glob("*model*.safetensors")) or sorted(folder.glob("*model*.bin"))
    return list(map(checksum, files))


def _tune_modules(model: nn.Module) -> None:
    from transformers.modeling_layers import GradientCheckpointingLayer

    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        vars(module).update(_without_dropout(module))
        if isinstance(module, GradientCheckpointingLayer) and hasattr(module, "config"):  # Falcon's reads it there
            module.config = copy.copy(module.config)  # so that the saved one stays as it is
            vars(module.config).update(_without_dropout(module.config))
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack its weight for inference alone
            vars(module)["support_avx512bf16_for_cpu"] = False
        for name, child in module.named_children():
            if type(child).__name__ == "NewGELUActivation":  # GPT-2's: the same function, in one kernel, not eight
                setattr(module, name, nn.GELU(approximate="tanh"))
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and _lora.HEAD.search(f"{name}."):
            vars(layer)["forward"] = functools.partial(_linear_in_fp32, layer)


def _without_dropout(holder: object) -> dict[str, float]:
    """For attributes such as Llama's attention_dropout."""
    return {
        name: 0.0 for name, value in vars(holder).items() if type(value) is float and re.search("drop|jitter", name)
    }


def _linear_in_fp32(layer: nn.Linear, states: torch.Tensor) -> torch.Tensor:
    """For a score. bf16 would round one near 10 to a sixteenth, and so make ties."""
    with torch.autocast(states.device.type, enabled=False):
        bias = None if layer.bias is None else layer.bias.float()
        return nn.functional.linear(states.float(), layer.weight.float(), bias)
