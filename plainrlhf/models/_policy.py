"""A causal language model, read at the answer's positions.

Shapes: N sequences, T tokens in the longest answer, M answer tokens in all, H hidden size, V tokens in the vocabulary.
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable

import torch
from torch import Tensor

from plainrlhf import console, parallel
from plainrlhf.models import _head, _plain_sampler
from plainrlhf.models._drawing import Sampled, Sampling
from plainrlhf.models._fast_path_checks import Probe
from plainrlhf.models._fast_sampler import KVCache, Slots
from plainrlhf.models._model import Model, at_positions, before_answer, by_answer
from plainrlhf.models._packing import send
from plainrlhf.records import Batch

_LOGITS_PER_CHUNK = 2**26  # 256 MB in fp32
_MAX_SLOTS = 1024  # each has a row of logits
_TOKENS_BETWEEN_SYNCS = 16


class Policy(Model):
    entry_points = ("choose_paths", "generate", "_features")
    sampler = "plain"  # or "slots", or "graphs"
    _knows_head = False  # True if `logits` gives what the model's own head gives
    _readers: _head.CompiledReaders | None = None
    _most_cache_tokens = 2**62

    def _choose(self, probe: Probe) -> None:
        self._knows_head = probe.head()
        self._readers = _head.CompiledReaders() if probe.compiles(is_worth_it=True) else None
        if self._knows_head:
            super()._choose(probe)
        self.sampler = probe.sampler() if self.packed else "plain"
        if self.is_compiled and self.sampler != "plain":
            self.compiles_decoding = probe.compile_decoding()

    def forward(
        self,
        batch: Batch,
        temperature: float = 1.0,
        return_states: bool = False,
        of_logits: Callable[..., Tensor] | None = None,
        beside: Policy | None = None,
        routing: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        """The log-prob of each answer token, 0 on padding: (N, T). Then, in a tuple, whichever of these are asked for:

        - with `return_states`, the states that predict the tokens: (N, T, H).
        - `of_logits(logits)`, which turns (M, V) into (M, ...) and has gradients: (N, T, ...). It gets fp32 logits over
          the temperature, a chunk at a time. With `beside`, a second policy, it also gets that one's, as constants.
        """
        if routing:
            return self._routing(batch)
        if beside is not None and not of_logits:
            raise ValueError("`beside` names a second model for `of_logits`, which is missing")
        targets = send(batch.input_ids.numpy()[batch.scored.numpy()], self.core.device)
        with self.autocast():
            others = [] if beside is None else [parallel.Workers.unwrap(beside)._as_constant(batch)]
            states, features = self._predict(batch)
            # Reading logits overwrites them, so those that the model has already computed are copied first.
            own = _head.Source(features, self.logits if self._knows_head else torch.clone)
            size = self._chunk_size(bool(of_logits), bool(others))
            sources = [own, *others]
            read: _head.Read = _head.read_in_place
            if self._readers:
                read = self._readers.checked(sources, targets, temperature, of_logits)
            results = _head.read_in_chunks(sources, targets, size, read, temperature, of_logits)
        outputs = [by_answer(each.cpu(), batch) for each in results]
        if return_states:
            outputs.insert(1, by_answer(states.float(), batch))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _chunk_size(self, has_function: bool, has_second_model: bool) -> int:
        """How many tokens' logits are computed at a time: fewer with `of_logits`, which makes copies of them."""
        device = self.core.device
        is_large_card = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory > 2**35
        logits = _LOGITS_PER_CHUNK
        if is_large_card and not has_function:
            logits *= 4
        if has_second_model and not is_large_card:
            logits //= 2
        return max(1, logits // self.vocabulary_size)

    def _predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The states before the answer tokens, (M, H), and the input of the chunked head.

        That input is the states again or, for a model with an unusual head, the logits that it has computed itself.
        """
        wanted = before_answer(batch)
        if self._knows_head:
            states = self.hidden(batch, wanted)
            return states, states
        output = self.core(**self.inputs(batch), use_cache=False, output_hidden_states=True)
        states = at_positions(output.hidden_states[-1], wanted)
        logits = at_positions(output.logits, wanted)
        return states, logits[:, : self.vocabulary_size]

    def _features(self, batch: Batch) -> Tensor:
        return self._predict(batch)[1]

    @torch.no_grad()
    def _as_constant(self, batch: Batch) -> _head.Source:
        """This model's logits for another model's `of_logits`, without gradients.

        They are computed after this model's forward pass has ended, when FSDP has sharded its head again. So the head
        gets a whole copy of its weights.
        """
        features = self._features(batch)
        if not self._knows_head:
            return _head.Source(features, torch.detach)
        layer = self.core.get_output_embeddings()
        weights = {name: parallel.unsharded(each.detach()) for name, each in layer.named_parameters()}
        whole_layer = functools.partial(torch.func.functional_call, layer, weights)
        return _head.Source(features, functools.partial(self.logits, layer=whole_layer))

    @torch.no_grad()
    def generate(
        self,
        prompts: list[list[int]],
        draws: Tensor,
        sampling: Sampling,
        cache_tokens: int | None = None,
        earlier: KVCache | None = None,
    ) -> Sampled:
        """Turn uniform draws (N, T) into tokens. The KV cache holds `cache_tokens`, and fewer if memory runs out.

        A sample depends on its prompt and its draws alone, and the model's generation config has no say. transformers'
        continuous batching cannot promise that, since it draws for all the sequences of a pass at once.
        """
        longest = max(map(len, prompts)) + draws.shape[1]
        is_plain = self.sampler == "plain" or not self.can_pack(longest)
        while True:
            fitting = min(cache_tokens or self._cache_tokens(is_plain), self._most_cache_tokens) // longest
            at_once = max(1, min(fitting, len(prompts), _MAX_SLOTS))
            try:
                if is_plain:
                    with self.uncompiled():
                        return _plain_sampler.generate(self, prompts, draws, sampling, at_once)
                check_every = 1 if self.core.device.type == "cpu" else min(_TOKENS_BETWEEN_SYNCS, draws.shape[1])
                uses_graphs = self.sampler == "graphs" and not sampling.runs_users_code
                return Slots(self, prompts, draws, sampling, at_once, earlier).run(check_every, uses_graphs)
            except (RuntimeError, MemoryError) as error:
                if not console.is_out_of_memory(error) or at_once == 1 or self.is_sharded:
                    raise
                traceback.clear_frames(error.__traceback__)
                self._most_cache_tokens = at_once // 2 * longest
                console.warn(f"out of memory: going on with {at_once // 2:,} samples at a time.")

    def _cache_tokens(self, is_plain: bool) -> int:
        """The tokens that the KV cache may hold: on a GPU, what fits in half of the free memory."""
        if self.core.device.type == "cpu":
            return 2**14
        size = self.cache_bytes_per_token()
        if is_plain:  # the plain sampler copies its cache as it grows, and reads all prompts in one pass
            size = 2 * size + self.layer_bytes_per_token()
        return max(1, int(self.free_memory() / 2 / size))
