"""This process and the others: its device, its precision, and models and gradients across them."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from plainrlhf.console import FREE_ON_RESUME, Count, StepError, UserError
from plainrlhf.parallel import _cpu, _memory, _placing
from plainrlhf.parallel._scaler import LossScaler
from plainrlhf.parallel._split import Item, Split
from plainrlhf.parallel._tunable import TunableModel, Workload
from plainrlhf.records import Pair, Size

_Value = TypeVar("_Value")
_Module = TypeVar("_Module", bound=nn.Module)
_Result = TypeVar("_Result", bound=Tensor | tuple[Tensor, ...] | dict[str, Tensor])
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LONGEST_WAIT = datetime.timedelta(hours=12)  # the main process may be saving, or waiting for a slow reward
CPU_TOKENS = 1024


@dataclass
class Flags:
    """Memory and speed."""

    micro_batch_tokens: Annotated[Count | None, FREE_ON_RESUME] = None
    """Tokens in a forward pass: by default what fits the GPU, or 1,024 on a CPU. It never changes the gradient."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The dtype of the computation. auto is bf16 on CUDA, fp16 on older GPUs, else fp32. Trained weights stay fp32."""
    fsdp: Annotated[bool, FREE_ON_RESUME] = False
    """Shard weights, gradients and optimizer state over the processes."""
    torch_compile: Annotated[Literal["auto", "on", "off"], FREE_ON_RESUME] = "auto"
    """auto compiles the head on CUDA, and the layers too where the run is long enough to repay it."""
    plain_kernels: Annotated[bool, FREE_ON_RESUME] = False
    """Use transformers' own padding, attention and KV cache, and compile nothing."""


def _compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return _DTYPES[precision]
    if device.type != "cuda":
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


def _size_of(item: Any, is_padded: bool) -> int:
    if is_padded and isinstance(item, Pair):
        return item.padded_size
    return item.size


