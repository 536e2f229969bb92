"""Loading a transformers model from the Hub or a folder, with LoRA, in the right dtype and without dropout."""

from __future__ import annotations

import dataclasses
import errno
import functools
import importlib.util
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import transformers
from torch import nn

from plainrlhf import console, data, parallel
from plainrlhf.console import UserError
from plainrlhf.models import _families, _lora, _origin, _stored_tensors, _tuning, _weight_files
from plainrlhf.models._flags import Flags
from plainrlhf.models._origin import Origin
from plainrlhf.models._stored_tensors import Stored
from plainrlhf.parallel import Workers

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

Task = Literal["CAUSAL_LM", "SEQ_CLS"]  # peft's names for a language model and a classifier


@dataclasses.dataclass(frozen=True)
class Request:
    """Which model to load, and what for."""

    name: str
    flag: str  # that names the model, for messages
    task: Task
    use: Literal["saved", "trained", "frozen"]  # a run saves --model, and only trains a critic
    on_meta: bool = False  # build the model on the meta device, where it has shapes and no weights

    @property
    def label(self) -> str:
        return f"{self.flag} {self.name}"

    @property
    def is_frozen(self) -> bool:
        return self.use == "frozen"


class Loaded(NamedTuple):
    hf: PreTrainedModel
    origin: Origin


class Reloadable(NamedTuple):
    """A loaded model, and a way to load it again on the meta device."""

    hf: PreTrainedModel
    origin: Origin
    load_on_meta: Callable[[], Reloadable]


class Base(NamedTuple):
    """A full model, before any adapter is put on it."""

    model: PreTrainedModel
    missing: set[str]  # the weights of a new score head, which the model's files lack
    whole_config: dict[str, Any] | None  # the content of config.json, if only a part of the model was loaded


def load(request: Request, flags: Flags, tokenizer: data.Tokenizer, workers: Workers) -> Reloadable:
    """Load a full model, or an adapter with its base. A model to train gets a new adapter if the flags ask for one."""
    if Path(request.name).is_dir():  # an adapter must find its base from any folder
        request = dataclasses.replace(request, name=str(Path(request.name).resolve()))
    adapters_base = data.base_model(request.name)
    base_name = adapters_base or request.name
    if adapters_base and _origin.has_4bit_base(request.name):
        flags = dataclasses.replace(flags, load_in_4bit=True)
    uses_lora = bool(adapters_base) or (flags.lora_rank > 0 and not request.is_frozen)
    base_stays_frozen = uses_lora or request.is_frozen

    # 1. Check the flags against the config.
    if request.use == "saved" and not uses_lora:
        _refuse_lora_flags(flags)
    config = transformers.AutoConfig.from_pretrained(base_name, trust_remote_code=flags.trust_remote_code)
    is_merged = request.use == "saved" and flags.merge_lora
    _families.check_quantized(config, request.label, base_stays_frozen, workers.flags.fsdp or is_merged)
    options = _dtype_options(config, flags, workers, base_stays_frozen)
    is_4bit = "quantization_config" in options

    # 2. Load the base, and note where it came from.
    base = load_base(request, base_name, config, flags.trust_remote_code, options)
    _families.name_missing_kernels(base.model, workers.device)
    origin = Origin(is_4bit=is_4bit)
    if not request.on_meta:
        _families.warn_of_limits(base.model, config, is_saved=request.use == "saved", is_4bit=is_4bit)
        if request.use == "saved":
            origin = origin_of(base, base_name, is_4bit, is_saved_in_full=not uses_lora)
    _families.point_to_trunk(base.model)
    _start_new_head(base, workers)
    keeps_its_pad = request.is_frozen and not adapters_base and not tokenizer.format
    fit_to_tokenizer(base.model, tokenizer, request.task, keeps_its_pad)

    # 3. Add the adapter.
    model = base.model
    if adapters_base:
        model = with_saved_adapter(base, request, flags, tokenizer)
    elif uses_lora:
        model = _lora.new_adapter(model, request.task, flags, tokenizer)
    elif request.is_frozen:
        _refuse_untrained_head(base.missing, request)

    # 4. Prepare it for computing.
    if request.is_frozen:
        model.requires_grad_(False)
    _tuning.tune_modules(model)
    _cast_weights(model, options["dtype"], flags, workers)
    recomputes = flags.gradient_checkpointing and not request.is_frozen
    if recomputes:
        model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
    model.train(recomputes)  # checkpointing only acts in training mode
    on_meta = dataclasses.replace(request, on_meta=True)
    return Reloadable(model, origin, functools.partial(load, on_meta, flags, tokenizer, workers))


