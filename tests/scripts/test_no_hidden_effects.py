"""A copy does what its lines say: no field, call or model setting has an effect that the script does not show."""

import copy
import gc
import importlib
import json
import math
import pickle
import shutil
from pathlib import Path

import kit
import pytest
import torch
import transformers

import common
import grpo
import ppo
from plainrlhf import console, models, parallel, runtime, scoring
from plainrlhf.console import StepError, UserError

CLIP = "workers.clip_grad_norm(optimizer, config.max_grad_norm)"
TORCHS_CLIP = 'torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], config.max_grad_norm).item()'
QUERIES = [[5, 6, 7]] * 4
RESPONSES = [[10, 11, 0], [0], [12, 13, 14, 15], [9]]


def test_a_field_called_group_size_means_nothing_to_the_package():
    kit.train(kit.edited("dpo", "own", ("    beta: Positive", "    group_size: int = 4\n    beta: Positive")))
    kit.train("dpo", output_dir="unedited")
    assert kit.same_weights("run", "unedited")


def test_a_group_size_under_another_name_still_divides_the_batch():
    Path("grpo_renamed.py").write_text((kit.ROOT / "grpo.py").read_text().replace("group_size", "rollouts"))
    importlib.invalidate_caches()
    kit.train("grpo_renamed", group_size=None, rollouts=4, batch_size=8, reward_fn=f"{kit.REWARDS}:spy")
    assert [len(call["completions"]) for call in kit.read_rows("spy.jsonl")] == [8, 8]


def test_torchs_own_clipping_keeps_the_balancing_loss_and_no_batch():
    shutil.copytree(kit.tiny("qwen3_moe"), "moe")
    config = transformers.AutoConfig.from_pretrained("moe", output_router_logits=True, router_aux_loss_coef=1.0)
    config.save_pretrained("moe")
    counting = "import gc; run.log({'batches': sum(type(each) is Batch for each in gc.get_objects())}); run.end_step()"
    script = kit.edited("grpo", "torch", (CLIP, TORCHS_CLIP), ("run.end_step()", counting))
    gc.collect()
    with kit.gradients() as seen:
        metrics = kit.train(script, model="moe", max_steps=3)
    with kit.gradients() as expected:
        kit.train("grpo", model="moe", output_dir="unedited")
    torch.testing.assert_close(seen[0], expected[0])
    assert metrics[2]["batches"] <= metrics[0]["batches"] and metrics[2]["router_loss"] > 0


def test_in_fp16_a_step_on_scaled_gradients_is_refused_and_the_advice_works():
    with pytest.raises(StepError, match=r"workers\.clip_grad_norm\(optimizer, 0\)"):
        kit.train(kit.edited("sft", "scaled", (CLIP, TORCHS_CLIP)), precision="fp16")
    advised = kit.edited("sft", "advised", (CLIP, f"workers.clip_grad_norm(optimizer, 0) and {TORCHS_CLIP}"))
    (line,) = kit.train(advised, precision="fp16", max_steps=1, output_dir="advised")
    (expected,) = kit.train("sft", max_steps=1, output_dir="fp32")
    assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.02)


def test_a_wrapper_around_begin_is_not_taken_for_the_script(monkeypatch):
    begin = runtime.begin
    monkeypatch.setattr(runtime, "begin", lambda *given, **named: begin(*given, **named))
    kit.train("sft")
    assert json.loads(Path("run/run.json").read_text())["script"] == "sft"


@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "gemma3"])
def test_another_attention_gives_stock_logprobs_and_samples(kind):
    policy, stock = kit.load_policy(kit.tiny(kind)), kit.stock(kit.tiny(kind))
    assert policy.is_packing
    policy.hf.set_attn_implementation("eager")
    episodes = models.sample_episodes(policy, parallel.Workers(parallel.Flags()), [[5, 6, 7], [5, 6, 7], [8]], 4)
    for episode, logprobs in zip(episodes, policy(common.collate(episodes)), strict=True):
        expected = kit.naive_logprobs(stock, episode.prompt, episode.answer)
        torch.testing.assert_close(logprobs[: len(expected)], expected, atol=1e-4, rtol=0)
        assert episode.sampled == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("script", "flags"), [("ppo", {}), ("grpo", {}), ("grpo", {"ppo_epochs": 2}), ("agent", {}), ("distill", {})]
)
def test_a_sampler_that_is_off_gets_a_warning_and_then_stops_the_run(script, flags, monkeypatch, capsys):
    gaps = {1: 0.05, 2: 0.3, 3: 1.2}  # by the step
    sample, seed = models.sample_episodes, runtime.TrainingRun.seed
    steps = []

    def off(*given, **named):
        episodes = sample(*given, **named)
        for episode in episodes:
            episode.sampled = [logprob - gaps[steps[-1]] for logprob in episode.sampled]
        return episodes

    monkeypatch.setattr(models, "sample_episodes", off)
    monkeypatch.setattr(runtime.TrainingRun, "seed", lambda run, step: steps.append(step) or seed(run, step))
    with kit.gradients() as updates, pytest.raises(StepError, match=r"sampler_gap is 1\.20 .* No update"):
        kit.train(script, max_steps=3, **flags)
    assert len(updates) == 2 * (4 if script == "ppo" else flags.get("ppo_epochs", 1))
    assert [line["sampler_gap"] for line in kit.read_rows("run/metrics.jsonl")] == pytest.approx([0.05, 0.3], abs=1e-4)
    assert capsys.readouterr().err.count("warning: sampler_gap") == 1 and Path("run/checkpoint-2").exists()


