"""Sharing out a batch, and keeping what comes of it."""

import kit
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from plainrlhf import models, parallel


def workers_with(budget):
    return parallel.Workers(parallel.Flags(budget))


@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(1, 4), st.integers(1, 200))
def test_work_is_shared_by_tokens_in_equal_numbers_of_passes(sizes, count, budget):
    workers, shares, passes = workers_with(budget), [], set()
    for rank in range(count):
        workers.count, workers.rank = count, rank
        split, batches = workers.split(range(len(sizes)), sizes), []
        for rows in split:
            assert len(rows) == 1 or sum(sizes[row] for row in rows) <= budget
            split.keep(rows=torch.tensor(rows))
            batches.append(rows)
        shares.append(split.gather().get("rows", torch.tensor([])).tolist())
        passes.add(len(batches))
    assert [row for share in shares for row in share] == list(range(len(sizes)))
    assert len(passes) == 1
    assert max(sum(sizes[row] for row in share) for share in shares) <= sum(sizes) / count + max(sizes)


def test_a_kept_mean_gathers_to_the_batchs_mean_and_ragged_rows_are_padded():
    split = workers_with(2).split([1.0, 2.0, 6.0], [1, 1, 2])
    for values in split:
        split.keep(mean=sum(values) / len(values))
        split.keep(wide=torch.ones(len(values), len(values)))
    assert split.gather()["mean"].tolist() == [1.5, 1.5, 6]
    assert split.gather()["wide"].tolist() == [[1, 1], [1, 1], [1, 0]]


def test_splits_nest_and_sampling_inside_one_loses_nothing():
    workers, policy, weight = workers_with(2), kit.load_policy(kit.tiny()), torch.ones((), requires_grad=True)
    outer = workers.split([3, 4, 5, 6, 7], [1] * 5)
    for tokens in outer:
        outer.keep(before=torch.tensor(tokens))
        assert len(models.sample(policy, workers, [[token] for token in tokens], 2)) == len(tokens)
        inner = workers.split(tokens, [2] * len(tokens))
        for (token,) in inner:
            inner.backward(weight * token)
            inner.keep(double=torch.tensor([2 * token]))
        outer.keep(**inner.gather())
    assert {name: kept.tolist() for name, kept in outer.gather().items()} == {
        "before": [3, 4, 5, 6, 7],
        "double": [6, 8, 10, 12, 14],
    }
    assert weight.grad == 25


def test_a_split_that_was_left_early_is_closed_and_a_misplaced_call_is_refused():
    workers = workers_with(1)
    split = workers.split([1, 2], [1, 1])
    for _ in split:
        with pytest.raises(RuntimeError, match="belongs after"):
            split.gather()
        break
    assert not workers.open_splits
    with pytest.raises(RuntimeError, match="belong inside"):
        split.keep(late=1.0)
