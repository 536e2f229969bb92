"""The flags that say which model, and which of its weights are trained."""

import os
from dataclasses import dataclass, field
from typing import Annotated

import tyro

from plainrlhf.console import FREE_ON_RESUME, NO_FLAG, PATH, Positive, Whole


@dataclass
class Flags:
    """The model, and which of its weights are trained."""

    model: Annotated[str, PATH] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hub id or a folder: a full model, or a LoRA adapter to train further."""
    chat_template: Annotated[str | None, PATH] = None
    """The chat template: a Jinja file, or another model that has one. Tokens that the template needs are added."""
    lora_rank: Whole = 0
    """Train a LoRA adapter of this rank instead of all weights."""
    lora_alpha: Positive | None = None
    """The adapter's output is scaled by this over its rank. Twice the rank by default."""
    lora_targets: list[str] = field(default_factory=list)
    """The layers to adapt, as in: q_proj v_proj. All linear layers by default."""
    merge_lora: Annotated[bool, FREE_ON_RESUME] = False
    """Save the merged model, with the adapter in adapter/. By default, only if stock tools cannot use the adapter."""
    adapter_only: Annotated[bool, FREE_ON_RESUME] = False
    """Never merge: save only the adapter, even if stock tools cannot use it without a merge."""
    load_in_4bit: bool = False
    """QLoRA: keep the frozen weights in 4 bits. Needs bitsandbytes."""
    gradient_checkpointing: Annotated[bool, FREE_ON_RESUME] = False
    """Recompute activations in the backward pass: less memory, about a third more time."""
    trust_remote_code: Annotated[bool, FREE_ON_RESUME] = False
    """Run the Python code that comes with a model."""
    lora_token_ids: tyro.conf.Suppress[Annotated[list[int] | None, NO_FLAG]] = None
    """The tokens whose embedding rows an adapter trains. They are found anew, unless a resumed run has set them."""

    @property
    def uses_lora(self) -> bool:
        """True if a new adapter is asked for, or --model is an adapter's folder. This does not ask the Hub."""
        return bool(self.lora_rank) or os.path.isfile(os.path.join(self.model, "adapter_config.json"))
