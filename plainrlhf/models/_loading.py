"""Weights in: a transformers model from the Hub or a folder, with LoRA, in the right dtype and without dropout."""

from __future__ import annotations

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
    from peft import PeftModel
    from transformers import PretrainedConfig, PreTrainedModel

Task = Literal["CAUSAL_LM", "SEQ_CLS"]


def load(
    name: str, flag: str, task: Task, flags: Flags, tokenizer: data.Tokenizer, workers: Workers, frozen: bool = False
) -> PreTrainedModel:
    """Load `name` as a language model or as a classifier. `flag` is for messages."""
    is_outline = not workers.loads_weights
    if Path(name).is_dir():
        name = str(Path(name).resolve())  # an adapter must find its base from anywhere
    label = f"{flag} {name}"
    base = data.base_model(name)
    uses_lora = bool(base or (flags.lora_rank and not frozen))
    if flag == "--model" and not uses_lora:
        _refuse_lora_flags(flags)
    config = transformers.AutoConfig.from_pretrained(base or name, trust_remote_code=flags.trust_remote_code)
    _families.check_quantized(config, label, flags, frozen or uses_lora, workers.flags.fsdp)
    _fit_config_to_task(config, label, task, frozen)

    options = _dtype_options(config, flags, workers, stays_frozen=frozen or uses_lora)
    if is_outline:
        model, missing = _outline(task, config, flags.trust_remote_code, options["dtype"])
    else:
        model, missing = _from_pretrained(base or name, flag, task, config, flags.trust_remote_code, **options)
    _start_new_head(model, missing, label, workers)
    _fit_to_tokenizer(model, tokenizer, task, knows_its_pad=frozen and not base and not tokenizer.format)
    if not is_outline:
        _families.adapt(model, config, says_limits=flag == "--model", four_bits="quantization_config" in options)
    if base:
        model, loaded = _lora.saved_adapter(model, name, task, flags, tokenizer, frozen)
        missing = {key for key in missing if not any(saved.endswith(key) for saved in loaded)}
    elif uses_lora:
        model = _lora.new_adapter(model, task, flags, tokenizer)
    if frozen and missing:
        raise UserError(f"{label} has an untrained head ({min(missing)} is missing). Train it with reward.py.")

    if workers.is_main and not is_outline:
        workers.inputs[flag] = str([_fingerprint(each) for each in (base, name) if each])
    if frozen:
        model.requires_grad_(False)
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
    if is_outline:  # of the weights that would be quantized. bitsandbytes leaves stacked experts alone
        model.quantized_ranks = [2] * ("quantization_config" in options)
        if getattr(config, "quantization_config", None):
            model.quantized_ranks = [2, 3]
    recomputes = flags.gradient_checkpointing and not frozen
    if recomputes:
        model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
    return model.train(recomputes)  # checkpointing only acts in training mode


def _refuse_lora_flags(flags: Flags) -> None:
    for option in ("lora_targets", "lora_alpha", "merge_lora", "load_in_4bit"):
        if getattr(flags, option):
            raise UserError(f"{console.flag_name(option)} needs --lora-rank.")


def is_classifier(config: PretrainedConfig) -> bool:
    return any("SequenceClassification" in name for name in config.architectures or [])


def _fit_config_to_task(config: PretrainedConfig, label: str, task: Task, frozen: bool) -> None:
    if task == "CAUSAL_LM":
        if is_classifier(config):
            raise UserError(f"{label} is a classifier. This needs a language model.")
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
        options |= {"quantization_config": _four_bits(workers), "device_map": {"": workers.device}}
    return options


def _is_other_half(stored: object, flags: Flags, workers: Workers) -> bool:
    """As bf16 weights are on a GPU that only has fp16."""
    return {stored, workers.compute_dtype} == {torch.bfloat16, torch.float16} and not flags.load_in_4bit


def _four_bits(workers: Workers) -> transformers.BitsAndBytesConfig:
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError("--load-in-4bit needs bitsandbytes: pip install bitsandbytes")
    if workers.flags.fsdp:
        raise UserError("--load-in-4bit and --fsdp do not combine. Drop one.")
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=workers.compute_dtype,
        llm_int8_skip_modules=["lm_head", "embed_out", "score", "classifier", "pre_classifier", "pooler"],
    )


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


