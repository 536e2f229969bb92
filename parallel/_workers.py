"""This process and the others: its device, its precision, and models and gradients across them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from console import Count, UserError
from parallel import _cpu
from parallel._released import ImplicitSplit
from parallel._split import Split

_Item = TypeVar("_Item")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Flags:
    """Memory and speed."""

    micro_batch_tokens: Count | None = None
    """Tokens a forward pass: 4,096 on CUDA, else 1,024. It never changes the gradient."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the computation; trained weights stay fp32. auto is bf16 on CUDA (fp16 on older cards), else fp32."""
    fsdp: bool = False
    """Shard weights, gradients and optimizer state over the processes."""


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
        self._budget = flags.micro_batch_tokens or (4096 if cuda else 1024)
        self._trained: list[nn.Module] = []
        self._pads = False
        self.open_splits: list[Split[Any]] = []  # the outermost first

    def prepare(self, model: Any) -> Any:
        """Put a model on the device: in DDP if it is trained, or sharded under --fsdp."""
        trained = any(weight.requires_grad for weight in model.parameters())
        self._pads |= trained and not getattr(model, "packed", True)
        if self.flags.fsdp:
            return self._shard(model)
        if self.count == 1 and self.device.type == "cpu":
            _cpu.tune(model)
        if not trained or self.count == 1:
            return model.to(self.device)
        self._trained.append(self.accelerator.prepare_model(model.to(self.device), device_placement=False))
        return self._trained[-1]

    def _shard(self, model: Any) -> Any:
        # Given an FSDP plugin on CPU, accelerate quietly runs DDP. This runs the same code on every device.
        from torch.distributed import device_mesh, fsdp

        mesh = device_mesh.init_device_mesh(self.device.type, (self.count,))
        layer_types = getattr(getattr(model, "core", None), "_no_split_modules", None) or []
        for module in [*(layer for layer in model.modules() if type(layer).__name__ in layer_types), model]:
            fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True)
        for method in getattr(model, "entry_points", ()):
            fsdp.register_fsdp_forward_method(model, method)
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
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        if 0 < max_norm < norm:
            for weight in weights:
                if weight.grad is not None:
                    weight.grad.mul_(max_norm / (float(norm) + 1e-6))
        return float(norm)
