import math

import kit
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import distill
from plainrlhf import models
from plainrlhf.console import UserError

ROWS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in kit.PAIRS[:4]]


def padded(kind, size):
    model = kit.stock(kit.tiny(kind))
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained(folder := f"{kind}-{size}")
    transformers.AutoTokenizer.from_pretrained(kit.tiny(kind)).save_pretrained(folder)
    return folder


def test_the_divergences_on_paper():
    student, teacher = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log()
    forward, reverse = 0.9 * math.log(1.8) + 0.1 * math.log(0.2), 0.5 * math.log(25 / 9)
    found = [distill.divergence(student, teacher, beta).item() for beta in (0, 1, 0.5)]
    assert found == pytest.approx([forward, reverse, 0.101749], abs=1e-5)
    assert distill.divergence(student.double(), teacher.double(), 1e-4) / 1e-4 == pytest.approx(forward, abs=1e-3)


@pytest.mark.parametrize(
    ("beta", "answers", "sizes"), [(1, "student", (420, 420)), (0, "data", (420, 448)), (0.3, "student", (999, 424))]
)
def test_the_gradient_equals_a_naive_one_in_chunks_and_with_any_padding(beta, answers, sizes, monkeypatch):
    folders, sequences, answer = [padded("llama", sizes[0]), padded("gpt2", sizes[1])], [], distill.answer
    monkeypatch.setattr(distill, "answer", lambda *arguments: sequences.extend(answer(*arguments)) or sequences)
    monkeypatch.setattr(models._policy, "_LOGITS_PER_CHUNK", 20000)
    flags = {"jsd_beta": beta, "answers": answers, "temperature": 0.7, "max_grad_norm": 0, "micro_batch_tokens": 40}
    with kit.gradients() as seen:
        metrics = kit.train("distill", model=folders[0], teacher=folders[1], dataset=ROWS, max_steps=1, **flags)

    student, teacher = map(kit.stock, folders)
    terms = []
    for each in sequences:
        ids, positions = torch.tensor([each.ids]), slice(len(each.prompt) - 1, -1)
        q = (student(ids).logits[0, positions, :420] / 0.7).softmax(-1)
        p = (teacher(ids.clamp(max=sizes[1] - 1)).logits[0, positions, :420] / 0.7).softmax(-1).detach()
        m = beta * p + (1 - beta) * q
        mixed = beta * p * (p / m).log() + (1 - beta) * q * (q / m).log()
        terms.append({0: p * (p / q).log(), 1: q * (q / p).log()}.get(beta, mixed).sum(-1))
    (loss := torch.cat(terms).mean()).backward()
    assert metrics[0]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(seen[0], kit.flat_gradient(student), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_losses_equal_trl_on_the_same_samples(beta, monkeypatch):
    import trl

    responses = {
        len(kit.make_tokenizer().encode(row["prompt"])): [9, 8, 7][: 1 + i] + [0] for i, row in enumerate(ROWS)
    }
    kit.answering(monkeypatch, lambda query: responses[len(query)])
    monkeypatch.setattr(
        trl.DistillationTrainer, "_generate_single_turn", lambda self, ids, *more: [responses[len(q)] for q in ids]
    )
    rows = [{"prompt": row["prompt"]} for row in ROWS]
    ours = kit.train("distill", dataset=rows, jsd_beta=beta, max_steps=3)
    teacher = {"teacher_model": kit.stock(kit.tiny("qwen3"))}
    theirs = kit.trl_losses("Distillation", kit.stock(kit.tiny()), kit.tiny(), rows, 3, teacher, beta=beta)
    assert [line["loss"] for line in ours] == pytest.approx(theirs, abs=2e-4)


def test_no_tensor_holds_more_logits_than_a_chunk(monkeypatch):
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (420,) and result.shape != (32, 420):
                self.rows = max(self.rows, result.numel() // 420)
            return result

    student, teacher = kit.load_policy(kit.tiny()), kit.load_policy(kit.tiny("qwen3"))
    monkeypatch.setattr(models._policy, "_LOGITS_PER_CHUNK", 2 * 420 * 10)
    with Largest() as largest:
        divergences, _ = distill.forward(student, teacher, [distill.Tokens.join([5], [6] * 200)], distill.Config())
        divergences.sum().backward()
    assert largest.rows == 10


def test_the_student_moves_to_its_teacher_on_held_out_prompts():
    kit.train("sft", max_steps=10, learning_rate=0.01, output_dir="teacher")
    metrics = kit.train("distill", teacher="teacher", dataset=None, max_steps=10, learning_rate=0.003)
    assert metrics[-1]["eval/loss"] < 0.8 * metrics[0]["eval/loss"]
    assert kit.train("distill", teacher=kit.tiny(), output_dir="same")[0]["loss"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("options", [{"size": 400}, {"bos": "<s>"}, None])
def test_another_vocabulary_or_no_teacher_is_refused_even_in_a_dry_run(options):
    with pytest.raises(UserError, match="another vocabulary" if options else "Add --teacher"):
        kit.train("distill", teacher=options and kit.tiny(**options), dry_run=True)
