"""--vllm-url: samples from a stock `vllm serve`, whose weights are kept equal to the policy's."""

import shutil
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from plainrlhf import console
from plainrlhf._time_limit import Interrupted, TimeLimit
from plainrlhf.console import StepError, UserError
from plainrlhf.models._flags import Flags
from plainrlhf.models._policy import Policy
from plainrlhf.models._vllm_client import UNCHANGED, Client, SamplingOptions, ServerError
from plainrlhf.models._vllm_folder import SyncFolder
from plainrlhf.models._vllm_setup import ServerFlags, server_command
from plainrlhf.parallel import Workers, local
from plainrlhf.records import Batch, Tokens

_Result = TypeVar("_Result")

_TRIAL_TEXT = "When the rain had stopped, a child and her dad"
_TRIAL_TEMPERATURE = 2.0  # far from 1, to expose a server whose log-probs ignore the temperature
_LARGEST_TRIAL_GAP = 0.1  # nats a token. At the trial's temperature, rounding in bf16 gives about 0.02
_OPEN_REQUESTS = 256
_TRIES = 5  # to get a prompt's responses without a padding id in them


class Server:
    """A vLLM server that samples for a policy. Every process calls each method, and the main one makes the requests."""

    def __init__(self, flags: ServerFlags, model_flags: Flags, max_length: int, workers: Workers) -> None:
        self.flags = flags
        self._workers = workers
        self._client = Client(flags)
        self._command = server_command(self._client.url, model_flags, max_length)
        self._sent_fingerprint: list[list[int]] | None = None
        self._sent_name = ""  # of the weights that were last sent. It names their folder, and an adapter on the server
        self._send_seconds: list[float] = []
        self._model = self._on_main(self._client.served_model)
        if self._model.context < max_length:
            raise self._failure(f"its context of {self._model.context} tokens is below --max-length {max_length}")

    @torch.no_grad()
    def follow(self, policy: Policy, write: Callable[[Path], None]) -> None:
        """From now on, sample for `policy`. `write` saves its weights to a folder.

        vLLM reports success even for a reload that skips some weights. So this changes each part of the policy for a
        moment, and checks that the server's log-probs change with it.
        """
        self.policy = policy
        self._write = write
        self._is_adapter = hasattr(policy.hf, "peft_config")
        trained = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
        if self._is_adapter and any("lora_" not in name for name in trained):
            raise UserError("vLLM takes no adapter with embedding rows. Start from `plainrlhf merge`'s model.")
        self._folder = self._on_main(self._make_folder)

        # A run that replaces the server's weights first labels them as its own, and never does so again. An adapter
        # has a name of its own on the server, and only needs the weights under it to stay as they were.
        self._label = UNCHANGED
        if not self._is_adapter:
            self._label = self._folder.name
            self._on_main(lambda: self._client.set_weight_version(self._label))

        if self._is_adapter:
            self._check_follows("adapter", [weight for name, weight in trained.items() if "lora_B" in name])
        else:
            head = policy.core.get_output_embeddings().weight
            matrices = [weight for weight in trained.values() if weight.ndim > 1 and weight is not head]
            self._check_follows("output head", [head])
            self._check_follows("layers", matrices)
        gap = self._gap(self._trial_episodes())
        if gap > _LARGEST_TRIAL_GAP:
            raise self._failure(f"its log-probs are {gap:.2f} nats from ours, so it has another model or other options")
        self._send_seconds.clear()

    def _make_folder(self) -> Path:
        try:
            self._sync_folder = SyncFolder(self.flags.vllm_sync_dir)  # the folder lasts as long as this object
        except OSError as error:
            cause = console.first_line(error)
            raise StepError(f"cannot write the weights for vLLM ({cause}). Name another --vllm-sync-dir.") from None
        return self._sync_folder.path

    def _check_follows(self, part: str, weights: list[torch.nn.Parameter]) -> None:
        """Sample with changed `weights`. The server's log-probs must be far nearer to those than to the real ones."""
        shards = [local(weight) for weight in weights]
        if self._is_adapter:  # a new adapter's B matrices are 0, so halving would not change them
            originals = [shard.clone() for shard in shards]
            for shard in shards:
                shard.add_(0.1)
        else:  # halving can be undone exactly, so it needs no copy of the model
            for shard in shards:
                shard.div_(2)

        episodes = self._trial_episodes()
        gap_to_changed = self._gap(episodes)

        if self._is_adapter:
            for shard, original in zip(shards, originals, strict=True):
                shard.copy_(original)
        else:
            for shard in shards:
                shard.mul_(2)

        if gap_to_changed > self._gap(episodes) / 3:
            raise self._failure(
                f"we changed the policy's {part} as a test, and the server's log-probs did not change to match. "
                "It did not load those weights, or it has another model or other options"
            )

    def _trial_episodes(self) -> list[Tokens]:
        prompt = self.policy.tokenizer.hf.encode(_TRIAL_TEXT)
        with torch.random.fork_rng(devices=[]):
            return self.sample([prompt] * 16, max_new_tokens=2, temperature=_TRIAL_TEMPERATURE)

    def _gap(self, episodes: list[Tokens]) -> float:
        """The mean distance between the server's log-probs of trial episodes and the policy's, in nats a token."""
        batch = Batch.of(episodes)
        theirs = torch.tensor([logprob for episode in episodes for logprob in episode.sampled])
        ours = self.policy(batch, _TRIAL_TEMPERATURE)[batch.answer_mask]
        gap = (ours - theirs).abs().mean().item()
        return self._workers.gather(gap)[0]  # all processes must come to the same decision

    def sample(self, prompts: list[list[int]], max_new_tokens: int, temperature: float) -> list[Tokens]:
        """Each prompt with a response from the policy's present weights. Equal prompts share one request."""
        self._send_weights_if_changed()
        options = SamplingOptions(
            model=self._sent_name if self._is_adapter else self._model.name,
            cache_salt=self._sent_name,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            stop_ids=self.policy.tokenizer.stop_ids,
            token_count=self.policy.vocabulary_size,
            embedding_rows=self.policy.config.vocab_size,
        )
        counts = Counter(map(tuple, prompts))
        seeds = torch.randint(2**48, (len(counts),)).tolist()  # far apart, since a request's sample i takes seed + i

        def sample_groups() -> list[Tokens]:
            pool = ThreadPoolExecutor(_OPEN_REQUESTS)
            try:
                groups = {
                    prompt: pool.submit(self._sample_group, list(prompt), counts[prompt], seed, options)
                    for prompt, seed in zip(counts, seeds, strict=True)
                }
                for group in as_completed(groups.values()):
                    group.result()  # raises a request's error without waiting for the other requests
            finally:
                pool.shutdown(wait=False, cancel_futures=True)  # a request that hangs must not hold up the run's end
            self._check_weights_are_ours()
            return [groups[tuple(prompt)].result().pop() for prompt in prompts]

        return self._on_main(sample_groups)

    def _sample_group(self, prompt: list[int], count: int, seed: int, options: SamplingOptions) -> list[Tokens]:
        """A request can forbid only so many padding ids. A response that holds one of the others is drawn again."""
        episodes: list[Tokens] = []
        for attempt in range(_TRIES):
            drawn = self._client.complete(prompt, count - len(episodes), seed + attempt * count, options)
            episodes += [episode for episode in drawn if max(episode.answer) < options.token_count]
            if len(episodes) == count:
                return episodes
        raise ServerError("it keeps giving token ids outside the tokenizer's vocabulary")

    def _check_weights_are_ours(self) -> None:
        """Stop if the server's weights have lost this run's label.

        Another run replaces the label before it sends any weights. So if ours is still there after a batch, all of the
        batch came from our weights. Unlike a comparison of log-probs, this is exact however alike the policies are.
        """
        if self._client.weight_version() != self._label:
            raise StepError(
                f"--vllm-url {self._client.url}: another run has replaced the server's weights, or it was restarted. "
                "No update was made from its samples since then. Start a server for this run alone, and add --resume: "
                f"{self._command}"
            )

    def _send_weights_if_changed(self) -> None:
        trained = [local(weight) for weight in self.policy.parameters() if weight.requires_grad]
        fingerprint = self._workers.gather(_fingerprint(trained))
        if fingerprint == self._sent_fingerprint:
            return
        start = time.perf_counter()
        name = uuid.uuid4().hex
        self._write(self._folder / name)
        self._on_main(lambda: self._load(name))
        self._sent_name = name
        self._sent_fingerprint = fingerprint
        self._send_seconds.append(time.perf_counter() - start)

    def _load(self, name: str) -> None:
        """Have the server load the weights that were written under `name`, and delete those that it needs no more."""
        folder = self._folder / name
        try:
            self._check_weights_are_ours()  # otherwise we would overwrite the weights of the run that took over
            if self._is_adapter:
                self._client.load_adapter(name, folder)
            else:
                self._client.load_weights(folder)
        except ServerError as error:
            raise ServerError(f"{error}. It has to read {self._folder}, which only your user can") from None
        finally:
            if not self._is_adapter:  # vLLM reads full weights once, but may read an adapter again while it is loaded
                shutil.rmtree(folder, ignore_errors=True)
        if self._is_adapter and self._sent_name:
            self._client.unload_adapter(self._sent_name)
            shutil.rmtree(self._folder / self._sent_name, ignore_errors=True)

    def take_metrics(self) -> dict[str, float]:
        """For the log: the seconds spent on sending weights since the last call, if any were sent."""
        seconds = self._send_seconds
        self._send_seconds = []
        return {"send_seconds": sum(seconds)} if seconds else {}

    def _on_main(self, action: Callable[[], _Result]) -> _Result:
        """Run `action` on the main process. If the server fails, or Ctrl-C ends the wait, all raise a `StepError`."""

        def interruptible() -> _Result:
            try:
                with TimeLimit() as limit, limit.waiting_for(f"The request to {self._client.url}"):
                    return action()
            except Interrupted as interruption:
                raise StepError(*interruption.args) from None
            except KeyboardInterrupt:  # outside the training loop, the first Ctrl-C is enough
                raise StepError(f"The request to {self._client.url} was interrupted.", 130) from None
            except ServerError as error:
                raise self._failure(str(error)) from None

        return self._workers.on_main(interruptible)

    def _failure(self, cause: str) -> StepError:
        return StepError(f"--vllm-url {self._client.url}: {cause}. Start it with: {self._command}")


def _fingerprint(weights: list[Tensor]) -> list[int]:
    """The sum of each fp32 tensor's bit patterns. A sum of the floats could round a small update away."""
    sums = [weight.detach().view(torch.int32).sum(dtype=torch.int64) for weight in weights]
    return torch.stack(sums).tolist()
