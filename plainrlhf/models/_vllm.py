"""--vllm-url: samples from a stock `vllm serve`, over HTTP. The weights reach it through a folder."""

import json
import os
import re
import shlex
import shutil
import tempfile
import time
import urllib.request
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Annotated, Any, TypeVar

import torch

from plainrlhf import console, data
from plainrlhf.console import FREE_ON_RESUME, NOT_INHERITED, Positive, StepError, UserError
from plainrlhf.models._drawing import Reshape
from plainrlhf.models._flags import Flags
from plainrlhf.models._policy import Policy
from plainrlhf.parallel import Workers, local
from plainrlhf.records import Batch, Tokens

_Result = TypeVar("_Result")
# The model's generation config would fill in whatever a request leaves out.
_NEUTRAL = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_TRIAL_TEXT = "When the rain had stopped, a child and her dad"
_TRIAL_TEMPERATURE = 2.0  # far from 1, since by default the server's log-probs ignore it
_MOST_GAP = 0.1  # nats a token at that temperature, where bf16 gives about 0.02


@dataclass
class ServerFlags:
    """Sampling with vLLM."""

    vllm_url: Annotated[str | None, FREE_ON_RESUME, NOT_INHERITED] = None
    """Sample from this server, as in: http://127.0.0.1:8000. --dry-run prints the command that starts it."""
    vllm_sync_dir: Annotated[str | None, FREE_ON_RESUME, NOT_INHERITED] = None
    """A folder that the server can read too, for the weights. By default a temporary one."""
    vllm_timeout: Annotated[Positive, FREE_ON_RESUME, NOT_INHERITED] = 600.0
    """Seconds that the server may take for a request. After that the run is saved and ends."""

    def __post_init__(self) -> None:
        if not self.vllm_url:
            if self.vllm_sync_dir or self.vllm_timeout != ServerFlags.vllm_timeout:
                raise UserError("--vllm-sync-dir and --vllm-timeout need --vllm-url.")
        elif not re.fullmatch(r"https?://[^/]+:\d{1,4}\d?(/.*)?", self.vllm_url):
            raise UserError(f"--vllm-url {self.vllm_url}: write it with its port, as in: http://127.0.0.1:8000")
        elif not os.path.isdir(self.vllm_sync_dir or "."):
            raise UserError(f"--vllm-sync-dir {self.vllm_sync_dir}: no such folder.")

    def check_can_sample(self, reshape: Reshape | None) -> None:
        """The server cannot run a script's function, and under top-p its log-probs are those of the nucleus alone."""
        if self.vllm_url and reshape:
            raise UserError("--vllm-url does not go with --top-p, or with a script's own `reshape`. Drop one of them.")


def server_command(url: str, flags: Flags, max_length: int) -> str:
    """Its control endpoints have no authentication, so it listens on this machine alone."""
    base = data.base_model(flags.model)
    command = f"vllm serve {shlex.quote(base or flags.model)} --host 127.0.0.1 --port {urllib.parse.urlsplit(url).port}"
    command += f" --max-model-len {max_length} --generation-config vllm --logprobs-mode processed_logprobs"
    if base or flags.lora_rank:
        rank = next(rank for rank in (64, 128, 256, 512) if rank >= min(flags.lora_rank, 512))
        return f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {command} --enable-lora --max-lora-rank {rank}"
    return f"VLLM_SERVER_DEV_MODE=1 {command}"


