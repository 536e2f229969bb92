"""Weights in: a transformers model from the Hub or a folder, with LoRA, in the right dtype and without dropout."""

from __future__ import annotations

import importlib.util
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import nn

import console
import data
from console import UserError, Whole
from parallel import Workers

_HEAD = re.compile(r"(^|\.)(score|classifier|pre_classifier|pooler|classification_head)\.")


@dataclass
class Flags:
    """The model, and which of its weights are trained."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hub id or a folder: a full model, or a LoRA adapter to train further."""
    chat_template: str | None = None
    """A Jinja file, or another model whose template to use. Tokens that it needs are added."""
    lora_rank: Whole = 0
    """Train a LoRA adapter of this rank instead of all weights."""
    lora_targets: list[str] = field(default_factory=list)
    """The layers to adapt, as in: q_proj v_proj. All linear layers by default."""
    merge_lora: bool = False
    """Save the merged model instead of the adapter."""
    load_in_4bit: bool = False
    """QLoRA: keep the frozen weights in 4 bits. Needs bitsandbytes."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass: less memory, about a third more time."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model."""


def load(
    name: str,
    flag: str,
    task: Literal["CAUSAL_LM", "SEQ_CLS"],
    flags: Flags,
    tokenizer: data.Tokenizer,
    workers: Workers,
    frozen: bool = False,
) -> Any:
    """Load `name` as a language model or as a classifier. `flag` is for messages."""
    name = str(Path(name).resolve()) if Path(name).is_dir() else name  # an adapter must find its base from anywhere
    base = data.base_model(name)
    uses_lora = bool(base or (flags.lora_rank and not frozen))
    for option in ("lora_targets", "merge_lora", "load_in_4bit"):
        if getattr(flags, option) and not uses_lora and flag == "--model":
            raise UserError(f"{console.flag_name(option)} needs --lora-rank.")
    config = transformers.AutoConfig.from_pretrained(base or name, trust_remote_code=flags.trust_remote_code)
    is_classifier = any("SequenceClassification" in each for each in config.architectures or [])
    if task == "CAUSAL_LM" and is_classifier:
        raise UserError(f"{flag} {name} is a classifier. This needs a language model.")
    if task == "SEQ_CLS" and not is_classifier:
        config.num_labels = 1
    if task == "SEQ_CLS" and config.num_labels != 1 and not frozen:
        raise UserError(
            f"{flag} {name} has {config.num_labels} labels. Name a language model or a one-label classifier."
        )

    # Trained weights are fp32, so that small updates survive. Frozen ones stay as stored if that is the compute dtype.
    keep_dtype = (frozen or uses_lora) and config.dtype == workers.compute_dtype
    options: dict[str, Any] = {"dtype": workers.compute_dtype if keep_dtype else torch.float32}
    if workers.flags.fsdp:  # as stored, they stay mapped from the file until each layer is cast and sharded
        options["dtype"] = "auto"
    if flags.load_in_4bit and (frozen or uses_lora):
        options |= _four_bit_options(workers)
    model, missing = _from_pretrained(base or name, flag, task, config, flags.trust_remote_code, **options)
    if trunk := sorted(key for key in missing if not _HEAD.search(key)):
        raise UserError(f"{flag} {name} lacks weights that this script needs, such as {trunk[0]}. Name another model.")
    for key in sorted(missing):
        if (
            key.endswith(("score.weight", "classifier.weight", "out_proj.weight"))
            and len(model.get_parameter(key)) == 1
        ):
            weight = model.get_parameter(key)
            weight.data = weight.data.float() if workers.flags.fsdp else weight.data
            nn.init.normal_(weight, std=(weight.shape[1] + 1) ** -0.5)
    _fit_to_tokenizer(model, tokenizer, task)
    if uses_lora:
        model, loaded = _add_adapter(model, name if base else None, task, flags, tokenizer, frozen)
        missing = {key for key in missing if not any(saved.endswith(key) for saved in loaded)}
    if frozen and missing:
        raise UserError(f"{flag} {name} has an untrained head ({min(missing)} is missing). Train it with reward.py.")

    if frozen:
        model.requires_grad_(False)
    model.awaits_sharding = workers.flags.fsdp
    for weight in model.parameters():
        if weight.requires_grad and not workers.flags.fsdp:
            weight.data = weight.data.float()
    _tune_modules(model)
    if flags.gradient_checkpointing and not frozen:
        model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
    return model.train(flags.gradient_checkpointing and not frozen)  # checkpointing only acts in training mode


def _from_pretrained(
    name: str, flag: str, task: str, config: Any, trusted: bool, **options: Any
) -> tuple[Any, set[str]]:
    auto = transformers.AutoModelForCausalLM if task == "CAUSAL_LM" else transformers.AutoModelForSequenceClassification
    try:
        model, report = auto.from_pretrained(
            name, config=config, trust_remote_code=trusted, output_loading_info=True, **options
        )
    except Exception as error:  # the Hub client, safetensors and transformers each raise their own kinds
        if "memory" in str(error):
            raise
        if "trust_remote_code" in str(error):
            raise UserError(f"{flag} {name} brings its own code. Add --trust-remote-code if you trust it.") from None
        raise UserError(f"{flag} {name}: cannot load the weights ({console.first_line(error)}).") from None
    return model, set(report["missing_keys"])


