"""A policy and a scorer: a transformers model, read at the answer's positions.

Shapes: N sequences, L tokens in the longest, T tokens in the longest answer, M answer tokens in all, H hidden size,
V tokens in the vocabulary.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import common
import console
from common import Batch, Tokens
from data import Tokenizer
from models import _packing

_LOGITS_PER_CHUNK = 2**26  # 256 MB in fp32
_Head = Callable[[Tensor], Tensor]


class Model(nn.Module):
    """What a policy and a scorer share: a transformers or peft model (`.hf`), and the way to its hidden states."""

    def __init__(self, hf: Any, tokenizer: Tokenizer, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.hf, self.tokenizer, self._compute_dtype = hf, tokenizer, compute_dtype
        self.packed = False

    @property
    def core(self) -> Any:
        """The transformers model, with any LoRA layers in place."""
        return self.hf.get_base_model() if hasattr(self.hf, "peft_config") else self.hf

    def _autocast(self) -> torch.autocast:
        enabled = self._compute_dtype != torch.float32
        return torch.autocast(self.core.device.type, self._compute_dtype if enabled else None, enabled)

    def _inputs(self, batch: Batch) -> dict[str, Tensor]:
        width = int(batch.attention_mask.sum(1).max())
        mask = batch.attention_mask[:, :width].to(self.core.device)
        return {"input_ids": batch.input_ids[:, :width].to(self.core.device), "attention_mask": mask.long()}

    def _hidden(self, batch: Batch, wanted: Tensor) -> Tensor:
        if self.packed:
            return _packing.hidden_states(self.core.base_model, batch, wanted)
        hidden = self.core.base_model(**self._inputs(batch), use_cache=False).last_hidden_state  # (N, L, H)
        return hidden[wanted[:, : hidden.shape[1]]]

    @torch.no_grad()
    def _try_packing(self) -> None:
        """Take the fast path if it gives the plain path's result on a small batch."""
        expected = self._hidden(_PROBE, _PROBE.scored)
        self.packed = _packing.enable(self.core)
        try:
            self.packed = self.packed and _agree(self._hidden(_PROBE, _PROBE.scored), expected)
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError):  # its layers are wired otherwise
            self.packed = False
        if not self.packed:
            console.say(f"{self.core.config.model_type} cannot be packed: using plain padding, which is slower.")


_PROBE = common.collate([Tokens.join([3, 4, 5], [6, 7]), Tokens.join([3, 4, 5], [8, 9, 3]), Tokens.join([7], [5, 6])])