def _from_pretrained(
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


def _fit_to_tokenizer(model: PreTrainedModel, tokenizer: data.Tokenizer, task: Task, knows_its_pad: bool) -> None:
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


def _fingerprint(name: str) -> list[int]:
    """Of the weights' files, which have just been read and so are at hand."""
    config = "adapter_config.json" if data.base_model(name) else "config.json"
    folder = Path(transformers.utils.cached_file(name, config)).parent
    files = sorted(folder.glob("*model*.safetensors")) or sorted(folder.glob("*model*.bin"))
    return list(map(checksum, files))


def _tune_modules(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and re.search("drop|jitter", name):  # as in Llama's attention_dropout
                setattr(module, name, 0.0)
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack its weight for inference alone
            vars(module)["support_avx512bf16_for_cpu"] = False
        for name, child in module.named_children():
            if type(child).__name__ == "NewGELUActivation":  # GPT-2's: the same function, in one kernel, not eight
                setattr(module, name, nn.GELU(approximate="tanh"))
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and _lora.HEAD.search(f"{name}."):
            vars(layer)["forward"] = functools.partial(_linear_in_fp32, layer)


def _linear_in_fp32(layer: nn.Linear, states: torch.Tensor) -> torch.Tensor:
    """For a score. bf16 would round one near 10 to a sixteenth, and so make ties."""
    with torch.autocast(states.device.type, enabled=False):
        bias = None if layer.bias is None else layer.bias.float()
        return nn.functional.linear(states.float(), layer.weight.float(), bias)


def merged(adapter: Path, tokenizer: data.Tokenizer, trained: PeftModel, trust_remote_code: bool) -> PreTrainedModel:
    """A saved adapter folded into its base. The base is read again in fp32, so that small updates survive."""
    base = str(data.base_model(str(adapter)))
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
    task = trained.active_peft_config.task_type
    if task == "SEQ_CLS":
        config.num_labels = 1
    model, _ = _from_pretrained(base, "--model", task, config, trust_remote_code, dtype=torch.float32)
    _fit_to_tokenizer(model, tokenizer, task, knows_its_pad=False)
    _round_as_in_training(model, trained.get_base_model())
    model, _ = _lora.saved_adapter(model, str(adapter), task, Flags(), tokenizer, frozen=True)
    probe = torch.tensor([[3, 4, 5, 6, *tokenizer.unseen_ids]])
    with torch.no_grad():
        expected = model.eval()(input_ids=probe).logits
        _untie_if_adapted(model.get_base_model())
        model = model.merge_and_unload()
        if (model(input_ids=probe).logits - expected).norm() > 1e-3 * expected.norm():
            raise UserError("--merge-lora: the merged model's outputs are not the adapter's.")
    return model


def _round_as_in_training(model: PreTrainedModel, trained: PreTrainedModel) -> None:
    """An adapter on 4-bit weights has learned to go with those, and not with the originals."""
    for name, weight in trained.named_parameters():
        if hasattr(weight, "quant_state"):
            from bitsandbytes.functional import dequantize_4bit

            layer = model.get_submodule(name.removesuffix(".weight").removesuffix(".base_layer"))
            rounded = dequantize_4bit(weight.data, weight.quant_state)
            layer.weight.data.copy_(rounded if isinstance(layer, nn.Linear) else rounded.T)  # GPT-2's is transposed


def _untie_if_adapted(model: PreTrainedModel) -> None:
    """LoRA on the head or on the embeddings changes one of them, and a merge into a shared matrix would change both."""
    head = model.get_output_embeddings()
    layers = (model.get_input_embeddings(), head)
    if head is None or not any(hasattr(layer, "lora_A") or hasattr(layer, "modules_to_save") for layer in layers):
        return
    head = getattr(head, "base_layer", head)
    if type(head) is nn.Linear:
        head.weight = nn.Parameter(head.weight.clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = {}
