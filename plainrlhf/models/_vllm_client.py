"""vLLM's HTTP endpoints. Each reply is checked here, and a bad one raises `ServerError`."""

import contextlib
import json
import math
import urllib.error
import urllib.request
from collections.abc import Iterator
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from plainrlhf import console
from plainrlhf.models._vllm_setup import ServerFlags
from plainrlhf.records import Tokens

UNCHANGED = "default"  # the weight version of a server that has only ever held the model that it was started with

# The model's generation config would fill in whatever a request leaves out.
_NEUTRAL = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_MOST_BIASED_IDS = 1024  # vLLM's limit on `logit_bias`


class ServerError(Exception):
    """The server failed, or gave a reply that cannot be used. `status` is the HTTP status of a refusal."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class ServedModel(NamedTuple):
    name: str
    context: int  # the most tokens in a prompt and its response together


class SamplingOptions(NamedTuple):
    """What all the requests for one batch have in common."""

    model: str  # the name of the served model or of an adapter
    cache_salt: str  # the server's prefix cache outlives its weights, so each set of weights needs a new salt
    max_new_tokens: int
    temperature: float
    stop_ids: list[int]
    token_count: int  # the size of the tokenizer's vocabulary
    embedding_rows: int  # the size of the model's, which may be padded with ids that are no tokens


class Client:
    def __init__(self, flags: ServerFlags) -> None:
        self.url = str(flags.vllm_url).rstrip("/").removesuffix("/v1")
        self._flags = flags
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # no prompt goes to a proxy

    def served_model(self) -> ServedModel:
        with _reading("/v1/models"):
            model = self._request("/v1/models")["data"][0]
            return ServedModel(model["id"], int(model["max_model_len"]))

    def weight_version(self) -> str:
        """The label that was last given to the server's weights."""
        try:
            with _reading("/weight_info"):
                return self._request("/weight_info")["weight_version"]
        except ServerError as error:
            # Outside its development mode a server has neither this endpoint nor the one that replaces its weights.
            if error.status == HTTPStatus.NOT_FOUND:
                return UNCHANGED
            raise

    def set_weight_version(self, label: str) -> None:
        self._request("/update_weight_version", {"new_version": label})

    def load_weights(self, folder: Path) -> None:
        self._request("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})

    def load_adapter(self, name: str, folder: Path) -> None:
        self._request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> None:
        self._request("/v1/unload_lora_adapter", {"lora_name": name})

    def complete(self, prompt: list[int], count: int, seed: int, options: SamplingOptions) -> list[Tokens]:
        """The prompt with each of `count` responses. vLLM draws response i with the seed `seed + i`."""
        padding_ids = range(options.token_count, options.embedding_rows)
        body = {
            "model": options.model,
            "cache_salt": options.cache_salt,
            "prompt": prompt,
            "n": count,
            "seed": seed,
            "max_tokens": options.max_new_tokens,
            "temperature": options.temperature,
            "stop_token_ids": options.stop_ids,
            "ignore_eos": True,  # so that only our stop ids end a response
            "logit_bias": dict.fromkeys(padding_ids[:_MOST_BIASED_IDS], -100),
            "return_token_ids": True,
            "logprobs": 0,  # the log-prob of each drawn token, and of no other
            **_NEUTRAL,
        }
        with _reading("/v1/completions"):
            choices = self._request("/v1/completions", body)["choices"]
            if len(choices) != count:
                raise ServerError(f"it gave {len(choices)} responses where {count} were asked for")
            choices.sort(key=lambda choice: choice["index"])
            return [_episode(prompt, choice, options) for choice in choices]

    def _request(self, path: str, body: object = None) -> Any:
        """POST `body`, or GET if there is none. Gives the reply's JSON, or None for a reply of another type."""
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, content, {"Content-Type": "application/json"})
        try:
            with self._opener.open(request, timeout=self._flags.vllm_timeout) as reply:
                return json.load(reply) if "json" in reply.headers.get_content_type() else None
        except urllib.error.HTTPError as error:
            reason = error.reason
            with contextlib.suppress(OSError, HTTPException):
                reason = error.read(300).decode(errors="replace")
            raise ServerError(f"it refused {path}: {error.code} {reason!r}", error.code) from None
        except (OSError, HTTPException, ValueError) as error:
            raise ServerError(f"no usable answer to {path} ({console.first_line(error)})") from None


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    """Turn a missing field, or one of the wrong type, into a `ServerError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{type(error).__name__}: {console.first_line(error)}"
        raise ServerError(f"its reply to {path} is not in vLLM's format ({cause})") from None


def _episode(prompt: list[int], choice: dict[str, Any], options: SamplingOptions) -> Tokens:
    response = choice["token_ids"]
    logprobs = choice["logprobs"]["token_logprobs"]
    if not 0 < len(response) <= options.max_new_tokens:
        raise ServerError(f"it gave a response of {len(response)} tokens, where the limit is {options.max_new_tokens}")
    if not all(type(token) is int and 0 <= token < options.embedding_rows for token in response):
        raise ServerError("it gave a token id outside the model's vocabulary")
    if len(response) < options.max_new_tokens and response[-1] not in options.stop_ids:
        raise ServerError("it cut a response short, as a limit in a generation config does")
    if len(logprobs) != len(response):
        raise ServerError(f"it gave {len(logprobs)} log-probs for {len(response)} tokens")
    if not all(isinstance(logprob, int | float) and math.isfinite(logprob) for logprob in logprobs):
        raise ServerError("it gave a log-prob that is not a finite number")
    episode = Tokens.join(prompt, response)
    episode.sampled = [float(logprob) for logprob in logprobs]
    return episode
