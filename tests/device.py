"""A pretended accelerator. It computes on the CPU, and marks the storage of each tensor that is said to be on it.

It refuses an operation that mixes devices, counts the bytes alive and the host syncs, and runs out of memory at a set
size. It says nothing of a real card's kernels, rounding or speed.
"""

import contextlib
import dataclasses
import functools
import operator
import types
import weakref

import accelerate
import bitsandbytes  # noqa: F401 (now, while it can see that there is no CUDA)
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from plainrlhf.models import _activations

CPU = torch.device("cpu")
aten = torch.ops.aten
_SYNCS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal", "is_nonzero"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@dataclasses.dataclass
class Profile:
    kind: str
    gigabytes: float
    capability: tuple[int, int] = (0, 0)
    processors: int = 0


PROFILES = {
    "H100": Profile("cuda", 85, (9, 0), 132),
    "RTX 3090": Profile("cuda", 25.4, (8, 6), 82),
    "T4": Profile("cuda", 15.8, (7, 5), 40),
    "MPS": Profile("mps", 22.9),
}


def _visible(queries, keys, edges, starts, used, causal, left):
    visible = torch.zeros(queries, keys, dtype=torch.bool)
    for first, end, start, count in zip(
        edges.tolist(), edges[1:].tolist(), starts.tolist(), used.tolist(), strict=False
    ):
        for query in range(first, end):
            last = count - (end - query) if causal else count - 1  # aligned to the last key
            visible[query, start + (max(last - left, 0) if left >= 0 else 0) : start + last + 1] = True
    return visible


