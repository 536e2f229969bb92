import torch
from hypothesis import given
from hypothesis import strategies as st

import common
from common import Batch, Pair, Tokens

ids = st.lists(st.integers(0, 5), min_size=1, max_size=9)


def test_pairs_are_all_chosen_rows_then_all_rejected():
    pairs = [
        Pair(Tokens.join([1], [2, 3]), Tokens.join([1], [4]), margin=0.5),
        Pair(Tokens.join([5], [6]), Tokens.join([5], [9]), margin=-1.0),
    ]
    batch = common.collate_pairs(pairs, pad_id=9)
    assert batch.input_ids.tolist() == [[1, 2, 3], [5, 6, 9], [1, 4, 9], [5, 9, 9]]
    assert batch.attention_mask.int().tolist() == [[1, 1, 1], [1, 1, 0], [1, 1, 0], [1, 1, 0]]
    assert batch.margin.tolist() == [0.5, -1.0]


@given(st.lists(st.tuples(ids, ids), min_size=1, max_size=5), st.integers(0, 5))
def test_masks_recover_every_token_whatever_the_pad_id(rows, pad_id):
    batch = common.collate([Tokens.join(*row) for row in rows], pad_id)
    torch.testing.assert_close(vars(Batch.of([Tokens.join(*row) for row in rows], pad_id)), vars(batch))
    for index, (prompt, answer) in enumerate(rows):
        assert batch.input_ids[index][batch.attention_mask[index]].tolist() == prompt + answer
        assert batch.input_ids[index][batch.scored[index]].tolist() == answer
        assert batch.answer_mask[index].sum() == len(answer)
