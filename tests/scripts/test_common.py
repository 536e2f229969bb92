from pathlib import Path

import kit
import pytest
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


@pytest.mark.parametrize("script", ["sft", "reward", "dpo", "kto", "ppo", "grpo", "agent", "distill"])
def test_every_model_is_saved_through_common(script, monkeypatch):
    def save_and_sign(model, tokenizer, folder, save=common.save_model):
        save(model, tokenizer, folder)
        Path(folder, "signed").touch()

    monkeypatch.setattr(common, "save_model", save_and_sign)
    kit.train(script, save_every=2, lora_rank=2, merge_lora=script == "dpo")
    assert Path("run/signed").exists() and Path("run/checkpoint-2/signed").exists()


def test_a_reward_model_reads_batches_from_common(monkeypatch):
    def collate(sequences, pad_id=0, real=common.collate):
        if not sequences[0].prompt:  # a reward model's
            sequences = [Tokens.join([], [5, 6])] * len(sequences)
        return real(sequences, pad_id)

    monkeypatch.setattr(common, "collate", collate)
    metrics = kit.train("grpo", reward_model=kit.tiny(labels=1))
    assert [line["score_std"] for line in metrics] == pytest.approx([0, 0], abs=1e-6)


def test_some_rows_of_a_batch_keep_every_field():
    sides = [
        Tokens([1, *[token] * token], [False] + [True] * token, sampled=[-token] * token) for token in (1, 2, 3, 4)
    ]
    batch = common.collate_pairs([Pair(*sides[:2], margin=0.5), Pair(*sides[2:], margin=2.0)])
    batch.weight = torch.tensor([10, 30, 20, 40])
    batch.names = list("acbd")
    some = batch[[1, 3]]
    assert (some.margin.tolist(), some.weight.tolist(), some.names) == ([2.0], [30, 40], ["c", "d"])
    assert some.sampled.tolist() == [-3] * 3 + [-4] * 4


@pytest.mark.parametrize("mask", [[0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 1, 1]])
def test_the_attention_mask_is_honoured(mask):
    batch = common.collate([Tokens.join([5, 6, 7, 8], [9, 10]), Tokens.join([5, 6], [7])])
    batch.attention_mask[0] = torch.tensor(mask)
    logits = kit.stock(kit.tiny())(batch.input_ids, attention_mask=batch.attention_mask).logits[:, :-1]
    expected = logits.log_softmax(-1).gather(-1, batch.input_ids[:, 1:, None])[..., 0][batch.scored[:, 1:]]
    policy = kit.load_policy(kit.tiny())
    assert policy.packed
    torch.testing.assert_close(policy(batch)[batch.answer_mask], expected)