def _attention_weights(q, k, edges, starts, used, causal, left, scale):
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float().repeat_interleave(q.shape[1] // k.shape[1], 1))
    return (
        (scores * scale)
        .masked_fill(~_visible(len(q), len(k), edges, starts, used, causal, left), -torch.inf)
        .softmax(-1)
    )


@torch.library.custom_op("tests::flash", mutates_args=())
def _flash(
    inputs: list[torch.Tensor], layout: list[torch.Tensor], causal: bool, left: int, scale: float
) -> torch.Tensor:
    q, k, v = inputs
    with torch.autocast("cpu", enabled=False):
        weights = _attention_weights(q, k, *layout, causal, left, scale)
        return (
            torch.einsum("hqk,khd->qhd", weights, v.float().repeat_interleave(q.shape[1] // v.shape[1], 1))
            .to(q.dtype)
            .contiguous()
        )


@torch.library.custom_op("tests::flash_backward", mutates_args=())
def _flash_backward(
    grad: torch.Tensor, saved: list[torch.Tensor], causal: bool, left: int, scale: float
) -> list[torch.Tensor]:
    q, k, v, *layout = saved
    share = q.shape[1] // k.shape[1]
    with torch.autocast("cpu", enabled=False):
        weights = _attention_weights(q, k, *layout, causal, left, scale)
        of_weights = torch.einsum("qhd,khd->hqk", grad.float(), v.float().repeat_interleave(share, 1))
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale
        of_q = torch.einsum("hqk,khd->qhd", of_scores, k.float().repeat_interleave(share, 1))
        of_k = torch.einsum("hqk,qhd->khd", of_scores, q.float()).unflatten(1, (-1, share)).sum(2)
        of_v = torch.einsum("hqk,qhd->khd", weights, grad.float()).unflatten(1, (-1, share)).sum(2)
    return [each.to(q.dtype).contiguous() for each in (of_q, of_k, of_v)]


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[0], *inputs[1])
    ctx.settings = inputs[2:]


_flash.register_fake(lambda inputs, *unused: inputs[0].new_empty(inputs[0].shape))
_flash.register_autograd(
    lambda ctx, grad: (_flash_backward(grad, list(ctx.saved_tensors), *ctx.settings), [None] * 3, None, None, None),
    setup_context=_save,
)


def flash(q, k, v, edges, starts, max_q, max_k, dropout, causal, debug, scale, seqused_k=None, **window):
    """FlashAttention's contract, in plain torch."""
    used = starts.diff() if seqused_k is None else seqused_k
    assert {edges.dtype, starts.dtype, used.dtype} == {torch.int32} and len(edges) == len(starts) == len(used) + 1
    return (_flash([q, k, v], [edges, starts, used], causal, window.get("window_size_left", -1), scale),)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, is_arriving):
        ctx.way_back = device, not is_arriving
        return device.copied(tensor, is_arriving)

    @staticmethod
    def backward(ctx, grad):
        device, is_arriving = ctx.way_back
        return device.copied(grad, is_arriving), None, None


class _Functions(TorchFunctionMode):
    """What Python code sees and asks of devices."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, function, classes, args=(), kwargs=None):
        device, kwargs = self._device, dict(kwargs or {})
        name = getattr(function, "__name__", "")
        is_there = bool(args) and device.holds(args[0])
        if name == "__get__" and is_there:
            kind = device.place.type
            facts = {"device": device.place, "is_cpu": False, "is_cuda": kind == "cuda", "is_mps": kind == "mps"}
            if function.__self__.__name__ in facts:
                return facts[function.__self__.__name__]
        if name in ("to", "cpu", "cuda") and not args[0].is_meta:
            return self._to(args[0], *({"cpu": [CPU], "cuda": [device.place]}.get(name, args[1:])), **kwargs)
        if is_there and name in ("numpy", "__array__"):
            raise TypeError("can't convert a tensor on the device to numpy")
        if is_there and name == "tolist":
            device.sync()
        if name == "scaled_dot_product_attention" and is_there and args[0].shape[-3] != args[1].shape[-3]:
            device.events.add("grouped attention")

        asked = torch.device(kwargs["device"]) if kwargs.get("device") is not None else None
        if asked and asked.type == device.place.type:
            made = function(*args, **kwargs | {"device": CPU})
            if name in ("tensor", "as_tensor"):
                return self._to(made, device.place)
            device.allocate(made)
            return made
        if asked == CPU and is_there and name in ("as_tensor", "tensor"):
            args = (self._to(args[0], CPU), *args[1:])
        with device.inside(any(map(device.holds, tree_leaves((args, kwargs))))):
            return function(*args, **kwargs)

    def _to(self, tensor, *args, copy=False, **kwargs):
        device = self._device
        if args and isinstance(args[0], torch.Tensor):
            args = (device.place if device.holds(args[0]) else args[0].device, args[0].dtype)
        place, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if place and place.type == "meta":
            return tensor.to(place, dtype)
        if place and (is_arriving := place != CPU) != device.holds(tensor):
            if non_blocking and place.type == "mps":
                device.events.add("a copy that may outlive its source")
            if is_arriving:  # converted on the host first
                return _Move.apply(tensor.to(dtype or tensor.dtype), device, True)
            tensor = _Move.apply(tensor, device, False)
        return tensor.to(dtype or tensor.dtype, copy=copy)


class _Operations(TorchDispatchMode):
    """Where each kernel's inputs and outputs are."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operation, classes, args=(), kwargs=None):
        device, kwargs = self._device, kwargs or {}
        name = operation.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_there = any(map(device.holds, tensors))
        if device.is_unobserved or any(each.is_meta for each in tensors):
            return operation(*args, **kwargs)
        if is_there:
            self._check(name, args, tensors)
        if device.recording:
            device.recording.before(operation, args)
        result = operation(*args, **kwargs)

        outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and not each.is_meta]
        if name != "copy_" and is_there:
            list(map(device.allocate, outputs))
        elif (device.is_inside or torch._C._current_graph_task_id() >= 0) and all(map(device.is_undecided, tensors)):
            device.undecided.update(each.untyped_storage() for each in outputs)
        if device.recording:
            device.recording.note(operation, args, kwargs, result)
        return result

    def _check(self, name, args, tensors):
        device = self._device
        indices = [each for each in args[1] if each is not None] if name in _INDEXING else []
        if (
            name in _SYNCS
            or any(each.dtype == torch.bool for each in indices)
            or (name == "copy_" and not device.holds(args[0]))
        ):
            device.sync()
        for tensor in tensors:
            if device.is_undecided(tensor):  # C++ made it, on the device of another
                device.allocate(tensor)
            may_be_on_host = (
                not tensor.ndim or not tensor.numel() or name == "copy_" or any(tensor is each for each in indices)
            )
            if not device.holds(tensor) and not may_be_on_host:
                raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
            if device.profile.capability == (7, 5) and tensor.dtype == torch.bfloat16 and "mm" in name:
                raise RuntimeError("this card has no bf16")


