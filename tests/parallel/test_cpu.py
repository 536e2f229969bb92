"""What speeds up a CPU changes no result. Stock transformers, one sequence at a time, is the judge."""

import kit
import pytest
import torch
import transformers

import common
from common import Tokens
from plainrlhf import parallel

SEQUENCES = [Tokens.join([5, 6, 7], [8, 9]), Tokens.join([5, 6, 7], [9, 9, 4]), Tokens.join([3], [4, 5, 6, 7])]


def with_uneven_norms(kind):
    """A new model's norms are all 1 and its biases 0, which would hide a missing term."""
    model = kit.stock(kit.tiny(kind))
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += torch.randn_like(weight) * 0.3
    model.save_pretrained("uneven")
    transformers.AutoTokenizer.from_pretrained(kit.tiny(kind)).save_pretrained("uneven")
    return "uneven"


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "smollm3", "qwen3_moe", "gpt2"])
def test_gradients_summed_over_passes_equal_the_stock_ones(kind, checkpointing):
    folder, workers = with_uneven_norms(kind), parallel.Workers(parallel.Flags())
    policy, stock = workers.prepare(kit.load_policy(folder, gradient_checkpointing=checkpointing)), kit.stock(folder)
    for part in (SEQUENCES[:2], SEQUENCES[2:]):
        workers.add_gradients(policy(common.collate(part)).square().sum() / 100)
    for tokens in SEQUENCES:
        (kit.naive_logprobs(stock, tokens.prompt, tokens.answer).square().sum() / 100).backward()
    torch.testing.assert_close(kit.flat_gradient(policy), kit.flat_gradient(stock), atol=1e-5, rtol=1e-4)


def test_autograd_grad_and_hooks_work_as_ever():
    workers, batch, seen = parallel.Workers(parallel.Flags()), common.collate(SEQUENCES), []
    policy = workers.prepare(kit.load_policy(kit.tiny()))
    weight = policy.core.model.layers[0].mlp.down_proj.weight
    workers.add_gradients(policy(batch).sum())
    before = weight.grad.clone()
    (alone,) = torch.autograd.grad(policy(batch).sum(), weight)
    torch.testing.assert_close(alone, before)
    assert torch.equal(weight.grad, before)
    weight.register_hook(seen.append)
    workers.add_gradients(policy(batch).sum())
    torch.testing.assert_close(seen, [before])
