"""LoRA: a new adapter or a saved one, on any family's layers."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import transformers
from torch import Tensor, nn

from plainrlhf import console, data
from plainrlhf.console import UserError
from plainrlhf.models._flags import Flags

if TYPE_CHECKING:  # peft takes seconds to import
    from peft import LoraConfig, PeftModel
    from transformers import PreTrainedModel

_Rows = list[int] | dict[str, list[int]] | None  # token ids, for all embedding layers or for each by name

HEAD = re.compile(r"(^|\.)(score|classifier|pre_classifier|pooler|classification_head)\.")
# An embedding counts as untrained if it is this near to another or to their mean, relative to the usual distance from
# that mean. SmolLM2's chat tokens measure 0.03 before they are trained, and 0.14 or more after.
_UNTRAINED = 0.06
_PREFIX = "base_model.model."  # starts each name in an adapter's file
_LANGUAGE_HEAD = re.compile(re.escape(_PREFIX) + r"(lm_head|embed_out)\.")
# When peft saves a whole layer, it writes its wrapper's own state too. The adapter's other tensors repeat what is used.
_WRAPPER_STATE = re.compile(r"\.(original_module|modules_to_save|token_adapter)\.")
# These kinds need peft's own forward pass or a loss of their own, and our passes go straight to the model's layers.
_KINDS_NOT_APPLIED = {
    "alora_invocation_tokens": "an activated LoRA",
    "arrow_config": "an Arrow",
    "monteclora_config": "a MonteCLoRA",
}


def new_adapter(model: PreTrainedModel, task: str, flags: Flags, tokenizer: data.Tokenizer) -> PeftModel:
    import peft

    # The experts of an MoE layer are stacked in one parameter, which peft addresses apart from modules.
    stacked = [name for name, weight in model.named_parameters() if weight.ndim == 3]
    experts = {".".join(name.split(".")[-2:]) for name in stacked if name.endswith(tuple(flags.lora_targets))}
    modules = [target for target in flags.lora_targets if _matches(model, target)]
    for target in flags.lora_targets:
        if target not in modules and not any(name.endswith(target) for name in stacked):
            known = sorted({name.split(".")[-1] for name, layer in model.named_modules() if hasattr(layer, "weight")})
            raise UserError(f"--lora-targets: no layer is called {target}. The layers are: {' '.join(known)}.")
    config = peft.LoraConfig(
        task_type=task,
        r=flags.lora_rank,
        lora_alpha=flags.lora_alpha or 2 * flags.lora_rank,
        target_modules=_adaptable(model, modules if flags.lora_targets else _linear_layers(model)),
        target_parameters=sorted(experts) or None,
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in model.modules()),  # GPT-2 has those
    )
    return _wrapped(model, config, unseen_ids(model, flags, tokenizer))


def saved_config(adapter: str, task: str) -> LoraConfig:
    """The config of a saved adapter, made ready for training as `task`."""
    import peft

    config = peft.PeftConfig.from_pretrained(adapter)
    if not isinstance(config, peft.LoraConfig) or (task == "CAUSAL_LM" and config.task_type == "SEQ_CLS"):
        raise UserError(f"{adapter} is not a LoRA adapter of a language model.")
    for setting, kind in _KINDS_NOT_APPLIED.items():
        if getattr(config, setting, None):
            raise UserError(f"{adapter} is {kind} adapter ({setting}), which these scripts cannot apply.")
    config.task_type = task
    config.inference_mode = False
    return config


def refuse_other_shape(config: LoraConfig, flags: Flags) -> None:
    """A saved adapter keeps its rank, its alpha and its layers, so flags that ask for others are a mistake."""
    has_other_rank = flags.lora_rank not in (0, config.r)
    has_other_alpha = flags.lora_alpha not in (None, config.lora_alpha)
    if has_other_rank or has_other_alpha or flags.lora_targets:
        raise UserError(f"--model is an adapter of rank {config.r}. Drop the --lora- flags.")


def saved_adapter(
    model: PreTrainedModel, adapter: str, config: LoraConfig, unseen_ids: list[int]
) -> tuple[PeftModel, list[str]]:
    """The model with a saved adapter on it, and the names of the tensors in the adapter's file."""
    import peft

    if isinstance(config.target_modules, set | list):
        config.target_modules = _adaptable(model, sorted(config.target_modules))
    saved = _renamed(peft.load_peft_weights(adapter, device="cpu"), model)
    if model.get_output_embeddings() is None:  # a classifier leaves the language model's head behind
        saved = {key: tensor for key, tensor in saved.items() if not _LANGUAGE_HEAD.match(key)}
    embeddings = _load_embeddings(model, saved, config)
    model = _wrapped(model, config, unseen_ids)
    model.has_own_embeddings = bool(embeddings)  # for common.save_model, which gets nothing but this peft model
    _load_tensors(model, adapter, {key: tensor for key, tensor in saved.items() if key not in embeddings})
    return model, list(saved)