class _Graph:
    """As a CUDA graph, it runs nothing while it records, repeats no Python, and keeps none of its inputs alive."""

    def __init__(self, device):
        self._device = device
        self._steps = []

    def capture_begin(self, *pool, **options):
        device = self._device
        device.recording = self
        device.graphs.add(self)
        device.most_graphs = max(device.most_graphs, len(device.graphs))
        self._made, self._count, self._overwritten = WeakIdKeyDictionary(), 0, []

    def before(self, operation, args):
        if operation._schema.is_mutable:
            self._overwritten.append((args[0].detach(), args[0].clone()))

    def note(self, operation, args, kwargs, result):
        def source(tensor):
            if tensor in self._made:
                return functools.partial(lambda number, values: values[number], self._made[tensor])
            shape = tensor.storage_offset(), tensor.shape, tensor.stride()
            if not self._device.holds(tensor):  # a constant
                return functools.partial(lambda constant, values: constant, tensor.clone())
            return functools.partial(_view, weakref.ref(tensor.untyped_storage()), tensor.dtype, shape)

        self._steps.append((operation, tree_map_only(torch.Tensor, source, (args, kwargs))))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._made[tensor] = self._count
            self._count += 1

    def capture_end(self):
        self._device.recording = None
        with self._device.unobserved():
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)

    def replay(self):
        self._device.replays += 1
        values = []
        with self._device.unobserved(), torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
            for operation, sources in self._steps:
                args, kwargs = tree_map_only(functools.partial, operator.methodcaller("__call__", values), sources)
                values += tree_leaves(operation(*args, **kwargs))

    def pool(self):
        return None


def _view(storage, dtype, shape, values):
    assert storage() is not None, "a CUDA graph reads memory that has been freed"
    return torch.empty(0, dtype=dtype).set_(storage(), *shape)