def test_failed_is_itself_after_pickling_and_copying():
    assert pickle.loads(pickle.dumps(scoring.FAILED)) is copy.deepcopy(scoring.FAILED) is scoring.FAILED


@pytest.mark.parametrize("module", [ppo, grpo])
def test_an_update_leaves_out_the_episode_that_failed(module):
    def first_gradient(responses, scores, **flags):
        config = kit.configure(module.__name__, ppo_epochs=1, num_minibatches=1, **flags)
        with kit.gradients() as seen:
            module.update(module.build(config), QUERIES[: len(scores)], responses, scores, config)
        return seen[0]

    with_failure = first_gradient(RESPONSES, [1.0, scoring.FAILED, 0.0, 0.5])
    smaller = {"group_size": 3} if module is grpo else {}
    without = first_gradient([RESPONSES[0], *RESPONSES[2:]], [1.0, 0.0, 0.5], **smaller)
    torch.testing.assert_close(with_failure, without)
    assert with_failure.any()


def test_a_banned_token_is_never_drawn_and_logprobs_stay_those_of_the_whole_distribution():
    def ban_even(probabilities):
        probabilities[:, ::2] = 0  # in place, as people will write it
        return probabilities

    policy, stock = kit.load_policy(kit.tiny()), kit.stock(kit.tiny())
    workers = parallel.Workers(parallel.Flags())
    for policy.sampler in ("plain", "slots", "graphs"):  # a function of the user's is never recorded in a graph
        episodes = models.sample_episodes(policy, workers, QUERIES, 6, 0.7, reshape=ban_even)
        assert all(token % 2 for episode in episodes for token in episode.answer)
        expected = kit.naive_logprobs(stock, QUERIES[0], episodes[0].answer, 0.7)
        assert episodes[0].sampled == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "reshape", [torch.zeros_like, torch.log, lambda each: each * math.inf, lambda each: each[0], lambda each: None]
)
def test_weights_that_no_token_can_be_drawn_by_are_refused(reshape):
    with pytest.raises(StepError, match="`reshape` must give"):
        models.sample_episodes(
            kit.load_policy(kit.tiny()), parallel.Workers(parallel.Flags()), QUERIES, 2, reshape=reshape
        )


def edited_by_the_manual(heading):
    script, replacements = kit.worked_edits()[heading]
    return importlib.import_module(kit.edited(script, heading, *replacements))


def test_under_min_p_draws_follow_transformers_and_the_kl_has_its_exact_mean():
    reshape = edited_by_the_manual("min_p").Config(min_p=0.3).reshape
    policy, reference = kit.load_policy(kit.tiny()), kit.load_policy(kit.tiny("qwen3"))
    logits = kit.stock(kit.tiny())(torch.tensor(QUERIES[:1])).logits[:, -1].detach()
    drawn = transformers.MinPLogitsWarper(0.3)(None, logits).softmax(-1)[0]
    draws = (torch.arange(1000) + 0.5)[:, None] / 1000
    tokens, _ = policy.generate(QUERIES[:1] * 1000, draws, models.Sampling(reshape=reshape))
    torch.testing.assert_close(tokens[:, 0].bincount(minlength=420) / 1000, drawn, atol=1.1e-3, rtol=0)

    batch = common.collate([common.Tokens.join(QUERIES[0], [token]) for token in range(420)])
    workers = parallel.Workers(parallel.Flags())
    ours = models.read_logprobs(policy, workers, batch)
    theirs = models.read_reference(reference, policy, workers, batch, 1.0, reshape)
    plain = (ours - theirs.logprobs)[:, 0]
    exact = ours[:, 0].exp() @ plain
    assert drawn @ theirs.log_ratios(ours)[:, 0] == pytest.approx(exact.item(), abs=1e-4)
    assert abs(drawn @ plain - exact) > 0.02


def test_a_server_refuses_a_scripts_own_way_of_sampling():
    with pytest.raises(UserError, match="a script's own `reshape`"):
        console.parse(edited_by_the_manual("min_p").Config, ["--vllm-url", "http://127.0.0.1:8000"])


def test_a_stop_string_ends_the_response_and_spares_it_the_penalty():
    script = edited_by_the_manual("a_stop_string").__name__
    flags = {"stop": "e", "max_new_tokens": 80, "missing_eos_penalty": 100, "reward_fn": f"{kit.REWARDS}:spy"}
    (line,) = kit.train(script, max_steps=1, **flags)
    decode = kit.make_tokenizer().decode
    (call,) = kit.read_rows("spy.jsonl")
    assert not any("e" in decode(ids[:-1]) for ids in call["completion_ids"])
    assert line["ended"] == 1 and line["score"] >= 0 and line["sampler_gap"] < 1e-4


def test_a_reward_at_a_token_reaches_the_returns_up_to_that_token():
    module = edited_by_the_manual("a_reward_at_each_token")
    config = kit.configure(module.__name__, capital_cost=2)
    learner = module.build(config)
    small, capital = learner.tokenizer.hf.convert_tokens_to_ids(["a", "Z"])
    batch = common.collate([common.Tokens.join([5], [small, capital, small]), common.Tokens.join([5], [capital])])
    experience, _ = module.estimate_advantages(learner, batch, torch.tensor([1.0, 0.0]), 0.1, config)
    assert experience.returns.tolist() == [[-1, -1, 1], [-2, 0, 0]]
