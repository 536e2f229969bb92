"""A sequence classifier, read as one number: a reward model, or a critic.

Shapes: N sequences, T tokens in the longest answer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from plainrlhf import console
from plainrlhf.models._fast_path_checks import Probe
from plainrlhf.models._model import Model, before_answer, by_answer
from plainrlhf.records import Batch


class Scorer(Model):
    label = 0  # the index of the label whose logit is the score
    gives_probability = False

    @property
    def is_decoder(self) -> bool:
        return hasattr(self.core, "score")

    def _choose(self, probe: Probe) -> None:
        if self.is_decoder:
            super()._choose(probe)
        else:
            console.say(f"{self.core.config.model_type} is an encoder: using plain padding and its own pooling.")

    def forward(self, batch: Batch, per_token: bool = False, routing: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """The score at each sequence's last token, (N,). Or, as a critic, before each answer token, (N, T)."""
        if routing:
            return self._routing(batch)
        with self.autocast():
            if not self.is_decoder:
                return self._read(self.core(**self._encoder_inputs(batch)).logits)
            if per_token:
                return by_answer(self._score_at(batch, before_answer(batch)), batch)
            return self._score_at(batch, self._last_tokens(batch))

    def _encoder_inputs(self, batch: Batch) -> dict[str, Any]:
        """An encoder's inputs. If BERT reads a pair of texts, it is also told which tokens belong to the second."""
        inputs: dict[str, Any] = self.inputs(batch)
        if self.tokenizer.reads_pairs and "token_type_ids" in self.tokenizer.hf.model_input_names:
            is_separator = (inputs["input_ids"] == self.tokenizer.hf.sep_token_id).long()
            inputs["token_type_ids"] = (is_separator.cumsum(1) - is_separator).clamp(max=1)
        return inputs

    def _last_tokens(self, batch: Batch) -> Tensor:
        """Marks each sequence's last token that is no pad, (N, L), which is where transformers reads the score.

        So if the pad token is the EOS token, the score is read just before it, as such a model was trained.
        """
        places = torch.arange(batch.input_ids.shape[1])
        is_text = batch.attention_mask.bool() & (batch.input_ids != getattr(self.config, "pad_token_id", None))
        return places == (places * is_text).argmax(1, keepdim=True)

    def _score_at(self, batch: Batch, wanted: Tensor) -> Tensor:
        return self._read(self.core.score(self.hidden(batch, wanted)))

    def _read(self, logits: Tensor) -> Tensor:
        scores = logits.float()
        if self.gives_probability:
            scores = scores.softmax(1) if scores.shape[1] > 1 else scores.sigmoid()
        return scores[:, self.label].cpu()