class Device:
    def __init__(self, profile, size=None):
        self.profile = PROFILES[profile]
        self.place = torch.device(self.profile.kind, 0)
        self.size = size or int(self.profile.gigabytes * 1e9)
        self.reported_size = None  # if it is to promise more than it has
        self.alive = self.peak = self.syncs = self.failures = self.replays = self.most_graphs = 0
        self.events = set()
        self.graphs = weakref.WeakSet()
        self.undecided = weakref.WeakSet()
        self.recording = None
        self.is_inside = self.is_unobserved = False
        self.sync_mode = 0
        self._storages = weakref.WeakSet()

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return (
                isinstance(tensor, torch.Tensor) and not tensor.is_sparse and tensor.untyped_storage() in self._storages
            )

    def is_undecided(self, tensor):
        return not tensor.is_sparse and tensor.untyped_storage() in self.undecided

    def allocate(self, tensor):
        storage = tensor.untyped_storage()
        if storage in self._storages:
            return
        if self.alive + storage.nbytes() > self.size:
            self.failures += 1
            raise torch.OutOfMemoryError(f"{self.place.type.upper()} out of memory.")
        self.undecided.discard(storage)
        self._storages.add(storage)
        self.alive += storage.nbytes()
        self.peak = max(self.peak, self.alive)
        weakref.finalize(storage, self._free, storage.nbytes()).atexit = False

    def _free(self, size):
        self.alive -= size

    def copied(self, tensor, is_arriving):
        if self.recording or not is_arriving or self.sync_mode:
            self.sync()
        with self.unobserved(), torch._C.DisableTorchFunction():
            copy = tensor.clone()
            if is_arriving:
                self.allocate(copy)
        return copy

    def sync(self):
        if self.recording or self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.syncs += 1

    @contextlib.contextmanager
    def _setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def unobserved(self):
        return self._setting("is_unobserved", True)

    def inside(self, has_inputs_here):
        return self._setting("is_inside", has_inputs_here)

    def _library(self):
        """What torch.cuda or torch.mps says."""
        profile = self.profile
        if profile.kind == "mps":
            memory = {
                "recommended_max_memory": lambda: self.reported_size or self.size,
                "current_allocated_memory": lambda: self.alive,
            }
            return torch.mps, memory | {"empty_cache": lambda: None}
        stream = types.SimpleNamespace(wait_stream=lambda other: None)
        facts = types.SimpleNamespace(total_memory=self.size, multi_processor_count=profile.processors)
        return torch.cuda, {
            "is_available": lambda: True,
            "is_bf16_supported": lambda including_emulation=True: including_emulation or profile.capability >= (8, 0),
            "get_device_capability": lambda *device: profile.capability,
            "get_device_properties": lambda *device: facts,
            "mem_get_info": lambda *device: ((self.reported_size or self.size) - self.alive, self.size),
            "memory_reserved": lambda *device: self.alive,
            "memory_allocated": lambda *device: self.alive,
            "empty_cache": lambda: None,
            "is_current_stream_capturing": lambda: False,
            "CUDAGraph": lambda: _Graph(self),
            "Stream": lambda: stream,
            "current_stream": lambda *device: stream,
            "stream": lambda stream: contextlib.nullcontext(),
            "get_sync_debug_mode": lambda: self.sync_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_mode", mode),
        }

    def _patch(self, patch):
        library, calls = self._library()
        for name, call in calls.items():
            patch.setattr(library, name, call)
        # With a CUDA build of torch, the optimizer would ask the real driver for its stream.
        patch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
        patch.setattr(torch.backends.mps, "is_available", lambda: self.profile.kind == "mps")
        if self.profile.capability >= (8, 0):
            patch.setattr(aten, "_flash_attention_forward", flash)
        patch.delenv("TRANSFORMERS_SDPA_FORCE_GQA", raising=False)
        patch.setattr(torch, "compile", lambda function, **options: function)

        accelerator = accelerate.Accelerator.__init__
        patch.setattr(
            accelerate.Accelerator, "__init__", lambda own, **options: accelerator(own, **options | {"cpu": True})
        )
        patch.setattr(accelerate.Accelerator, "device", property(lambda own: self.place))

        # Autocast for the device is the CPU's here, and that for the CPU does nothing.
        autocast = torch.autocast.__init__

        def on_the_cpu(own, device_type, dtype=None, enabled=True, cache_enabled=None):
            if device_type == "cpu" and not self.is_unobserved:
                dtype, enabled = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
            autocast(own, "cpu", dtype, enabled, cache_enabled)

        patch.setattr(torch.autocast, "__init__", on_the_cpu)
        for name in ("is_autocast_enabled", "get_autocast_dtype"):
            patch.setattr(torch, name, functools.partial(lambda ask, *kind: ask("cpu"), getattr(torch, name)))

        count = _activations.count

        def count_on_the_host(model):  # its fake tensors take no memory, and its autocast is really the CPU's
            with self.unobserved():
                return count(model)

        patch.setattr(_activations, "count", count_on_the_host)

        patch.setitem(
            torch.utils.checkpoint._allowed_determinism_checks_to_fns, "default", lambda each: {0: each.shape}
        )
        backward = torch.autograd._engine_run_backward

        def seen_backward(*args, **kwargs):  # a checkpoint's second forward pass runs in there
            with _Functions(self), self.inside(False):
                return backward(*args, **kwargs)

        patch.setattr(torch.autograd, "_engine_run_backward", seen_backward)

    @contextlib.contextmanager
    def plugged_in(self, monkeypatch):
        with monkeypatch.context() as patch:
            self._patch(patch)
            with _Functions(self), _Operations(self):
                yield self