class Workers:
    """This process, and its view of the others."""

    def __init__(self, flags: Flags) -> None:
        import accelerate

        ddp = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
        on_cpu = not (torch.cuda.is_available() or torch.backends.mps.is_available())
        group = accelerate.InitProcessGroupKwargs(timeout=_LONGEST_WAIT)
        # The models autocast themselves, because sampling and frozen models need it too.
        self.accelerator = accelerate.Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=[ddp, group])
        self.count: int = self.accelerator.num_processes
        self.rank: int = self.accelerator.process_index
        self.is_main: bool = self.accelerator.is_main_process
        if flags.fsdp and self.count == 1:
            raise UserError("--fsdp needs several processes. Start with: torchrun --nproc-per-node N SCRIPT ...")
        if self.accelerator.distributed_type in ("FSDP", "DEEPSPEED"):
            raise UserError("The launcher's FSDP and DeepSpeed settings are not used. Drop them, and add --fsdp.")

        self.flags = flags
        self.device: torch.device = torch.device("cpu") if on_cpu else self.accelerator.device
        if self.device.type == "cuda":  # cuDNN's attention takes half a second to plan each new shape of a batch
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.compute_dtype = _compute_dtype(flags.precision, self.device)
        self.scaler = LossScaler(self.device, enabled=self.compute_dtype == torch.float16)
        self.open_splits: list[Split[Any]] = []  # the loops over a split that are running now, the outermost first
        self.micro_batch_tokens = flags.micro_batch_tokens or CPU_TOKENS
        self.trained: list[nn.Module] = []  # the prepared models that have weights to train
        self._in_ddp: list[nn.Module] = []

    def prepare(self, model: _Module, workload: Workload | None = None) -> _Module:
        """Put a model on the device, and try its fast paths there.

        With several processes, a trained model is wrapped in DDP, and under --fsdp every model is sharded. Given the
        run's `workload`, a model's layers are compiled if that repays its time.
        """
        self._place(model)
        if isinstance(model, TunableModel):
            model.choose_paths(self, workload or Workload())
        if self.count == 1 and self.device.type == "cpu":
            _cpu.tune(model)
            if isinstance(model, TunableModel) and not (model.is_compiled or self.flags.plain_kernels):
                _cpu.use_faster_kernels(model, self.compute_dtype)
        prepared = model
        if any(weight.requires_grad for weight in model.parameters()):
            self.trained.append(model)
            if self.count > 1 and not self.flags.fsdp:
                prepared = self.accelerator.prepare_model(model, device_placement=False)
                self._in_ddp.append(prepared)
        if self.device.type != "cpu" and not self.flags.micro_batch_tokens:
            free = min(self.gather(_memory.free_memory(self.device)))
            shards = self.count if self.flags.fsdp else 1
            self.micro_batch_tokens = _memory.tokens_that_fit(free, self.trained or [model], shards)
        return prepared

    def _place(self, model: nn.Module) -> None:
        if self.flags.fsdp:
            _placing.shard(model, self.device, self.count, self.compute_dtype)
            return
        if isinstance(model, TunableModel) and self.compute_dtype != torch.float32:
            _placing.cast_frozen_layers(model, self.compute_dtype)
        model.to(self.device)

    @staticmethod
    def unwrap(model: _Value) -> _Value:
        """The model without the DDP wrapper that `prepare` may have put around it."""
        if isinstance(model, nn.parallel.DistributedDataParallel):
            return model.module
        return model

    def split(self, items: Sequence[Item], sizes: Sequence[int | Size] | None = None, budget: int = 1) -> Split[Item]:
        """Share the items out over the processes, in micro-batches of at most `budget` times --micro-batch-tokens.

        `sizes` are the items' lengths in tokens. By default each item is asked for its `.size`.
        """
        pads = any(isinstance(model, TunableModel) and not model.is_packing for model in self.trained)
        if sizes is None:
            sizes = [_size_of(item, pads) for item in items]
        whole_sizes = [size if isinstance(size, Size) else Size(size) for size in sizes]
        return Split(self, items, whole_sizes, budget, pads)

    @torch.no_grad()
    def map(
        self,
        function: Callable[[list[Item]], _Result],
        items: Sequence[Item],
        sizes: Sequence[int | Size] | None = None,
        budget: int = 1,
    ) -> _Result:
        """Compute `function(items)` with no gradient, in micro-batches, and give the whole result to every process.

        The function has to give a tensor with a row for each item, or a tuple or a dict of such tensors.
        """
        split = self.split(items, sizes, budget)
        for micro_batch in split:
            with split.retrying():
                tensors, structure = tree_flatten(function(micro_batch))
                split.keep(**{str(number): tensor for number, tensor in enumerate(tensors)})
        return tree_unflatten(split.gather().values(), structure)

    @contextlib.contextmanager
    def without_sync(self) -> Iterator[None]:
        """Backward passes in this block keep their gradients on their own process."""
        with contextlib.ExitStack() as stack:
            for model in self._in_ddp:
                stack.enter_context(self.accelerator.no_sync(model))
            yield

    def add_gradients(self, loss: Tensor) -> None:
        """Run the backward pass. DDP and FSDP average over the processes, so the factor makes that a sum."""
        summed = loss.to(self.device) * self.count
        self.accelerator.backward(self.scaler.scale(summed))

    def gather(self, value: _Value) -> list[_Value]:
        """Each process's value, the main one's first."""
        from accelerate.utils import gather_object

        return gather_object([value])

    def on_main(self, action: Callable[[], _Value]) -> _Value:
        """Run `action` on the main process, and give its result or raise its `StepError` on every process.

        Inside the loop over a split the processes hold different items, so there each one runs its own `action`.
        """
        asker = self.rank if self.open_splits else 0
        outcome: Any = None
        if self.rank == asker:
            try:
                outcome = action()
            except StepError as error:
                outcome = error
        outcomes = self.gather(outcome)
        for each in outcomes:
            if isinstance(each, StepError):
                raise each
        return outcomes[asker]

    def clip_grad_norm(self, optimizer: torch.optim.Optimizer, max_norm: float) -> float:
        """Clip the gradient, unless `max_norm` is 0, and give its norm before clipping.

        Under fp16 the backward pass works on a loss that is scaled up, and this takes that scale off first.
        """
        self.scaler.unscale(optimizer)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        grads = [weight.grad for weight in weights if weight.grad is not None]
        norm = float(_placing.unsharded(nn.utils.get_total_norm(grads)))
        if 0 < max_norm < norm:
            torch._foreach_mul_(grads, max_norm / (norm + 1e-6))
        return norm
