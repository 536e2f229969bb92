"""The processes of a run, and how a batch is shared out among them and over forward passes.

Every process holds the whole batch and computes a share of it:

    split = workers.split(pairs)
    for micro_batch in split:            # this process's share, in pieces that fit in memory
        loss = ...                       # one number for each pair
        split.backward(loss.sum() / len(pairs))
        split.keep(loss=loss)
    split.gather()["loss"]               # of all pairs, in order, on every process

Gradients are summed over micro-batches and processes, so no split changes them. `workers.map(function, items)` is the
same with no gradient.
"""

from plainrlhf.parallel._placing import free_memory, unsharded
from plainrlhf.parallel._split import Split
from plainrlhf.parallel._workers import Flags, Workers

__all__ = ["Flags", "Split", "Workers", "free_memory", "unsharded"]
