"""The rule for a full model's tensors: each is used, carried over, or the cause of a refusal.

- A weight within a block or a score head that the model has no place for is refused, since the model would compute
  something else than the one that was trained.
- A part that is never run, such as a vision tower or a layer for multi-token prediction, is carried over into a saved
  language model. A classifier is another kind of model, and leaves such parts and the language model's head behind.
- Constants that old files hold within a block, such as GPT-2's attention masks, are made again by transformers.

The tensors say whether a model is a classifier. The class that its config names decides only where they cannot.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from plainrlhf.console import UserError
from plainrlhf.models import _weight_files

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

_SCORE_HEAD = re.compile(r"(score|classifier|classification_head)\.")
_SCORE_LAYER = re.compile(_SCORE_HEAD.pattern + r"(out_proj\.)?weight")  # the last layer of that head
_BLOCK = re.compile(r".*?\.\d+(?=\.)")  # as in: model.layers.0
_LANGUAGE_MODEL_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Stored:
    """What a full model's files say that it is."""

    shapes: _weight_files.Shapes  # empty if they cannot be known before a download
    class_names: list[str]  # the config's `architectures`

    @classmethod
    def of(cls, name: str, config: PretrainedConfig) -> Stored:
        return cls(_weight_files.shapes(name), config.architectures or [])

    @property
    def has_score_head(self) -> bool:
        if any(_SCORE_HEAD.match(key) for key in self.shapes):
            return True
        # A model's own code may give the head another name.
        is_named_classifier = any("SequenceClassification" in name for name in self.class_names)
        return is_named_classifier and "lm_head.weight" not in self.shapes

    @property
    def is_classifier(self) -> bool:
        """A model that has both heads is a classifier unless its config calls it a language model."""
        is_language_model = "lm_head.weight" in self.shapes and self._is_named_language_model
        return self.has_score_head and not is_language_model

    @property
    def scores_tokens(self) -> bool:
        """The tensors cannot tell this, since a head that scores each token has the same shape."""
        return any("TokenClassification" in name for name in self.class_names)

    @property
    def labels(self) -> int | None:
        """The number of the score head's outputs, if the files show it."""
        return next((shape[0] for key, shape in self.shapes.items() if _SCORE_LAYER.fullmatch(key)), None)

    @property
    def _is_named_language_model(self) -> bool:
        return any(name.endswith(_LANGUAGE_MODEL_CLASSES) for name in self.class_names)

    def refuse_head_of_another_name(self, model: PreTrainedModel, label: str) -> None:
        """Some trainers call a decoder's score head `v_head` or the like, and a new head would silently replace it."""
        score = getattr(model, "score", None)
        if not isinstance(score, nn.Linear) or self.labels or self._is_named_language_model:
            return
        for key, shape in self.shapes.items():
            if shape == (1, score.in_features) and not _BLOCK.match(key):
                raise UserError(
                    f"{label} has its score head in {key}, which transformers does not load. Rename that tensor to "
                    "score.weight in the model's files."
                )


def refuse_unexpected(model: PreTrainedModel, unexpected: Iterable[str], label: str) -> None:
    """Refuse a weight that would change what the model computes. `unexpected` is from `from_pretrained`'s report."""
    for key in sorted(unexpected):
        if _is_in_a_part_that_runs(model, key) and _is_weight(model, key):
            raise UserError(
                f"{label} has a weight that a {model.config.model_type} with its config has no place for: {key}. "
                "Without it this would be another model. Check its config.json, or name another model."
            )


def _is_in_a_part_that_runs(model: PreTrainedModel, key: str) -> bool:
    part = _BLOCK.match(key) or _SCORE_HEAD.match(key)
    return part is not None and _module(model, part[0].removesuffix(".")) is not None


def _is_weight(model: PreTrainedModel, key: str) -> bool:
    """False for a constant. GPT-2 calls its attention mask `bias`, but that stands beside no `weight`."""
    owner, _, last = key.rpartition(".")
    return last == "weight" or (last == "bias" and hasattr(_module(model, owner), "weight"))


def _module(model: PreTrainedModel, name: str) -> nn.Module | None:
    """A file may name a module with or without the prefix of the model's trunk."""
    for root in (model, model.base_model):
        try:
            return root.get_submodule(name)
        except AttributeError:
            continue
    return None


def names_to_carry_over(model: PreTrainedModel, stored_names: Iterable[str]) -> list[str]:
    """The stored tensors that a freshly loaded language model does not use, without the constants of its blocks."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    own = model.state_dict()
    carried = []
    for key in stored_names:
        renamed, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        is_used = key in own or renamed in own
        is_constant = _is_in_a_part_that_runs(model, renamed) and not _is_weight(model, renamed)
        if not (is_used or is_constant):
            carried.append(key)
    return carried
