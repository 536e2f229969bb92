"""The flags for sampling with vLLM, and the `vllm serve` command that suits a run."""

import json
import os
import re
import shlex
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import transformers

from plainrlhf import data
from plainrlhf.console import FREE_ON_RESUME, NOT_INHERITED, Positive, UserError
from plainrlhf.models._drawing import Reshape
from plainrlhf.models._flags import Flags
from plainrlhf.models._origin import has_4bit_base

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # --max-lora-rank takes nothing between these

# vLLM would take a whole GPU. The server needs 2 bytes for each weight, and training all weights needs 16.
_GPU_SHARE = 0.3
# Under LoRA the server and the trainer each hold one frozen model, so they need about as much as each other.
_GPU_SHARE_WITH_LORA = 0.45


@dataclass
class ServerFlags:
    """Sampling with vLLM."""

    vllm_url: Annotated[str | None, FREE_ON_RESUME, NOT_INHERITED] = None
    """Sample from this server, as in: http://127.0.0.1:8000. --dry-run prints the command that starts it."""
    vllm_sync_dir: Annotated[str | None, FREE_ON_RESUME, NOT_INHERITED] = None
    """Where the weights are written for the server to read. By default, the system's folder for temporary files."""
    vllm_timeout: Annotated[Positive, FREE_ON_RESUME, NOT_INHERITED] = 600.0
    """Seconds that the server may take for a request. After that the run is saved and ends."""

    def __post_init__(self) -> None:
        if not self.vllm_url:
            if self.vllm_sync_dir or self.vllm_timeout != ServerFlags.vllm_timeout:
                raise UserError("--vllm-sync-dir and --vllm-timeout need --vllm-url.")
        elif not re.fullmatch(r"https?://[^/]+:\d{1,5}(/.*)?", self.vllm_url):
            raise UserError(f"--vllm-url {self.vllm_url}: write it with its port, as in: http://127.0.0.1:8000")
        elif not os.path.isdir(self.vllm_sync_dir or "."):
            raise UserError(f"--vllm-sync-dir {self.vllm_sync_dir}: no such folder.")

    def check_can_sample(self, reshape: Reshape | None) -> None:
        """The server cannot run a script's function, and under top-p its log-probs are those of the nucleus alone."""
        if self.vllm_url and reshape:
            raise UserError("--vllm-url does not go with --top-p, or with a script's own `reshape`. Drop one of them.")


def server_command(url: str, flags: Flags, max_length: int) -> str:
    """The shell command that starts a server for this run, with room for the trainer on the same GPU."""
    base = data.base_model(flags.model)
    rank = _saved_rank(flags.model) if base else flags.lora_rank
    words = [
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" if rank else "VLLM_SERVER_DEV_MODE=1",
        f"vllm serve {shlex.quote(base or flags.model)}",
        "--host 127.0.0.1",  # the endpoints that load weights have no authentication
        f"--port {urllib.parse.urlsplit(url).port}",
        f"--max-model-len {max_length}",
        "--generation-config vllm",
        "--logprobs-mode processed_logprobs",  # by default the log-probs ignore the temperature
        f"--gpu-memory-utilization {_GPU_SHARE_WITH_LORA if rank else _GPU_SHARE}",
    ]
    if rank:
        words.append(f"--enable-lora --max-lora-rank {_max_lora_rank(rank)}")
    if flags.load_in_4bit or (base and has_4bit_base(flags.model)):
        words.append("--quantization bitsandbytes")
    if flags.trust_remote_code:
        words.append("--trust-remote-code")
    return " ".join(words)


def _saved_rank(adapter: str) -> int:
    """The largest rank in a saved adapter, whose layers may each have their own."""
    config = json.loads(Path(transformers.utils.find_adapter_config_file(adapter)).read_bytes())
    layer_ranks = config.get("rank_pattern") or {}
    return max([config.get("r", 0), *layer_ranks.values()])


def _max_lora_rank(rank: int) -> int:
    if rank > max(_LORA_RANKS):
        raise UserError(f"vLLM takes adapters of a rank up to {max(_LORA_RANKS)}, and not {rank}. Drop --vllm-url.")
    return min(allowed for allowed in _LORA_RANKS if allowed >= rank)