def _load_tensors(model: PeftModel, adapter: str, saved: dict[str, Tensor]) -> None:
    """Every saved tensor has to find its place, and every LoRA matrix has to be among them.

    peft renames some tensors as it loads them: it stacks the matrices of an MoE's experts, which transformers 4 kept
    apart. So only its report can tell.
    """
    import peft

    # What the adapter lacks beside its LoRA matrices, such as a new score head, keeps its initial value.
    initial = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    initial = {key: tensor for key, tensor in initial.items() if ".lora_" not in key}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* to a meta parameter")  # there we want only the report
            report = peft.set_peft_model_state_dict(model, initial | saved)
    except RuntimeError as error:
        if console.is_out_of_memory(error):
            raise
        cause = str(error).splitlines()[-1].strip()
        raise UserError(f"{adapter} does not fit its base model: {cause}") from None
    if missing := [key for key in report.missing_keys if ".lora_" in key]:
        raise UserError(f"{adapter} does not fit its base model: {missing[0]} is missing.")
    if lost := [key for key in report.unexpected_keys if not _WRAPPER_STATE.search(key)]:
        raise UserError(
            f"{adapter} has a tensor that would be lost, since the model has no place for it: "
            f"{lost[0]}. Merge the adapter with the tool that made it, and name the merged model."
        )


def _wrapped(model: PreTrainedModel, config: LoraConfig, unseen_ids: list[int]) -> PeftModel:
    """The peft model. Beside the LoRA matrices it trains any score head, and the embeddings of `unseen_ids`."""
    import peft

    config.trainable_token_indices = _token_rows(model, config, unseen_ids)
    if heads := {name.split(".")[0] for name, _ in model.named_parameters() if HEAD.match(name)}:
        config.modules_to_save = sorted(heads.union(config.modules_to_save or []))
    return peft.get_peft_model(model, config)


def _matches(model: nn.Module, target: str) -> dict[str, nn.Module]:
    """The layers that peft takes a target to mean."""
    return {name: layer for name, layer in model.named_modules() if f".{name}".endswith(f".{target}")}


def _is_linear(layer: nn.Module) -> bool:
    if type(layer).__name__ == "Llama4Router":  # it derives from nn.Linear, but gives two tensors
        return False
    return isinstance(layer, nn.Linear | transformers.pytorch_utils.Conv1D)


def _is_adaptable(layer: nn.Module) -> bool:
    return _is_linear(layer) or isinstance(layer, nn.Embedding | nn.Conv1d | nn.Conv2d)


def _adaptable(model: PreTrainedModel, targets: list[str]) -> list[str]:
    """The targets in a form that peft accepts.

    peft refuses a target that also matches something other than a plain layer, as one may in a vision tower. Such a
    target is replaced by the full names of the plain layers that it matches.
    """
    kept: list[str] = []
    for target in targets:
        matches = _matches(model, target)
        plain = [name for name, layer in matches.items() if _is_adaptable(layer)]
        if len(plain) == len(matches):
            kept.append(target)
        elif plain:
            kept += plain
        else:
            block = next(iter(matches.values()))
            inside = [name for name, layer in block.named_children() if _is_adaptable(layer)]
            known = " ".join(inside or _linear_layers(model))
            raise UserError(f"--lora-targets: {target} is no linear layer. Name some of: {known}.")
    return kept


def _linear_layers(model: PreTrainedModel) -> list[str]:
    """The names that the linear layers have within a block. No head is among them."""
    head = model.get_output_embeddings()
    layers = [name for name, layer in model.named_modules() if _is_linear(layer) and layer is not head]
    return sorted({re.sub(r".*\.\d+\.", "", name) for name in layers if not HEAD.search(f"{name}.")})