def _refuse_lora_flags(flags: Flags) -> None:
    for option in ("lora_targets", "lora_alpha", "merge_lora", "adapter_only", "load_in_4bit"):
        if getattr(flags, option):
            raise UserError(f"{console.flag_name(option)} needs --lora-rank.")


def _refuse_untrained_head(missing: set[str], request: Request) -> None:
    if missing:
        raise UserError(f"{request.label} has an untrained head ({min(missing)} is missing). Train it with reward.py.")


# The base


def load_base(request: Request, name: str, config: PretrainedConfig, trusted: bool, options: dict[str, Any]) -> Base:
    """Load the full model `name`. Its files may lack nothing but a score head. `options` go to `from_pretrained`."""
    stored = Stored.of(name, config)
    if request.task == "CAUSAL_LM":
        _check_language_model(config, stored, request.label)
    else:
        _set_labels(config, stored, request)

    if request.on_meta:
        model = _on_meta_device(request.task, config, trusted, options["dtype"])
        head = {key for key, _ in model.named_parameters() if _lora.HEAD.search(key)}
        missing = set() if stored.has_score_head else head
    else:
        flag = request.flag if name == request.name else f"{request.label}: its base"
        model, missing = from_pretrained(name, flag, request.task, config, trusted, **options)
    for key in sorted(missing):
        if not _lora.HEAD.search(key):
            raise UserError(f"{request.label} lacks weights that this script needs, such as {key}. Name another model.")
    stored.refuse_head_of_another_name(model, request.label)
    _families.check_score_head(model, request.label)

    whole_config = None
    if type(model.config) is not type(config):
        whole_config = json.loads(Path(transformers.utils.cached_file(name, "config.json")).read_bytes())
    return Base(model, missing, whole_config)


def origin_of(base: Base, name: str, is_4bit: bool, is_saved_in_full: bool) -> Origin:
    """The origin of a base that has just been loaded from `name`."""
    origin = Origin(_weight_files.checksums(name), is_4bit, base.whole_config)
    if not (is_saved_in_full and base.model.can_generate()):
        return origin
    stored_names = list(_weight_files.shapes(name))
    carried = {}
    if unused := _stored_tensors.names_to_carry_over(base.model, stored_names):
        stored = _weight_files.tensors(name)
        carried = {key: stored[key] for key in unused}
    return dataclasses.replace(origin, stored_names=stored_names, carried=carried)


def _check_language_model(config: PretrainedConfig, stored: Stored, label: str) -> None:
    if stored.is_classifier:
        raise UserError(f"{label} is a classifier. This needs a language model.")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "auto_map"):
        raise UserError(f"{label}: transformers cannot load a {config.model_type} as a language model for text.")


def _set_labels(config: PretrainedConfig, stored: Stored, request: Request) -> None:
    """Give the config as many labels as the stored head has, or one for a new head."""
    if stored.scores_tokens:
        raise UserError(
            f"{request.label} scores each token, and a reward model scores a whole text. Name a sequence classifier."
        )
    labels = 1
    if stored.has_score_head:
        labels = stored.labels or config.num_labels
    if labels != 1 and not request.is_frozen:
        raise UserError(f"{request.label} has {labels} labels. Name a language model or a one-label classifier.")
    if labels != config.num_labels:  # setting the number drops the labels' names
        config.num_labels = labels


def _class_for(task: Task, config: PretrainedConfig) -> type[PreTrainedModel]:
    return transformers.AutoModelForCausalLM if task == "CAUSAL_LM" else _families.classifier_class(config)


def _on_meta_device(task: Task, config: PretrainedConfig, trusted: bool, dtype: object) -> PreTrainedModel:
    kind = _class_for(task, config)
    with torch.device("meta"):
        model = kind(config) if hasattr(kind, "is_our_class") else kind.from_config(config, trust_remote_code=trusted)
    if isinstance(dtype, torch.dtype):
        model.to(dtype)
    return model


def from_pretrained(
    name: str, flag: str, task: Task, config: PretrainedConfig, trusted: bool, **options: object
) -> tuple[PreTrainedModel, set[str]]:
    """The model, and the names of the weights that its files lack."""
    # For a model with .bin weights alone, transformers would send its id to a service that converts it.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:
        # With `use_kernels`, transformers would fetch code from the Hub and run it.
        model, report = _class_for(task, config).from_pretrained(
            name, config=config, trust_remote_code=trusted, output_loading_info=True, use_kernels=False, **options
        )
    except Exception as error:  # the Hub client, safetensors and transformers each raise their own kinds
        if console.is_out_of_memory(error):
            raise
        if os.strerror(errno.ENOMEM) in str(error):  # a file could not be mapped
            raise MemoryError(str(error)) from None
        if "trust_remote_code" in str(error):
            raise UserError(f"{flag} {name} brings its own code. Add --trust-remote-code if you trust it.") from None
        raise UserError(f"{flag} {name}: cannot load the weights ({console.first_line(error)}).") from None
    _stored_tensors.refuse_unexpected(model, report["unexpected_keys"], f"{flag} {name}")
    return model, set(report["missing_keys"])


