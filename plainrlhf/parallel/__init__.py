"""The processes of a run, and how a batch is shared out among them and over forward passes.

Every process holds the whole batch and computes a share of it:

    split = workers.split(pairs)
    for micro_batch in split:            # this process's share, in pieces that fit in memory
        with split.retrying():           # in smaller pieces, should memory run out all the same
            loss = ...                   # one number for each pair
            split.backward(loss.sum() / len(pairs))
            split.keep(loss=loss)
    split.gather()["loss"]               # of all pairs, in order, on every process

Gradients are summed over micro-batches and processes, so no split changes them. `workers.map(function, items)` is the
same with no gradient.
"""

from plainrlhf.parallel._memory import USABLE, count_trained, free_memory, tokens_that_fit, training_bytes
from plainrlhf.parallel._onednn import linear as onednn_linear
from plainrlhf.parallel._placing import cast_frozen_layers, castable_layers, local, unsharded
from plainrlhf.parallel._split import Split
from plainrlhf.parallel._tunable import TunableModel, Workload
from plainrlhf.parallel._workers import Flags, Workers
