"""LoRA: a new adapter or a saved one, on any family's layers."""

import re
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

import data
from console import UserError
from models._flags import Flags

HEAD = re.compile(r"(^|\.)(score|classifier|pre_classifier|pooler|classification_head)\.")


def add_adapter(
    model: Any, adapter: str | None, task: str, flags: Flags, tokenizer: data.Tokenizer, frozen: bool
) -> tuple[Any, list[str]]:
    """Wrap the model in a new adapter, or in a saved one. Also gives the names of the weights that came with it."""
    import peft

    saved = peft.load_peft_weights(adapter, device="cpu") if adapter else {}
    has_own_embeddings = False
    if adapter:
        config: Any = peft.PeftConfig.from_pretrained(adapter)
        if not isinstance(config, peft.LoraConfig) or (task == "CAUSAL_LM" and config.task_type == "SEQ_CLS"):
            raise UserError(f"{adapter} is not a LoRA adapter of a language model.")
        is_main_model = not frozen and adapter in (flags.model, str(Path(flags.model).resolve()))
        if is_main_model and (
            flags.lora_rank not in (0, config.r)
            or flags.lora_targets
            or flags.lora_alpha not in (None, config.lora_alpha)
        ):
            raise UserError(f"--model is an adapter of rank {config.r}. Drop the --lora- flags.")
        config.task_type, config.inference_mode = task, False
        saved = _renamed(saved, model)
        has_own_embeddings = _load_embeddings(model, saved)
        if isinstance(config.target_modules, set | list):
            config.target_modules = _adaptable(model, sorted(config.target_modules))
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
            lora_alpha=flags.lora_alpha or 2 * flags.lora_rank,
            target_modules=_adaptable(model, modules if flags.lora_targets else _linear_layers(model)),
            target_parameters=experts or None,
            fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in model.modules()),
        )
    unseen_ids = [] if frozen or _adapts_embeddings(model, config) else tokenizer.unseen_ids
    config.trainable_token_indices = _token_rows(model, config.trainable_token_indices, unseen_ids)
    if heads := {name.split(".")[0] for name, _ in model.named_parameters() if HEAD.match(name)}:
        config.modules_to_save = sorted({*(config.modules_to_save or []), *heads})
    model = peft.get_peft_model(model, config)
    model.has_own_embeddings = has_own_embeddings  # which then have to be saved with it
    if saved:  # what the adapter does not have, such as a new score head, keeps its start
        fresh = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        if absent := [key for key in fresh if "lora_" in key and key not in saved and "experts" not in key]:
            raise UserError(f"{adapter} does not fit its base model: {absent[0]} is missing.")
        peft.set_peft_model_state_dict(model, fresh | saved)
    return model, list(saved)


def _adaptable(model: Any, targets: list[str]) -> list[str]:
    """peft matches by a name's end, and refuses a match that is no plain layer, such as one in a vision tower."""
    kinds = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, transformers.pytorch_utils.Conv1D)
    kept: list[str] = []
    for target in targets:
        matches = {name: layer for name, layer in model.named_modules() if f".{name}".endswith(f".{target}")}
        plain = [name for name, layer in matches.items() if isinstance(layer, kinds)]
        if matches and not plain:
            inside = [name for name, layer in next(iter(matches.values())).named_children() if isinstance(layer, kinds)]
            known = " ".join(inside or _linear_layers(model))
            raise UserError(f"--lora-targets: {target} is no linear layer. Name some of: {known}.")
        kept += [target] if len(plain) == len(matches) else plain
    return kept


def _renamed(saved: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """A multimodal model's classes differ in whether their layers stand under `language_model`."""
    if not hasattr(model.base_model, "language_model"):
        return {key.replace(".model.language_model.", ".model."): value for key, value in saved.items()}
    if any(".language_model." in key for key in saved):
        return saved
    return {
        key.replace("base_model.model.model.", "base_model.model.model.language_model."): value
        for key, value in saved.items()
    }


def _load_embeddings(model: Any, saved: dict[str, Tensor]) -> bool:
    """Did the adapter bring whole embeddings or a whole head? They may be padded to another size than the base's."""
    names = {layer: name for name, layer in model.named_modules()}
    has_brought = False
    for get_layer in (model.get_input_embeddings, model.get_output_embeddings):
        name = names.get(get_layer())
        for inner in ("", ".base_layer", ".token_adapter.base_layer"):  # as peft wraps the layer
            if (weight := saved.get(f"base_model.model.{name}{inner}.weight")) is not None:
                if len(weight) != len(get_layer().weight):
                    model.resize_token_embeddings(len(weight), mean_resizing=False)
                    names = {layer: name for name, layer in model.named_modules()}
                get_layer().weight.data.copy_(weight)
                has_brought = True
    return has_brought


def _linear_layers(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    linear = (nn.Linear, transformers.pytorch_utils.Conv1D)
    layers = [name for name, layer in model.named_modules() if isinstance(layer, linear) and layer is not head]
    return sorted({re.sub(r".*\.\d+\.", "", name) for name in layers if not HEAD.search(f"{name}.")})


def _adapts_embeddings(model: Any, config: Any) -> bool:
    """Then it reaches every token already, and peft refuses to train single rows beside that."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [f".{name}" for name, layer in model.named_modules() if layer in layers]
    targets = [] if isinstance(config.target_modules, str) else config.target_modules or []
    return any(name.endswith(f".{target}") for name in names for target in targets)


def _token_rows(model: Any, earlier: Any, unseen_ids: list[int]) -> Any:
    """The embedding rows that an adapter trains: LoRA alone cannot teach tokens that the model never saw."""
    rows = next(iter(earlier.values())) if isinstance(earlier, dict) else earlier or unseen_ids
    if not set(unseen_ids) <= set(rows):
        raise UserError("--chat-template needs tokens that this adapter cannot take on. Start from the merged model.")
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if layers[1] is None or layers[1].weight is layers[0].weight:  # peft follows a tie by itself
        return rows or None
    return {name: rows for name, layer in model.named_modules() if rows and layer in layers} or None