def _start_new_head(base: Base, workers: Workers) -> None:
    """Draw a new score head's last layer at the scale that Huang et al. 2024 (arXiv 2403.17031) give it."""
    for key in sorted(base.missing):
        if not key.endswith(("score.weight", "classifier.weight", "out_proj.weight")):
            continue
        weight = base.model.get_parameter(key)
        outputs, inputs = weight.shape
        if outputs == 1:
            if workers.flags.fsdp:  # the model is still in the dtype of its files
                weight.data = weight.data.float()
            nn.init.normal_(weight, std=(inputs + 1) ** -0.5)


def fit_to_tokenizer(model: PreTrainedModel, tokenizer: data.Tokenizer, task: Task, keeps_its_pad: bool) -> None:
    """Give the model embeddings for added tokens, and the tokenizer's stop ids or, for a classifier, its pad id."""
    if tokenizer.size > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(tokenizer.size, mean_resizing=model.device.type != "meta")
    if task == "SEQ_CLS":
        if not keeps_its_pad:
            # The score is read at the last token that is no pad. Without a pad token, trainers pad with the EOS token.
            pad_id = tokenizer.hf.pad_token_id
            model.config.get_text_config().pad_token_id = tokenizer.hf.eos_token_id if pad_id is None else pad_id
        return
    generation = model.generation_config
    generation.eos_token_id = tokenizer.stop_ids
    try:
        generation.validate(strict=True)
    except ValueError:  # transformers loads sampling settings without do_sample, but refuses to save them
        generation.do_sample = True


def with_saved_adapter(base: Base, request: Request, flags: Flags, tokenizer: data.Tokenizer) -> PreTrainedModel:
    """Put the adapter that `request` names on its base."""
    _origin.check_base(request.name)
    config = _lora.saved_config(request.name, request.task)
    if request.use == "saved":
        _lora.refuse_other_shape(config, flags)
    unseen_ids = [] if request.is_frozen else _lora.unseen_ids(base.model, flags, tokenizer)
    model, brought = _lora.saved_adapter(base.model, request.name, config, unseen_ids)
    if request.is_frozen:
        missing = {key for key in base.missing if not any(name.endswith(key) for name in brought)}
        _refuse_untrained_head(missing, request)
    return model


# Dtypes


def _dtype_options(config: PretrainedConfig, flags: Flags, workers: Workers, stays_frozen: bool) -> dict[str, Any]:
    """Trained weights are fp32, so that small updates survive. Frozen ones may stay in the compute dtype."""
    stored = config.dtype or config.get_text_config().dtype
    options: dict[str, Any] = {"dtype": torch.float32}
    if workers.flags.fsdp:  # in their own dtype, weights stay mapped from the file until each layer is sharded
        options["dtype"] = "auto"
    elif stays_frozen and (stored == workers.compute_dtype or _is_other_16bit_type(stored, flags, workers)):
        options["dtype"] = stored
    if flags.load_in_4bit and stays_frozen and not getattr(config, "quantization_config", None):
        if workers.flags.fsdp:
            raise UserError("--load-in-4bit, or an adapter that was trained with it, does not combine with --fsdp.")
        options |= four_bits(workers.compute_dtype, workers.device)
    return options


def _is_other_16bit_type(stored: object, flags: Flags, workers: Workers) -> bool:
    """True if the weights are stored in one 16-bit type and computed in the other, as on a GPU without bf16."""
    return {stored, workers.compute_dtype} == {torch.bfloat16, torch.float16} and not flags.load_in_4bit


def _cast_weights(model: PreTrainedModel, loaded_in: object, flags: Flags, workers: Workers) -> None:
    """Cast trained weights to fp32, unless FSDP will, and frozen ones out of a 16-bit type that is not computed in."""
    if not workers.flags.fsdp:
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()
    if _is_other_16bit_type(loaded_in, flags, workers):
        # The linear layers go first and one by one, so that the host never holds the whole model in fp32.
        parallel.cast_frozen_layers(model, workers.compute_dtype)
        for weight in model.parameters():
            if weight.dtype == loaded_in:
                weight.data = weight.data.float()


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