def _agree(actual: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 if expected.dtype == torch.float32 else 5e-2
    return actual.shape == expected.shape and bool(
        (actual - expected).float().norm() <= tolerance * expected.float().norm()
    )


def _before_answer(batch: Batch) -> Tensor:
    """The positions that predict an answer token: (N, L)."""
    return batch.scored.roll(-1, dims=1)


def _by_answer(values: Tensor, batch: Batch) -> Tensor:
    """(M, ...) to (N, T, ...), with zeros as padding."""
    padded = values.new_zeros(*batch.answer_mask.shape, *values.shape[1:])
    return padded.index_put((batch.answer_mask.to(values.device),), values)


class Policy(Model):
    """A causal language model."""

    entry_points = ("generate", "_features")  # beside `forward`: FSDP gathers the weights for these

    def __init__(self, hf: Any, tokenizer: Tokenizer, compute_dtype: torch.dtype) -> None:
        super().__init__(hf, tokenizer, compute_dtype)
        self._knows_head = True  # while it is checked
        self._knows_head = self._check_head()
        if self._knows_head:
            self._try_packing()
        else:
            console.say(f"{self.core.config.model_type} has an unusual head: using plain padding, which is slower.")

    def forward(
        self,
        batch: Batch,
        temperature: float = 1.0,
        return_states: bool = False,
        of_logits: Callable[..., Tensor] | None = None,
        beside: Any = None,
    ) -> Any:
        """The log-prob of each answer token, 0 on padding: (N, T). Then, in a tuple, whichever of these are asked for:

        - with `return_states`, the states that predict the tokens: (N, T, H);
        - `of_logits(logits)`, which turns (M, V) into (M, ...) and has gradients: (N, T, ...). It gets fp32 logits over
          the temperature, a chunk at a time. With `beside`, a second policy, it also gets that one's, as constants.
        """
        if beside is not None and not of_logits:
            raise ValueError("`beside` names a second model for `of_logits`, which is missing")
        targets = batch.input_ids[batch.scored].to(self.core.device)
        with self._autocast():
            sources = [] if beside is None else [getattr(beside, "module", beside)._as_constant(batch)]
            states, features = self._predict(batch)
            sources.insert(0, (features, self._logits))
            size = max(1, _LOGITS_PER_CHUNK // self.core.get_input_embeddings().weight.shape[0])
            *early, last = zip(targets.split(size), *(each.split(size) for each, _ in sources), strict=True)
            read = functools.partial(_read_chunk, [head for _, head in sources], temperature, of_logits)
            # Logits are recomputed in the backward pass, one chunk at a time. It starts with the last.
            parts = [checkpoint(read, *chunk, use_reentrant=False) for chunk in early] + [read(*last)]
        logprobs, *extra = (_by_answer(torch.cat(each), batch).cpu() for each in zip(*parts, strict=True))
        extra = [_by_answer(states.float(), batch), *extra] if return_states else extra
        return (logprobs, *extra) if extra else logprobs

    def _predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The states before the answer tokens, (M, H), and what `_logits` takes: the same, or the finished logits."""
        wanted = _before_answer(batch)
        if self._knows_head:
            states = self._hidden(batch, wanted)
            return states, states
        output = self.core(**self._inputs(batch), use_cache=False, output_hidden_states=True)
        wanted = wanted[:, : output.logits.shape[1]]
        return output.hidden_states[-1][wanted], output.logits[wanted]

    @torch.no_grad()
    def _as_constant(self, batch: Batch) -> tuple[Tensor, _Head]:
        """For another model's chunks. They are read outside our own forward pass, where FSDP has sharded the head."""
        features, head = self._features(batch), self.core.get_output_embeddings()
        whole = {name: getattr(each, "full_tensor", each.detach)() for name, each in head.named_parameters()}
        return features, functools.partial(
            self._logits, head=functools.partial(torch.func.functional_call, head, whole)
        )

    def _features(self, batch: Batch) -> Tensor:
        return self._predict(batch)[1]

    def _logits(self, states: Tensor, head: _Head | None = None) -> Tensor:
        if not self._knows_head:
            return states.clone()  # the caller overwrites them
        config, logits = self.core.config.get_text_config(), (head or self.core.get_output_embeddings())(states)
        if (scale := (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)) != 1:
            logits = logits * scale
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits

    @torch.no_grad()
    def _check_head(self) -> bool:
        """Does `_logits` do what the model does? The test blows the logits up, since a cap spares small ones."""
        with self.core.get_output_embeddings().register_forward_hook(lambda module, inputs, logits: logits * 100):
            expected = self.core(**self._inputs(_PROBE), use_cache=False).logits[_PROBE.attention_mask]
            try:
                return _agree(self._logits(self._hidden(_PROBE, _PROBE.attention_mask)), expected)
            except (RuntimeError, AttributeError):
                return False

    def generate(self, prompts: list[list[int]], draws: Tensor, temperature: float) -> Tensor:
        """Turn uniform draws (N, T) into tokens, with -1 after a stop id. The model's generation config has no say."""
        device = self.core.device
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        ids, mask = (tensor.to(device) for tensor in common.pad(list(distinct), left=True))
        cache = transformers.DynamicCache(config=self.core.config)
        stop_ids, draws = torch.tensor(self.tokenizer.stop_ids, device=device), draws.to(device)
        tokens = torch.full(draws.shape, -1, device=device)
        running = torch.arange(len(prompts), device=device)  # the sequences that have not ended
        source = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=device)  # their rows in the cache
        with self._autocast():
            for step in range(draws.shape[1]):
                positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
                inputs = {"input_ids": ids, "attention_mask": mask.long(), "position_ids": positions}
                logits = self.core(**inputs, cache=cache, use_cache=True, logits_to_keep=1).logits[source, -1]
                cumulative = (logits.float() / temperature).softmax(-1).cumsum_(-1)
                drawn = torch.searchsorted(cumulative, (1 - draws[running, step, None]) * cumulative[:, -1:])
                tokens[running, step] = drawn = drawn[:, 0].clamp(max=logits.shape[1] - 1)
                goes_on = ~torch.isin(drawn, stop_ids)
                running, source, ids = running[goes_on], source[goes_on], drawn[goes_on, None]
                if not len(running):
                    break
                if step == 0 or len(source) < len(mask):
                    cache.reorder_cache(source)
                mask = nn.functional.pad(mask[source], (0, 1), value=True)
                source = torch.arange(len(running), device=device)
        return tokens.cpu()


def _read_chunk(
    heads: list[_Head], temperature: float, of_logits: Callable[..., Tensor] | None, targets: Tensor, *features: Tensor
) -> tuple[Tensor, ...]:
    logits = [head(each).float() for head, each in zip(heads, features, strict=True)]
    logits = logits if temperature == 1 else [each / temperature for each in logits]
    if not of_logits:
        return (_TargetLogprob.apply(logits[0], targets[:, None])[:, 0],)
    logprobs = logits[0].log_softmax(-1).gather(-1, targets[:, None])[:, 0]
    with torch.autocast(targets.device.type, enabled=False):
        return logprobs, of_logits(*logits)


class _TargetLogprob(torch.autograd.Function):
    """log_softmax(logits)[target]. It and its gradient overwrite the logits, where autograd would make three copies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        picked = logits.sub_(logits.amax(-1, keepdim=True)).gather(-1, targets)
        total = logits.exp_().sum(-1, keepdim=True)
        ctx.save_for_backward(logits, total, targets)
        return picked - total.log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        exponentials, total, targets = ctx.saved_tensors
        return exponentials.mul_(-grad / total).scatter_add_(-1, targets, grad), None  # grad * (one-hot - softmax)


class Scorer(Model):
    """A sequence classifier, read as one number: a reward model, or a critic."""

    def __init__(self, hf: Any, tokenizer: Tokenizer, compute_dtype: torch.dtype, label: int = 0) -> None:
        super().__init__(hf, tokenizer, compute_dtype)
        self._label = label
        self.is_decoder = hasattr(self.core, "score")
        if self.is_decoder:
            self._try_packing()
        else:
            console.say(f"{self.core.config.model_type} is an encoder: using plain padding and its own pooling.")

    def forward(self, batch: Batch, per_token: bool = False) -> Tensor:
        """The score at each sequence's last token, (N,). Or, as a critic, before each answer token, (N, T)."""
        with self._autocast():
            if not self.is_decoder:
                return self.core(**self._inputs(batch)).logits[:, self._label].float().cpu()
            last = torch.arange(batch.input_ids.shape[1]) == batch.attention_mask.sum(1, keepdim=True) - 1
            states = self._hidden(batch, _before_answer(batch) if per_token else last)
            scores = self.core.score(states)[:, self._label].float()
        return (_by_answer(scores, batch) if per_token else scores).cpu()