class Server:
    """Every process calls each method, and the main one speaks to the server."""

    def __init__(self, flags: ServerFlags, model_flags: Flags, max_length: int, workers: Workers) -> None:
        self.flags = flags
        self._workers = workers
        self._url = str(flags.vllm_url).rstrip("/").removesuffix("/v1")
        self._advice = f"Start it with: {server_command(self._url, model_flags, max_length)}"
        self._sent: object = None  # a fingerprint of the weights that it has
        self._send_seconds: list[float] = []
        self._version = ""  # names them, as an adapter and in the prefix cache
        listed = self._on_main(lambda: self._request("/v1/models")["data"][0])
        self._model: str = listed["id"]
        if listed["max_model_len"] < max_length:
            raise self._failure(f"its context of {listed['max_model_len']} tokens is below --max-length {max_length}")

    @torch.no_grad()
    def follow(self, policy: Policy, write: Callable[[Path], None]) -> None:
        """Prove that it takes on our weights. It answers 200 to a reload that did not, so they are changed for that."""
        self.policy = policy
        self._write = write
        self._is_adapter = hasattr(policy.hf, "peft_config")
        self._scratch = tempfile.TemporaryDirectory(prefix="plainrlhf-", dir=self.flags.vllm_sync_dir)
        trained = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
        head = policy.core.get_output_embeddings().weight
        if self._is_adapter:
            if any("lora_" not in name for name in trained):
                raise UserError("vLLM takes no adapter with embedding rows. Start from `plainrlhf merge`'s model.")
            self._prove("adapter", [weight for name, weight in trained.items() if "lora_B" in name])
        else:
            self._prove("output head", [head])
            self._prove("layers", [weight for weight in trained.values() if weight.ndim > 1 and weight is not head])
        if (gap := self._gap(self._trial())) > _MOST_GAP:
            raise self._failure(f"its log-probs are {gap:.2f} nats from ours, so it has another model or other options")
        self._send_seconds.clear()

    def _prove(self, part: str, weights: list[Any]) -> None:
        shards = list(map(local, weights))
        kept = [shard.clone() for shard in shards if self._is_adapter]  # a halved weight comes back exactly
        for shard in shards:
            shard.add_(0.1) if self._is_adapter else shard.div_(2)
        episodes = self._trial()
        gap = self._gap(episodes)
        for index, shard in enumerate(shards):
            shard.copy_(kept[index] if self._is_adapter else 2 * shard)
        if gap > self._gap(episodes) / 3:
            raise self._failure(f"it does not follow a change in the {part}, or has another model or other options")

    def _trial(self) -> list[Tokens]:
        prompt = self.policy.tokenizer.hf.encode(_TRIAL_TEXT)
        with torch.random.fork_rng(devices=[]):
            return self.sample([prompt] * 16, 2, _TRIAL_TEMPERATURE)

    def _gap(self, episodes: list[Tokens]) -> float:
        batch = Batch.of(episodes)
        sampled = torch.tensor([logprob for episode in episodes for logprob in episode.sampled])
        gap = (self.policy(batch, _TRIAL_TEMPERATURE)[batch.answer_mask] - sampled).abs().mean().item()
        return self._workers.gather(gap)[0]

    def sample(self, prompts: list[list[int]], max_new_tokens: int, temperature: float) -> list[Tokens]:
        """Equal prompts are one request."""
        self._send_weights()
        tokenizer = self.policy.tokenizer
        options: dict[str, object] = {"max_tokens": max_new_tokens, "temperature": temperature, **_NEUTRAL}
        options |= {"model": self._version if self._is_adapter else self._model, "cache_salt": self._version}
        options |= {"stop_token_ids": tokenizer.stop_ids, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
        options["logit_bias"] = dict.fromkeys(range(tokenizer.size, self.policy.config.vocab_size), -100)  # no tokens
        counts = Counter(map(tuple, prompts))
        seeds = torch.randint(2**48, (len(counts),)).tolist()  # far apart, since a request's sample i takes seed + i

        def group(prompt: tuple[int, ...], seed: int) -> list[Tokens]:
            reply = self._request("/v1/completions", options | {"prompt": prompt, "n": counts[prompt], "seed": seed})
            episodes = []
            for choice in sorted(reply["choices"], key=lambda choice: choice["index"]):
                answer = choice["token_ids"]
                if len(answer) < max_new_tokens and answer[-1] not in tokenizer.stop_ids:
                    raise self._failure("it cut a response short, as a limit in a generation config does")
                episodes.append(Tokens.join(list(prompt), answer))
                episodes[-1].sampled = choice["logprobs"]["token_logprobs"]
            return episodes

        def all_groups() -> list[Tokens]:
            with ThreadPoolExecutor(256) as pool:
                groups = dict(zip(counts, pool.map(group, counts, seeds), strict=True))
            return [groups[tuple(prompt)].pop() for prompt in prompts]

        return self._on_main(all_groups)

    def _send_weights(self) -> None:
        sums = [local(weight).sum(dtype=torch.float64) for weight in self.policy.parameters() if weight.requires_grad]
        fingerprint = self._workers.gather(torch.stack(sums).tolist())
        if fingerprint == self._sent:
            return
        start = time.perf_counter()
        earlier, self._version = self._version, uuid.uuid4().hex
        folder = Path(self._scratch.name, self._version).resolve()
        self._write(folder)

        def load() -> None:
            if self._is_adapter:
                self._request("/v1/load_lora_adapter", {"lora_name": self._version, "lora_path": str(folder)})
            else:
                self._request("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
            if earlier and self._is_adapter:
                self._request("/v1/unload_lora_adapter", {"lora_name": earlier})
            if earlier:
                shutil.rmtree(folder.with_name(earlier))

        self._on_main(load)
        self._sent = fingerprint
        self._send_seconds.append(time.perf_counter() - start)

    def take_metrics(self) -> dict[str, float]:
        """For the log: the seconds spent on sending weights since the last call, if any were sent."""
        seconds, self._send_seconds = self._send_seconds, []
        return {"send_seconds": sum(seconds)} if seconds else {}

    def _request(self, path: str, body: object = None) -> Any:
        sent = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, sent, {"Content-Type": "application/json"})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # no prompt goes to a proxy
        try:
            with opener.open(request, timeout=self.flags.vllm_timeout) as reply:
                return json.load(reply) if "json" in reply.headers.get_content_type() else None
        except urllib.error.HTTPError as error:
            raise self._failure(
                f"it refused {path}: {error.code} {error.read(300).decode(errors='replace')!r}"
            ) from None

    def _on_main(self, action: Callable[[], _Result]) -> _Result:
        def explained() -> _Result:
            try:
                return action()
            except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
                raise self._failure(f"no usable answer ({console.first_line(error)})") from None

        return self._workers.on_main(explained)

    def _failure(self, cause: str) -> StepError:
        return StepError(f"--vllm-url {self._url}: {cause}. {self._advice}")
