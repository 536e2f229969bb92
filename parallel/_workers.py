"""This process and the others: its device, its precision, and models and gradients across them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from console import Count, UserError
from parallel import _cpu, _placing
from parallel._released import ImplicitSplit
from parallel._split import Split

_Item = TypeVar("_Item")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Flags:
    """Memory and speed."""

    micro_batch_tokens: Count | None = None
    """Tokens a forward pass: what fits the free memory on CUDA, else 1,024. It never changes the gradient."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the computation; trained weights stay fp32. auto is bf16 on CUDA (fp16 on older cards), else fp32."""
    fsdp: bool = False
    """Shard weights, gradients and optimizer state over the processes."""
    torch_compile: Literal["auto", "on", "off"] = "auto"
    """auto compiles the log-softmax on CUDA, and the layers too where the run is long enough to repay it."""
    plain_kernels: bool = False
    """Use transformers' own padding, attention and KV cache, and compile nothing."""


class Workers(ImplicitSplit):
    """This process, and its view of the others."""

    def __init__(self, flags: Flags) -> None:
        import accelerate

        self.flags = flags
        ddp = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
        on_cpu = not (torch.cuda.is_available() or torch.backends.mps.is_available())
        # The models autocast themselves, because sampling and frozen models need it too.
        self.accelerator = accelerate.Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=[ddp])
        self.device = torch.device("cpu") if on_cpu else self.accelerator.device
        self.count, self.is_main = self.accelerator.num_processes, self.accelerator.is_main_process
        self.rank: int = self.accelerator.process_index
        if flags.fsdp and self.count == 1:
            raise UserError("--fsdp needs several processes. Start with: torchrun --nproc-per-node N SCRIPT ...")
        if self.accelerator.distributed_type in ("FSDP", "DEEPSPEED"):
            raise UserError("The launcher's FSDP and DeepSpeed settings are not used. Drop them, and add --fsdp.")
        cuda = self.device.type == "cuda"
        auto = ("bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16") if cuda else "fp32"
        self.compute_dtype = _DTYPES[auto if flags.precision == "auto" else flags.precision]
        self.scaler = torch.amp.GradScaler(self.device.type, 2.0**10, enabled=self.compute_dtype == torch.float16)
        self._budget = flags.micro_batch_tokens or 1024
        self.inputs: dict[str, str] = {}  # a fingerprint of each model and reward file that has been loaded
        self.planned_tokens = 0  # of the whole run, if it is known
        # Otherwise a model's fast paths are tried in `prepare`, where it is placed.
        self.stays_as_loaded = on_cpu and not (flags.fsdp or flags.plain_kernels or flags.torch_compile == "on")
        self._placed: list[nn.Module] = []  # trained ones
        self._trained: list[nn.Module] = []
        self._pads = False
        self.open_splits: list[Split[Any]] = []  # the outermost first

    def prepare(self, model: Any) -> Any:
        """Put a model on the device: in DDP if it is trained, or sharded under --fsdp."""
        trained = any(weight.requires_grad for weight in model.parameters())
        if self.flags.fsdp:
            _placing.shard(model, self.device, self.count, self.compute_dtype)
        else:
            if hasattr(model, "autocast") and self.compute_dtype != torch.float32:
                _placing.cast_frozen_layers(model, self.compute_dtype)
            model.to(self.device)
        if hasattr(model, "choose_paths") and not (model.is_probed and self.stays_as_loaded):
            model.choose_paths(self)
        if self.count == 1 and self.device.type == "cpu":
            _cpu.tune(model)
        self._pads |= trained and not getattr(model, "packed", True)
        self._placed += [model] * trained
        if trained and self.count > 1 and not self.flags.fsdp:
            self._trained.append(model := self.accelerator.prepare_model(model, device_placement=False))
        if self.device.type == "cuda" and not self.flags.micro_batch_tokens:
            free, shards = min(self.gather(_placing.free_memory(self.device))), self.count if self.flags.fsdp else 1
            self._budget = _placing.tokens_that_fit(free, self._placed or [model], shards)
        return model

    @staticmethod
    def unwrap(model: Any) -> Any:
        return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model

    @contextlib.contextmanager
    def for_sampling(self, policy: Any) -> Iterator[Any]:
        """The bare policy, with its KV cache on and, under --fsdp, its weights gathered once for all tokens."""
        policy = self.unwrap(policy)
        sharded = [module for module in policy.modules() if hasattr(module, "unshard")]
        was_training = policy.hf.training
        policy.hf.eval()
        for module in sharded:
            module.set_reshard_after_forward(False, recurse=False)
        try:
            yield policy
        finally:
            policy.hf.train(was_training)
            for module in sharded:
                module.set_reshard_after_forward(True, recurse=False)
                module.reshard()

    def split(self, items: Sequence[_Item], sizes: Sequence[int] | None = None, budget: int = 1) -> Split[_Item]:
        """Micro-batches of at most `budget` times --micro-batch-tokens. `sizes` are the items' tokens, or `.size`."""
        sizes = [item.size for item in items] if sizes is None else sizes  # type: ignore[attr-defined]
        return Split(self, items, sizes, budget * self._budget, self._pads)

    @torch.no_grad()
    def map(
        self,
        function: Callable[[list[_Item]], Any],
        items: Sequence[_Item],
        sizes: Sequence[int] | None = None,
        budget: int = 1,
    ) -> Any:
        """`function(items)` with no gradient, in micro-batches. It gives a tensor, or a tuple or a dict of them."""
        split = self.split(items, sizes, budget)
        for micro_batch in split:
            result = function(micro_batch)
            parts = result if isinstance(result, tuple) else (result,)
            split.keep(**(result if isinstance(result, dict) else {str(i): part for i, part in enumerate(parts)}))
        whole = split.gather()
        if isinstance(result, dict):
            return whole
        return tuple(whole.values()) if isinstance(result, tuple) else whole["0"]

    @contextlib.contextmanager
    def without_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for model in self._trained:
                stack.enter_context(self.accelerator.no_sync(model))
            yield

    def add_gradients(self, loss: Tensor) -> None:
        summed = loss.to(self.device) * self.count  # DDP and FSDP average over the processes
        self.accelerator.backward(self.scaler.scale(summed))

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, the main one's first."""
        from accelerate.utils import gather_object

        return gather_object([value])

    def clip_grad_norm(self, optimizer: torch.optim.Optimizer, max_norm: float) -> float:
        """Clip the whole batch's gradient, unless `max_norm` is 0. Gives its norm before clipping."""
        self.scaler.unscale_(optimizer)
        self.scaler.update()
        grads = [
            weight.grad for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None
        ]
        total = nn.utils.get_total_norm(grads)
        norm = float(total.full_tensor() if hasattr(total, "full_tensor") else total)
        if 0 < max_norm < norm:
            torch._foreach_mul_(grads, max_norm / (norm + 1e-6))
        return norm
