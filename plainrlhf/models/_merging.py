"""An adapter folded into its base, for tools that cannot take it as it is."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch
import transformers
from torch import nn

from plainrlhf import data
from plainrlhf.console import UserError
from plainrlhf.models import _loading, _lora, _roles
from plainrlhf.models._flags import Flags
from plainrlhf.models._model import Model
from plainrlhf.models._scorer import Scorer

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def stands_alone(adapter: Model, flags: Flags) -> bool:
    """Stock tools take an adapter's config, generation config and embeddings from its base, and some its template."""
    own = adapter.tokenizer
    config = adapter.hf.active_peft_config
    if isinstance(adapter, Scorer) or config.trainable_token_indices:
        return False
    base = data.load_tokenizer(config.base_model_name_or_path, trust_remote_code=flags.trust_remote_code)
    base.format = own.format or "plain"
    is_same = (own.size, own.hf.chat_template) == (base.size, base.hf.chat_template)
    return is_same and base.stops_by_itself and set(own.stop_ids) <= set(base.stop_ids)


def merged(adapter: Path, tokenizer: data.Tokenizer, trust_remote_code: bool) -> PreTrainedModel:
    """The base is read in fp32, so that small updates survive."""
    flags = Flags(str(adapter), trust_remote_code=trust_remote_code)
    base = str(data.base_model(flags.model))
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise UserError(f"{base} is quantized, so nothing can be merged into it.")
    task: _loading.Task = "SEQ_CLS" if _roles.is_scorer(flags) else "CAUSAL_LM"
    if task == "SEQ_CLS" and not _loading.is_classifier(config):
        config.num_labels = 1
    model, _ = _loading.from_pretrained(base, "--model", task, config, trust_remote_code, dtype=torch.float32)
    if _loading.has_rounded_base(flags.model):
        options = _loading.four_bits(torch.float32, torch.device("cpu"))
        _take_rounded(model, _loading.from_pretrained(base, "--model", task, config, trust_remote_code, **options)[0])
    _loading.fit_to_tokenizer(model, tokenizer, task, knows_its_pad=False)
    model, _ = _lora.saved_adapter(model, flags.model, task, Flags(), tokenizer, frozen=True)

    probe = torch.tensor([[1, 2, 3, 4, *_lora.trained_rows(adapter)]])
    with torch.no_grad():
        expected = model.eval()(input_ids=probe).logits
        _untie_if_adapted(model.get_base_model())
        model = model.merge_and_unload()
        if (model(input_ids=probe).logits - expected).norm() > 1e-3 * expected.norm():
            raise UserError("The merged model's outputs are not the adapter's.")
    return model


def _take_rounded(model: PreTrainedModel, trained: PreTrainedModel) -> None:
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
