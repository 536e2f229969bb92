"""This process and the others: its device, its precision, and models and gradients across them."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from plainrlhf.console import Count, StepError, UserError
from plainrlhf.parallel import _cpu, _memory, _placing
from plainrlhf.parallel._scaler import LossScaler
from plainrlhf.parallel._split import Item, Split
from plainrlhf.records import Pair, Size

_Value = TypeVar("_Value")
_Module = TypeVar("_Module", bound=nn.Module)
_Result = TypeVar("_Result", bound=Tensor | tuple[Tensor, ...] | dict[str, Tensor])
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LONGEST_WAIT = datetime.timedelta(hours=12)  # for the main process, which may be saving or asking a slow reward
CPU_TOKENS = 1024


@dataclass
class Flags:
    """Memory and speed."""

    micro_batch_tokens: Count | None = None
    """Tokens a forward pass: what fits a GPU's free memory, and 1,024 on a CPU. It never changes the gradient."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The dtype of the computation; trained weights stay fp32. auto is bf16 on CUDA (fp16 on older GPUs), else fp32."""
    fsdp: bool = False
    """Shard weights, gradients and optimizer state over the processes."""
    torch_compile: Literal["auto", "on", "off"] = "auto"
    """auto compiles the head on CUDA, and the layers too where the run is long enough to repay it."""
    plain_kernels: bool = False
    """Use transformers' own padding, attention and KV cache, and compile nothing."""


def _compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return _DTYPES[precision]
    if device.type != "cuda":
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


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
        self.compute_dtype = _compute_dtype(flags.precision, self.device)
        self.scaler = LossScaler(self.device, enabled=self.compute_dtype == torch.float16)
        self.inputs: dict[str, str] = {}  # a fingerprint of each model and reward file that has been loaded
        self.loads_weights = True  # or models are only outlines, on torch's meta device
        self.planned_tokens = 0.0  # through the trained model in the whole run, at most
        self.planned_decode_steps = 0
        self.open_splits: list[Split[Any]] = []  # the outermost first
        self.micro_batch_tokens = flags.micro_batch_tokens or CPU_TOKENS
        self.trained: list[nn.Module] = []
        self.passes: list[Any] = []  # of the first trained model since the last update, if it has a use for them
        self.server: Any = None  # which samples for the trained model, with --vllm-url
        self.has_just_sampled = False  # with the weights that it has now
        self._conclude_passes: Callable[[], dict[str, float]] = dict
        self.metrics: list[dict[str, float]] = []  # of those passes, for each update that is not yet logged
        self._in_ddp: list[nn.Module] = []

    def prepare(self, model: _Module) -> _Module:
        """Put a model on the device, and try its fast paths there. It is in DDP if trained, or sharded under --fsdp."""
        self._place(model)
        if choose_paths := getattr(model, "choose_paths", None):
            choose_paths(self)
        if self.count == 1 and self.device.type == "cpu":
            _cpu.tune(model)
        prepared = model
        if any(weight.requires_grad for weight in model.parameters()):
            self.trained.append(model)
            if self.count > 1 and not self.flags.fsdp:
                prepared = self.accelerator.prepare_model(model, device_placement=False)
                self._in_ddp.append(prepared)
            if len(self.trained) == 1 and (follow_passes := getattr(model, "follow_passes", None)):
                self._conclude_passes = follow_passes(prepared, self)
        if self.device.type != "cpu" and not self.flags.micro_batch_tokens:
            free = min(self.gather(_memory.free_memory(self.device)))
            shards = self.count if self.flags.fsdp else 1
            self.micro_batch_tokens = _memory.tokens_that_fit(free, self.trained or [model], shards)
        return prepared

    def _place(self, model: nn.Module) -> None:
        if self.flags.fsdp:
            _placing.shard(model, self.device, self.count, self.compute_dtype)
            return
        if hasattr(model, "autocast") and self.compute_dtype != torch.float32:
            _placing.cast_frozen_layers(model, self.compute_dtype)
        model.to(self.device)

    @staticmethod
    def unwrap(model: _Value) -> _Value:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            return model.module
        return model

    def split(self, items: Sequence[Item], sizes: Sequence[int | Size] | None = None, budget: int = 1) -> Split[Item]:
        """Micro-batches of at most `budget` times --micro-batch-tokens. `sizes` are the items' tokens, or `.size`."""
        pads = not all(getattr(model, "packed", True) for model in self.trained)
        if sizes is None:
            sizes = [item.padded_size if pads and isinstance(item, Pair) else cast(Any, item).size for item in items]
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
        """`function(items)` with no gradient, in micro-batches. It gives a tensor, or a tuple or a dict of them."""
        split = self.split(items, sizes, budget)
        for micro_batch in split:
            with split.retrying():
                tensors, structure = tree_flatten(function(micro_batch))
                split.keep(**{str(number): tensor for number, tensor in enumerate(tensors)})
        return tree_unflatten(split.gather().values(), structure)

    @contextlib.contextmanager
    def without_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for model in self._in_ddp:
                stack.enter_context(self.accelerator.no_sync(model))
            yield

    def add_gradients(self, loss: Tensor) -> None:
        summed = loss.to(self.device) * self.count  # DDP and FSDP average over the processes
        self.accelerator.backward(self.scaler.scale(summed))

    def gather(self, value: _Value) -> list[_Value]:
        """Each process's value, the main one's first."""
        from accelerate.utils import gather_object

        return gather_object([value])

    def on_main(self, action: Callable[[], _Value]) -> _Value:
        """The main process's result, or its `StepError`, on every process. Inside a split, each has its own."""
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
        """Clip the whole batch's true gradient, unless `max_norm` is 0. Gives its norm before clipping."""
        self.metrics.append(self._conclude_passes())
        self.scaler.unscale(optimizer)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        grads = [weight.grad for weight in weights if weight.grad is not None]
        norm = float(_placing.unsharded(nn.utils.get_total_norm(grads)))
        if 0 < max_norm < norm:
            torch._foreach_mul_(grads, max_norm / (norm + 1e-6))
        return norm
