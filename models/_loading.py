"""Weights in: a transformers model from the Hub or a folder, with LoRA, in the right dtype and without dropout."""

from __future__ import annotations

import importlib.util
import os
import re
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import nn

import console
import data
from console import UserError
from models import _families, _lora
from models._flags import Flags
from parallel import Workers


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
    for option in ("lora_targets", "lora_alpha", "merge_lora", "load_in_4bit"):
        if getattr(flags, option) and not uses_lora and flag == "--model":
            raise UserError(f"{console.flag_name(option)} needs --lora-rank.")
    config = transformers.AutoConfig.from_pretrained(base or name, trust_remote_code=flags.trust_remote_code)
    _families.check_quantized(config, f"{flag} {name}", flags, frozen or uses_lora, workers.flags.fsdp)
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
    keep_dtype = (frozen or uses_lora) and (config.dtype or config.get_text_config().dtype) == workers.compute_dtype
    options: dict[str, Any] = {"dtype": workers.compute_dtype if keep_dtype else torch.float32}
    if workers.flags.fsdp:  # as stored, they stay mapped from the file until each layer is cast and sharded
        options["dtype"] = "auto"
    if flags.load_in_4bit and (frozen or uses_lora) and not getattr(config, "quantization_config", None):
        options |= _four_bit_options(workers)
    model, missing = _from_pretrained(base or name, flag, task, config, flags.trust_remote_code, **options)
    if trunk := sorted(key for key in missing if not _lora.HEAD.search(key)):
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
    _families.adapt(model, config, says_limits=flag == "--model", four_bits="quantization_config" in options)
    if uses_lora:
        model, loaded = _lora.add_adapter(model, name if base else None, task, flags, tokenizer, frozen)
        missing = {key for key in missing if not any(saved.endswith(key) for saved in loaded)}
    if frozen and missing:
        raise UserError(f"{flag} {name} has an untrained head ({min(missing)} is missing). Train it with reward.py.")

    if workers.is_main:
        workers.inputs[flag] = str([_fingerprint(each) for each in (base, name) if each])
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


def _fingerprint(name: str) -> list[int]:
    """Of the weights' files, which have just been read and so are at hand."""
    config = "adapter_config.json" if data.base_model(name) else "config.json"
    folder = Path(transformers.utils.cached_file(name, config)).parent
    files = sorted(folder.glob("*model*.safetensors")) or sorted(folder.glob("*model*.bin"))
    return [console.checksum(path) for path in files]


def _from_pretrained(
    name: str, flag: str, task: str, config: Any, trusted: bool, **options: Any
) -> tuple[Any, set[str]]:
    auto = transformers.AutoModelForCausalLM if task == "CAUSAL_LM" else _families.classifier_class(config)
    # For a model with .bin weights alone, transformers would send its id to a service that converts it.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:
        model, report = auto.from_pretrained(
            name, config=config, trust_remote_code=trusted, output_loading_info=True, **options
        )
    except Exception as error:  # the Hub client, safetensors and transformers each raise their own kinds
        if console.is_out_of_memory(error):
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


def merged(adapter: Path, tokenizer: data.Tokenizer, trained: Any, trust_remote_code: bool) -> Any:
    """A saved adapter folded into its base. The base is read again in fp32, so that small updates survive."""
    base = str(data.base_model(str(adapter)))
    stored = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
    task = trained.active_peft_config.task_type
    if task == "SEQ_CLS":
        stored.num_labels = 1
    model = _from_pretrained(base, "--model", task, stored, trust_remote_code, dtype=torch.float32)[0]
    _fit_to_tokenizer(model, tokenizer, task)
    model = _lora.add_adapter(model, str(adapter), task, Flags(), tokenizer, frozen=True)[0].eval()
    probe = torch.tensor([[3, 4, 5, 6, *tokenizer.unseen_ids]])
    with torch.no_grad():
        expected = model(input_ids=probe).logits
        _untie_if_adapted(model.get_base_model())
        model = model.merge_and_unload()
        if (model(input_ids=probe).logits - expected).norm() > 1e-3 * expected.norm():
            raise UserError("--merge-lora: the merged model's outputs are not the adapter's.")
    return model


def _untie_if_adapted(model: Any) -> None:
    """LoRA on the head or on the embeddings changes one of them, and a merge into a shared matrix would change both."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if layers[1] is not None and any(hasattr(layer, "lora_A") or hasattr(layer, "modules_to_save") for layer in layers):
        head = getattr(layers[1], "base_layer", layers[1])
        if type(head) is nn.Linear:
            head.weight = nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}