def _renamed(saved: dict[str, Tensor], model: PreTrainedModel) -> dict[str, Tensor]:
    """The tensors under this model's names. A multimodal family has classes with and without `language_model` in them.

    An adapter of ours may hold each tensor under both names, which become one here.
    """
    short = f"{_PREFIX}model."
    long = f"{short}language_model."
    if not hasattr(model.base_model, "language_model"):
        return {key.replace(long, short): tensor for key, tensor in saved.items()}
    if any(".language_model." in key for key in saved):
        twins = {key.replace(long, short) for key in saved if key.startswith(long)}
        return {key: tensor for key, tensor in saved.items() if key not in twins}
    return {key.replace(short, long): tensor for key, tensor in saved.items()}


def _embedding_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The input embeddings and, in a language model, the output head, by their names."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return {name: layer for name, layer in model.named_modules() if layer in layers}


def _load_embeddings(model: PreTrainedModel, saved: dict[str, Tensor], config: LoraConfig) -> set[str]:
    """Copy into the base any whole embedding matrix or head that the adapter brings, and give those tensors' names."""
    copied = set()
    for name in _embedding_layers(model):
        for wrapper in ("", ".base_layer", ".token_adapter.base_layer"):  # the ways in which peft wraps a layer
            key = f"{_PREFIX}{name}{wrapper}.weight"
            if key not in saved:
                continue
            if len(saved[key]) != len(model.get_submodule(name).weight):  # it is padded to another size
                model.resize_token_embeddings(len(saved[key]), mean_resizing=False)
            # peft gives each of `modules_to_save` a copy. The base's own layer may be tied, so it has to stay as it is.
            if name not in _named_by(model, config.modules_to_save):
                model.get_submodule(name).weight.data.copy_(saved[key])
                copied.add(key)
    return copied


def _named_by(model: PreTrainedModel, targets: Iterable[str] | None) -> set[str]:
    """The full names of the layers that a list of targets matches."""
    if isinstance(targets, str):  # a regular expression
        return set()
    return {name for target in targets or [] for name in _matches(model, target)}


def unseen_ids(model: PreTrainedModel, flags: Flags, tokenizer: data.Tokenizer) -> list[int]:
    """The added tokens that this run uses and the model was never trained on. LoRA alone cannot teach those.

    Their embeddings give them away, since they are almost equal to each other or to the mean of all embeddings.
    """
    if flags.lora_token_ids is not None:
        return flags.lora_token_ids
    in_chats = tokenizer.added_ids_in(tokenizer.template.sample) if tokenizer.format == "chat" else []
    used = torch.tensor(sorted({*tokenizer.added_ids_in_data, *in_chats}), dtype=torch.long)
    if model.device.type == "meta" or not len(used):
        return tokenizer.unseen_ids
    rows = model.get_input_embeddings().weight.detach().cpu().float()
    from_mean = torch.cdist(rows.mean(0, keepdim=True), rows)[0]
    from_nearest = torch.cdist(rows[used], rows).topk(2, largest=False).values[:, 1]
    is_untrained = torch.minimum(from_nearest, from_mean[used]) < _UNTRAINED * from_mean.median()
    return sorted({*tokenizer.unseen_ids, *used[is_untrained].tolist()})


def trained_rows(adapter: Path) -> list[int]:
    """The tokens whose embedding rows a saved adapter trains."""
    return _as_list(json.loads((adapter / "adapter_config.json").read_bytes()).get("trainable_token_indices"))


def _as_list(rows: _Rows) -> list[int]:
    if isinstance(rows, dict):  # every layer has the same rows
        return next(iter(rows.values()))
    return rows or []


def _token_rows(model: PreTrainedModel, config: LoraConfig, unseen_ids: list[int]) -> _Rows:
    """The embedding rows that an adapter trains, in the layers that it does not reach as a whole."""
    layers = _embedding_layers(model)
    if _named_by(model, config.target_modules) & layers.keys():  # peft trains no single rows beside LoRA there
        unseen_ids = []
    rows = _as_list(config.trainable_token_indices) or unseen_ids
    if not set(unseen_ids) <= set(rows):
        raise UserError("This run needs tokens that the adapter cannot take on. Start from `plainrlhf merge`'s model.")
    others = [name for name in layers if name not in _named_by(model, config.modules_to_save)]
    if not (rows and others):
        return None
    is_one_matrix = len({layer.weight for layer in layers.values()}) == 1
    if is_one_matrix:  # peft trains the rows of tied layers together, unless it has given one layer its own copy
        return rows if len(others) == len(layers) else None
    return dict.fromkeys(others, rows)
