import kit
import pytest
import torch
import transformers

import common
from plainrlhf import models, parallel

PROMPT = [5, 6, 7]


def nucleus(model, ids, temperature, top_p):
    logits = model(torch.tensor([ids])).logits[:, -1] / temperature
    return transformers.TopPLogitsWarper(top_p)(None, logits).softmax(-1)[0].detach()


@pytest.mark.parametrize("sampler", ["plain", "slots"])
def test_draws_follow_transformers_nucleus_and_keep_the_whole_distributions_logprobs(sampler):
    policy, stock = kit.load_policy(kit.tiny()), kit.stock(kit.tiny())
    policy.sampler = sampler
    draws = (torch.arange(1000) + 0.5)[:, None].repeat(1, 2) / 1000
    tokens, logprobs = policy.generate([PROMPT] * 1000, draws, models.Sampling(0.3, models.nucleus(0.5)))
    expected = nucleus(stock, PROMPT, 0.3, 0.5)
    torch.testing.assert_close(tokens[:, 0].bincount(minlength=420) / 1000, expected, atol=1.1e-3, rtol=0)
    assert not expected[tokens[:, 0]].eq(0).any()
    for ids, own in zip(tokens[::199].tolist(), logprobs[::199], strict=True):
        assert nucleus(stock, PROMPT + ids[:1], 0.3, 0.5)[ids[1]] > 0
        torch.testing.assert_close(own, kit.naive_logprobs(stock, PROMPT, ids, 0.3), atol=1e-4, rtol=0)


def test_with_the_tail_the_estimate_has_the_exact_kl_as_its_mean():
    policy, reference = kit.load_policy(kit.tiny()), kit.load_policy(kit.tiny("qwen3"))
    batch = common.collate([common.Tokens.join(PROMPT, [token]) for token in range(420)])
    with torch.no_grad():
        ours, theirs = (each(batch, 0.7)[:, 0] for each in (policy, reference))
    tail = models.tail_kl(policy, reference, parallel.Workers(parallel.Flags()), batch, 0.7, models.nucleus(0.4))[:, 0]
    drawn, exact = nucleus(kit.stock(kit.tiny()), PROMPT, 0.7, 0.4), ours.exp() @ (ours - theirs)
    assert drawn @ (ours - theirs + tail) == pytest.approx(exact.item(), abs=1e-4)
    assert abs(drawn @ (ours - theirs) - exact) > 0.02


@pytest.mark.parametrize("script", ["ppo", "grpo"])
def test_with_one_token_to_draw_a_scripts_kl_is_exact(script, monkeypatch):
    drawn, sample = [], models.sample_episodes
    monkeypatch.setattr(
        models, "sample_episodes", lambda *given, **named: drawn.append(sample(*given, **named)) or drawn[-1]
    )
    flags = {"top_p": 1e-6, "dataset": kit.PAIRS[:1], "eval_dataset": "rows.jsonl", "save_every": 1, "eval_every": 1}
    metrics = kit.train(script, weight_decay=100, kl_coef=0.1, **flags)  # which moves it, though all samples are alike
    ids = torch.tensor([kit.make_tokenizer().encode(kit.PAIRS[0]["prompt"]) + drawn[2][0].answer])
    logits = (
        kit.stock(name)(ids).logits[0, -len(drawn[2][0].answer) - 1 : -1] for name in ("run/checkpoint-1", kit.tiny())
    )
    exact = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=each) for each in logits))
    assert [metrics[1]["eval/kl"], metrics[2]["kl"]] == pytest.approx([exact.sum().item()] * 2, abs=1e-4)
    assert metrics[1]["kl"] == 0 and exact.sum() > 0.01 and metrics[2]["sampler_gap"] < 1e-5
