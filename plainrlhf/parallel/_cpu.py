"""Settings that make training on a CPU faster. They change results by rounding at most."""

import ctypes
import functools
import mmap
import os
import platform

import torch
from torch import Tensor, nn

from plainrlhf.parallel import _onednn, _rms_norm

# oneDNN and torch each keep 1,024 kernels, 0.7 GB in all, though a packed batch's shape seldom comes again.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def tune(model: nn.Module) -> None:
    _keep_freed_memory()
    os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")  # the CPU kernel needs no copy of the keys for each head
    for layer in model.modules():
        # A sparse gradient holds only the rows that were used. Autograd would fill a whole matrix in each pass.
        if type(layer) is nn.Embedding and layer.weight.requires_grad:
            layer.sparse = True
            layer.weight.register_post_accumulate_grad_hook(_make_gradient_dense)


def use_faster_kernels(model: nn.Module, compute_dtype: torch.dtype) -> None:
    _rms_norm.use_in(model)
    if compute_dtype == torch.float32 and _onednn.is_faster():
        _onednn.use_in(model)


def _make_gradient_dense(weight: Tensor) -> None:
    assert weight.grad is not None
    weight.grad = weight.grad.to_dense()


@functools.cache
def _keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for the rest of the process.

    It would give large blocks back to the kernel, and faulting them in again takes a fifth of a step on a CPU.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(1, 0)  # M_MXFAST: merge small free blocks at once, so that they do not split large ones
    libc.mallopt(-4, 0)  # M_MMAP_MAX: take every block from the heap
    libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap
    libc.malloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(8 * 2**30)
    # Reserve a heap, and ask for huge pages in it. The kernel hands out only the pages that get touched.
    if block := libc.malloc(size):
        first_page = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(first_page, size, 14)  # MADV_HUGEPAGE
        libc.free(ctypes.c_void_p(block))
