"""An adapter folded into its base, for tools that cannot take it as it is."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch
import transformers
from torch import nn

from plainrlhf import data
from plainrlhf.console import UserError
from plainrlhf.models import _loading, _lora, _origin, _roles
from plainrlhf.models._flags import Flags
from plainrlhf.models._model import Model
from plainrlhf.models._scorer import Scorer

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def stands_alone(adapter: Model, flags: Flags) -> bool:
    """True if stock tools can use the adapter without a merge.

    They take the config, the stop ids and the embeddings from its base, and some take the chat template too.
    """
    own = adapter.tokenizer
    config = adapter.hf.active_peft_config
    if isinstance(adapter, Scorer) or config.trainable_token_indices:
        return False
    base = data.load_tokenizer(config.base_model_name_or_path, trust_remote_code=flags.trust_remote_code)
    base.format = own.format or "plain"
    is_same = (own.size, own.hf.chat_template) == (base.size, base.hf.chat_template)
    return is_same and base.stops_by_itself and set(own.stop_ids) <= set(base.stop_ids)


def merged(adapter: Path, tokenizer: data.Tokenizer, trust_remote_code: bool) -> _loading.Loaded:
    """The base with the adapter folded in. The base is read in fp32, so that small updates survive."""
    flags = Flags(str(adapter), trust_remote_code=trust_remote_code)
    base_name = str(data.base_model(flags.model))
    config = transformers.AutoConfig.from_pretrained(base_name, trust_remote_code=trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise UserError(f"{base_name} is quantized, so nothing can be merged into it.")
    task: _loading.Task = "SEQ_CLS" if _roles.is_scorer(flags) else "CAUSAL_LM"
    request = _loading.Request(flags.model, "the adapter", task, "frozen")

    base = _loading.load_base(request, base_name, config, trust_remote_code, {"dtype": torch.float32})
    origin = _loading.origin_of(base, base_name, is_4bit=False, is_saved_in_full=True)
    if _origin.has_4bit_base(flags.model):
        options = _loading.four_bits(torch.float32, torch.device("cpu"))
        _copy_4bit_values(base.model, _loading.load_base(request, base_name, config, trust_remote_code, options).model)
    _loading.fit_to_tokenizer(base.model, tokenizer, task, keeps_its_pad=False)
    model = _loading.with_saved_adapter(base, request, flags, tokenizer)

    probe = torch.tensor([[1, 2, 3, 4, *_lora.trained_rows(adapter)]])
    with torch.no_grad():
        expected = model.eval()(input_ids=probe).logits
        _untie_if_adapted(model.get_base_model())
        model = model.merge_and_unload()
        if (model(input_ids=probe).logits - expected).norm() > 1e-3 * expected.norm():
            raise UserError("The merged model's outputs are not the adapter's.")
    return _loading.Loaded(model, origin)


def _copy_4bit_values(model: PreTrainedModel, quantized: PreTrainedModel) -> None:
    """Round the model's weights as 4 bits do. A QLoRA adapter has learned to go with those, and not the originals."""
    for name, weight in quantized.named_parameters():
        if hasattr(weight, "quant_state"):
            from bitsandbytes.functional import dequantize_4bit

            layer = model.get_submodule(name.removesuffix(".weight").removesuffix(".base_layer"))
            values = dequantize_4bit(weight.data, weight.quant_state)
            if not isinstance(layer, nn.Linear):  # GPT-2 stores its matrices transposed
                values = values.T
            layer.weight.data.copy_(values)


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