def _four_bit_options(workers: Workers) -> dict[str, Any]:
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError("--load-in-4bit needs bitsandbytes: pip install bitsandbytes")
    if workers.flags.fsdp:
        raise UserError("--load-in-4bit and --fsdp do not combine. Drop one.")
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=workers.compute_dtype,
        llm_int8_skip_modules=["lm_head", "embed_out", "score", "classifier", "pre_classifier", "pooler"],
    )
    return {"quantization_config": quantization, "device_map": {"": workers.device}}


def _fit_to_tokenizer(model: Any, tokenizer: data.Tokenizer, task: str) -> None:
    if len(tokenizer.hf) > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(len(tokenizer.hf))
    if task == "SEQ_CLS":
        if tokenizer.format and tokenizer.hf.pad_token_id is not None:
            model.config.get_text_config().pad_token_id = tokenizer.hf.pad_token_id
        return
    generation = model.generation_config
    generation.eos_token_id = tokenizer.stop_ids
    try:
        generation.validate(strict=True)
    except ValueError:  # sampling settings without do_sample: transformers loads those, but refuses to save them
        generation.do_sample = True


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


def _add_adapter(
    model: Any, adapter: str | None, task: str, flags: Flags, tokenizer: data.Tokenizer, frozen: bool
) -> tuple[Any, list[str]]:
    """Wrap the model in a new adapter, or in a saved one. Also gives the names of the weights that came with it."""
    import peft

    saved = peft.load_peft_weights(adapter, device="cpu") if adapter else {}
    if adapter:
        config: Any = peft.PeftConfig.from_pretrained(adapter)
        if not isinstance(config, peft.LoraConfig) or (task == "CAUSAL_LM" and config.task_type == "SEQ_CLS"):
            raise UserError(f"{adapter} is not a LoRA adapter of a language model.")
        is_main_model = not frozen and adapter in (flags.model, str(Path(flags.model).resolve()))
        if is_main_model and (flags.lora_rank not in (0, config.r) or flags.lora_targets):
            raise UserError(f"--model is an adapter of rank {config.r}. Drop --lora-rank and --lora-targets.")
        config.task_type, config.inference_mode = task, False
    else:
        # The experts of an MoE layer are stacked in one parameter, which peft addresses apart from modules.
        stacked = [name for name, weight in model.named_parameters() if weight.ndim == 3]
        experts = sorted(
            {".".join(name.split(".")[-2:]) for name in stacked if name.endswith(tuple(flags.lora_targets))}
        )
        layers = [name for name, _ in model.named_modules()]
        modules = [t for t in flags.lora_targets if any(f".{name}".endswith(f".{t}") for name in layers)]
        if unknown := [t for t in flags.lora_targets if t not in modules and not any(n.endswith(t) for n in stacked)]:
            known = sorted({name.split(".")[-1] for name, layer in model.named_modules() if hasattr(layer, "weight")})
            raise UserError(f"--lora-targets: no layer is called {unknown[0]}. The layers are: {' '.join(known)}.")
        config = peft.LoraConfig(
            task_type=task,
            r=flags.lora_rank,
            lora_alpha=2 * flags.lora_rank,
            target_modules=modules if flags.lora_targets else _linear_layers(model),
            target_parameters=experts or None,
            fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in model.modules()),
        )
    config.trainable_token_indices = _token_rows(
        model, config.trainable_token_indices, [] if frozen else tokenizer.unseen_ids
    )
    if heads := {name.split(".")[0] for name, _ in model.named_parameters() if _HEAD.match(name)}:
        config.modules_to_save = sorted({*(config.modules_to_save or []), *heads})
    model = peft.get_peft_model(model, config)
    if saved:  # what the adapter does not have, such as a new score head, keeps its start
        fresh = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        if absent := [key for key in fresh if "lora_" in key and key not in saved and "experts" not in key]:
            raise UserError(f"{adapter} does not fit its base model: {absent[0]} is missing.")
        peft.set_peft_model_state_dict(model, fresh | saved)
    return model, list(saved)


def _linear_layers(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    linear = (nn.Linear, transformers.pytorch_utils.Conv1D)
    layers = [name for name, layer in model.named_modules() if isinstance(layer, linear) and layer is not head]
    return sorted({re.sub(r".*\.\d+\.", "", name) for name in layers if not _HEAD.search(f"{name}.")})


def _token_rows(model: Any, earlier: Any, unseen_ids: list[int]) -> Any:
    """The embedding rows that an adapter trains: LoRA alone cannot teach tokens that the model never saw."""
    rows = next(iter(earlier.values())) if isinstance(earlier, dict) else earlier or unseen_ids
    if not set(unseen_ids) <= set(rows):
        raise UserError("--chat-template needs tokens that this adapter cannot take on. Start from the merged model.")
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if layers[1] is None or layers[1].weight is layers[0].weight:  # peft follows a tie by itself
        return rows or None
    return {name: rows for name, layer in model.named_modules() if rows and layer in layers} or None


def merged(adapter: Path, tokenizer: data.Tokenizer, trained: Any, trust_remote_code: bool) -> Any:
    """A saved adapter folded into its base. The base is read again in fp32, so that small updates survive."""
    import peft

    base = str(data.base_model(str(adapter)))
    stored = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
    task = trained.active_peft_config.task_type
    if task == "SEQ_CLS":
        stored.num_labels = 1
    model = _from_pretrained(base, "--model", task, stored, trust_remote_code, dtype=torch.float32)[0]
    _fit_to_tokenizer(model, tokenizer, task)
    return peft.PeftModel.from_pretrained(model, str(adapter), torch_device="cpu").merge_and_unload()
