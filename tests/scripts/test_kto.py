import json
import math
from pathlib import Path
from types import SimpleNamespace

import kit
import pytest
import torch
from samples import chat

import kto
from common import Labelled, Tokens
from plainrlhf import data, models
from plainrlhf.console import UserError

ROWS = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if index % 3 else "rejected"], "label": bool(index % 3)}
    for index, pair in enumerate(kit.PAIRS[:6])
]


@pytest.fixture
def in_order(monkeypatch):
    monkeypatch.setattr(data.Dataset, "epoch", lambda self, *unused: iter(range(len(self))))


def loaded(rows, **flags):
    tokenizer = models.load_tokenizer(models.Flags(kit.tiny()))
    train, _ = data.load_labelled(
        data.Flags(rows if isinstance(rows, str) else kit.write_rows(rows), **flags), tokenizer
    )
    return [(tokenizer.decode(each.tokens.answer), each.is_liked) for each in train]


def test_the_loss_on_paper():
    config = kto.Config(beta=0.5, desirable_weight=2, undesirable_weight=3)
    loss = kto.kto_loss(torch.tensor([1 + 2 * math.log(3)] * 2), torch.tensor([True, False]), 1.0, config)
    assert loss.tolist() == pytest.approx([2 * 1 / 4, 3 * 3 / 4])


@pytest.mark.parametrize(("ratio", "accuracies"), [(1e-5, [0.5, 0.5]), (0.01, [1, 0]), (-0.01, [0, 1])])
def test_a_rounding_error_is_on_neither_side_of_the_point(ratio, accuracies, monkeypatch):
    monkeypatch.setattr(kto, "log_ratios", lambda *unused: torch.tensor([ratio] * 2))
    examples = [Labelled(Tokens.join([1], [2]), is_liked) for is_liked in (True, False)]
    assert kto.forward(None, {}, examples, 0.0, kto.Config())["accuracy"].tolist() == accuracies


@pytest.mark.parametrize(("ratios", "point"), [([-3.0, 1.0], 0), ([-1.0, 3.0], 1)])
def test_the_mean_is_clamped_at_zero_and_not_each_ratio(ratios, point):
    workers = SimpleNamespace(map=lambda *unused: torch.tensor(ratios))
    assert kto.reference_point(None, {}, [], workers) == point


def test_a_mismatched_answer_is_cut_to_fit():
    examples = [Labelled(Tokens.join([1, 2, 3], [4]), True), Labelled(Tokens.join([5], [6, 7, 8]), False)]
    assert kto.mismatched(examples, 4) == [Tokens.join([1, 2, 3], [6]), Tokens.join([5], [4])]


@pytest.mark.parametrize("micro_batch_tokens", [20, 2000])
def test_gradients_equal_naive_ones_with_the_point_of_the_whole_batch(micro_batch_tokens, in_order):
    flags = {"dataset": ROWS, "batch_size": 6, "max_grad_norm": 0, "lr_schedule": "constant", "undesirable_weight": 2}
    kit.train("kto", max_steps=2, output_dir="moved", **flags)
    with kit.gradients() as seen:
        metrics = kit.train("kto", max_steps=3, micro_batch_tokens=micro_batch_tokens, **flags)
    policy, reference = kit.stock("moved"), kit.stock(kit.tiny())
    encode = kit.make_tokenizer().encode

    def log_ratio(asked, answered):
        ids = encode(asked["prompt"]), encode(answered["completion"] + kit.EOS)
        return kit.naive_logprobs(policy, *ids).sum() - kit.naive_logprobs(reference, *ids).sum().detach()

    point = max(sum(log_ratio(row, ROWS[index - 1]).item() for index, row in enumerate(ROWS)) / 6, 0)
    values = [(0.1 * (log_ratio(row, row) - point) * (1 if row["label"] else -1)).sigmoid() for row in ROWS]
    (sum((1 if row["label"] else 2) * (1 - value) for row, value in zip(ROWS, values, strict=True)) / 6).backward()
    assert point > 0 and metrics[2]["kl"] == pytest.approx(point, abs=1e-3)
    torch.testing.assert_close(seen[2], kit.flat_gradient(policy), atol=2e-4, rtol=0)


def test_losses_equal_trl(in_order, monkeypatch):
    monkeypatch.setattr("datasets.Dataset.shuffle", lambda self, **unused: self)
    options = {"beta": 0.3, "undesirable_weight": 2.0}
    ours = kit.train("kto", dataset=ROWS, batch_size=6, max_steps=4, **options)
    theirs = kit.trl_losses("KTO", kit.stock(kit.tiny()), kit.tiny(), ROWS, **options)
    assert [line["loss"] for line in ours] == pytest.approx(theirs, abs=2e-4)
    assert ours[-1]["kl"] > 0


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "Q", "completion": "yes", "label": True}, {"prompt": "Q", "completion": "no", "label": False}],
        [{"prompt": chat("Q"), "completion": chat("Q", said)[1:], "label": n} for said, n in (("yes", 1), ("no", 0))],
        [{"messages": chat("P", "earlier", "Q", said), "label": said} for said in ("yes", "no")],
        [{"instruction": "Q", "input": "", "output": said, "kto_tag": said == "yes"} for said in ("yes", "no")],
        [
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": said}], "kto_tag": tag}
            for said, tag in (("yes", "True"), ("no", "False"))
        ],
        [{"prompt": "Q", "chosen": "yes", "rejected": "no"}],
        [{"chosen": chat("Q", "yes"), "rejected": chat("Q", "no")}],
        [{"prompt": "Q", "answers": ["no", "maybe", "yes"], "scores": [1, 2, 3]}],
        [{"prompt": "Q", "response_a": "no", "response_b": "yes", "winner": "b"}],
    ],
)
def test_every_layout_gives_the_labelled_answers_alone(rows):
    assert [(text.split("<|")[0], is_liked) for text, is_liked in loaded(rows)] == [("yes", True), ("no", False)]


def test_a_spreadsheet_with_its_own_names_and_a_blank_label(capsys):
    Path("thumbs.csv").write_text("ask;reply;vote\r\nQ;yes;👍\r\nQ;maybe;\r\nQ;no;FALSE\r\n", "utf-8-sig")
    answers = loaded("thumbs.csv", columns=["prompt=ask", "completion=reply", "label=vote"])
    assert answers == [("yes" + kit.EOS, True), ("no" + kit.EOS, False)]
    assert "dropped 1 no thumbs up or down: row 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("labels", "message"), [([1, 4], "row 2: .* holds '4'"), ([1, 0, -1], "both 0 and -1"), ([], "no column 'label'")]
)
def test_a_label_that_is_no_thumbs_is_refused(labels, message):
    row = {"prompt": "Q", "completion": "A"}
    with pytest.raises(UserError, match=message):
        loaded([row | {"label": label} for label in labels] or [row])


def test_unequal_classes_get_weights_that_settle_it(capsys):
    kit.preview("kto", ROWS)
    assert "4 liked and 2 disliked answers. To balance them, use: --desirable-weight 1 --undesirable-weight 2" in (
        capsys.readouterr().err
    )
    assert [line["label"] for line in kit.preview("kto", ROWS, undesirable_weight=2)] == [row["label"] for row in ROWS]
    assert "liked" not in capsys.readouterr().err
    kit.preview("kto", ROWS[1:3])
    assert "one kind alone" in capsys.readouterr().err


def test_dpo_points_here():
    Path("thumbs.json").write_text(json.dumps(ROWS))
    with pytest.raises(UserError, match=r"kto\.py"):
        kit.train("dpo", dataset="thumbs.json")
