"""compare.py: its statistics on paper and by simulation, and its figures against stock transformers."""

import dataclasses
import html.parser
import itertools
import json
import math
import shutil
from pathlib import Path
from unittest import mock

import kit
import pytest
import torch
from comparing import PROMPTS, VOWELS, results, words
from reward_functions import vowels
from running import on_two_processes

import common
import compare
from plainrlhf import console, data, scoring
from plainrlhf.console import UserError
from plainrlhf.models import Sampling


def at_equal_length(outcomes, extra_length):
    return compare.rate_at_equal_length(outcomes, extra_length, torch.arange(len(outcomes)))


def test_the_statistics_on_paper():
    assert compare.wins(torch.tensor([2, 0, -1, math.nan])).tolist() == pytest.approx(
        [1, 0.5, 0, math.nan], nan_ok=True
    )
    rate, interval = compare.rate_with_interval(torch.tensor([1.0] * 14 + [0.0] * 2 + [math.nan]), torch.arange(17))
    margin = 1.96 * math.sqrt(0.8 * 0.2 / 20)  # 16 of 20, with the four added
    assert (rate, interval) == (14 / 16, pytest.approx([0.8 - margin, 0.8 + margin]))
    scores = torch.tensor([[3.0, 0.0, 1.0, 7.0], [2.0, 2.0, 5.0, -1.0]])
    for n in (1, 2, 4):
        picks = [max(some) for row in scores.tolist() for some in itertools.combinations(row, n)]
        assert compare.best_of(scores, n) == pytest.approx(sum(picks) / len(picks))
    assert compare.best_of(torch.tensor([[1, 0, 0, 0]]), 2) == 0.5  # 1 - C(3, 2) / C(4, 2)
    assert (compare.best_of_kl(1), compare.best_of_kl(8)) == (0, pytest.approx(1.204, abs=1e-3))
    assert compare.variety(["a b a b", "a b"]) == 0.5


@pytest.mark.parametrize(
    ("prompts", "answers", "ties", "chance"), [(20, 1, 0, 0.9), (50, 1, 0.6, 0.6), (40, 8, 0, 0.7)]
)
def test_the_interval_covers_the_truth_19_times_in_20(prompts, answers, ties, chance):
    torch.manual_seed(0)
    truth, covered = ties / 2 + (1 - ties) * chance, 0
    for _ in range(1000):
        own = torch.distributions.Beta(chance, 1 - chance).sample((prompts, 1))  # a prompt's answers go together
        outcomes = (torch.rand(prompts, answers) < own).float().masked_fill(torch.rand(prompts, answers) < ties, 0.5)
        low, high = compare.rate_with_interval(outcomes, torch.arange(prompts)[:, None].expand_as(outcomes))[1]
        covered += low <= truth <= high
    assert 930 <= covered <= 990


def test_a_gain_from_length_alone_vanishes_at_equal_length():
    torch.manual_seed(0)
    extra = (torch.randn(4000) * 10 + 8).round()
    assert compare.wins(extra).mean() > 0.75
    assert at_equal_length(compare.wins(extra), extra)[0] == pytest.approx(0.5)
    assert at_equal_length((torch.rand(4000) < 0.7).float(), extra)[0] == pytest.approx(0.7, abs=0.03)
    assert at_equal_length(torch.tensor([1.0, 0.5]), torch.zeros(2))[0] == pytest.approx(0.75)
    assert math.isnan(at_equal_length(torch.ones(2), torch.ones(2))[0])


def test_one_pair_of_equal_length_gives_no_certainty():
    rate, (low, high) = at_equal_length(torch.ones(200), torch.tensor([0] + [5] * 199))
    assert rate == pytest.approx(1) and low < 0.25 and high == 1


def verdicts(prompts, answers, merit=0.0, pay_for_length=0.0, longer_by=0.0, alike=0.0):
    """On 500 simulated comparisons. The answers to a prompt go together, and the share `alike` are the same."""
    torch.manual_seed(0)
    config, found = compare.Config(rewards=scoring.Flags(reward_fn=[VOWELS])), []
    first = compare.Answers([], *torch.zeros(4, prompts, answers), each_reward={})
    for _ in range(500):
        differs = torch.rand(prompts, answers) >= alike
        length = (4 * torch.randn(prompts, answers) + longer_by).round() * differs
        score = (
            merit + 2 * torch.randn(prompts, 1) + torch.randn(prompts, answers) + pay_for_length * length
        ) * differs
        result = compare.judge_answers(dataclasses.replace(first, score=score, length=length), first, config)
        found.append(compare.verdict_on_answers(result | {"name": "ours"}, "theirs"))
    return found


def share_with(word, sentences):
    return sum(word in sentence for sentence in sentences) / len(sentences)


@pytest.mark.parametrize(("prompts", "answers", "alike"), [(10, 1, 0), (10, 8, 0), (10, 32, 0), (100, 4, 0.8)])
def test_with_no_true_difference_one_verdict_in_twenty_is_false_at_most(prompts, answers, alike):
    found = verdicts(prompts, answers, alike=alike)
    assert share_with("beats", found) + share_with("loses", found) <= 0.06


@pytest.mark.parametrize("prompts", [15, 300])
def test_a_gain_is_put_down_to_length_or_cleared_of_it_only_if_that_is_so(prompts):
    of_merit, of_length = (
        verdicts(prompts, 2, merit=2, longer_by=4),
        verdicts(prompts, 2, pay_for_length=9, longer_by=4),
    )
    assert share_with("goes with", of_merit) <= 0.06 and of_length.count("ours beats theirs.") <= 0.06 * 500
    if prompts == 300:
        assert of_merit.count("ours beats theirs.") > 0.9 * 500 and share_with("goes with", of_length) > 0.9


@pytest.mark.parametrize("prompts", [10, 100])
def test_a_ranking_by_chance_is_called_so(prompts):
    torch.manual_seed(0)
    found = []
    for _ in range(500):
        prompt_of = torch.arange(prompts).repeat_interleave(torch.randint(1, 10, (prompts,)))
        leads = 2 * torch.randn(prompts)[prompt_of] + torch.randn(len(prompt_of))
        interval = compare.rate_with_interval(compare.wins(leads), prompt_of)[1]
        found.append(compare.verdict_on_pairs({"name": "ours", "accuracy_interval": interval, "longer_wins": 0.5}))
    assert share_with("within the noise", found) >= 0.94


def test_paired_draws_follow_each_model_whatever_the_order_of_the_vocabulary():
    """The second model has a bad token in place of a middling one. By the inverse CDF it wins 85% in this order."""
    torch.manual_seed(0)
    better, worse = torch.tensor([0.1] * 10), torch.tensor([0.0] + [0.1] * 8 + [0.2])
    scores, uniforms, rates = torch.tensor([*range(9), -30.0]), torch.rand(40_000), []
    for order in (torch.arange(10), torch.randperm(10), torch.randperm(10)):
        first, second = (
            order[Sampling(paired=True).draw(model[order].log().expand(len(uniforms), -1), uniforms)[0]]
            for model in (better, worse)
        )
        torch.testing.assert_close(second.bincount() / len(uniforms), worse, atol=0.01, rtol=0)
        rates.append(compare.wins(scores[second] - scores[first]).mean().item())
    assert max(rates) < 0.5 and max(rates) - min(rates) < 0.01


def test_like_models_get_like_answers():
    model = kit.stock(kit.tiny())
    model.lm_head.weight.data += 0.002 * torch.randn_like(model.lm_head.weight)
    shutil.copytree(kit.tiny(), "near")
    model.save_pretrained("near")
    Path("ids.py").write_text("def first_id(completion_ids):\n    return [ids[0] for ids in completion_ids]")
    flags = {"reward_fn": "ids.py:first_id", "best_of": 100, "max_new_tokens": 1}
    with mock.patch.object(compare, "wins", wraps=compare.wins) as wins:
        results(model=[kit.tiny(), "near"], **flags)
    assert (wins.call_args.args[0] != 0).float().mean() < 0.02  # they are 0.5% apart


@pytest.mark.parametrize(("pass_score", "expected"), [(None, ["right", "right"]), (0, ["right", "a", "b", "right"])])
def test_the_chats_for_sft_have_no_answer_that_failed_or_was_cut_off(pass_score, expected):
    texts = ["right", "a", "a", "right, cut", "b", "a", "right", "right", "right, cut", "right, cut"]
    check = torch.tensor([float("right" in text) for text in texts]).view(5, 2)
    ended = torch.tensor(["cut" not in text for text in texts]).view(5, 2)
    by_prompt = list(map(list, zip(texts[::2], texts[1::2], strict=True)))
    answers = compare.Answers(by_prompt, check, length=check, ended=ended, kl=check, each_reward={"check": check})
    files = compare.training_data(
        [common.Prompt([1], "?")] * 5, [{}] * 5, answers, compare.Config(pass_score=pass_score)
    )
    assert [json.loads(line)["completion"] for line in files["best.jsonl"].splitlines()] == expected
    assert [json.loads(line)["chosen"] for line in files["pairs.jsonl"].splitlines()] == ["right", "right, cut"]


def test_a_model_ties_with_itself_and_a_trained_one_wins(capsys, monkeypatch):
    kit.train("grpo", max_steps=12, learning_rate=0.01, kl_coef=0, batch_size=32, lr_schedule="constant")
    monkeypatch.setattr(compare, "usable", lambda answers, config: answers.score.isfinite())  # none of them ends
    first, same, trained = results(model=[kit.tiny(), kit.tiny(), "run"], reward_fn=VOWELS, best_of=4)
    assert first == same and (same["win_rate"], same["kl"]) == (0.5, 0)
    assert trained["win_rate_interval"][0] > 0.5 and trained["score"] > first["score"] and trained["kl"] > 0
    assert [each["n"] for each in first["best_of"]] == [1, 2, 4]
    assert first["best_of"][0]["score"] == pytest.approx(first["score"])
    assert "is within the noise of" in (shown := capsys.readouterr().out) and "run beats" in shown

    best, pairs = kit.read_rows("report/best.jsonl"), kit.read_rows("report/pairs.jsonl")
    assert sum(row["score"] for row in best) / 12 == pytest.approx(trained["best_of"][-1]["score"])
    assert all(vowels([row["chosen"]]) > vowels([row["rejected"]]) for row in pairs)
    for script, name in (("sft", "best"), ("dpo", "pairs")):
        assert len(kit.train(script, dataset=f"report/{name}.jsonl", output_dir=script)) == 2
    with pytest.raises(UserError, match="would overwrite"):
        results(model=["run"], dataset="report/pairs.jsonl")


def test_greedy_answers_their_kl_and_the_accuracy_equal_stock_transformers():
    kit.train("dpo", lora_rank=2, learning_rate=0.02, save_every=1)
    for path in Path("run").glob("adapter_*"):  # as in a run that was stopped
        path.unlink()
    pairs = kit.load_pairs(kit.PAIRS[20:32])
    _, result = results(model=[kit.tiny(), "run"], dataset=kit.PAIRS[20:32], temperature=0)
    base, trained = kit.stock(kit.tiny()), kit.stock("run/checkpoint-2")

    def log_ratio(prompt, answer):
        return (kit.naive_logprobs(trained, prompt, answer) - kit.naive_logprobs(base, prompt, answer)).sum().item()

    tokenizer = kit.data.load_tokenizer(kit.tiny())
    prompts = [tokenizer.hf.encode(row["prompt"]) for row in PROMPTS]
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": tokenizer.stop_ids}
    answers = [trained.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts]
    assert result["kl"] == pytest.approx(sum(map(log_ratio, prompts, answers)) / 12, abs=1e-3)
    leads = [
        log_ratio(p.chosen.prompt, p.chosen.answer) > log_ratio(p.rejected.prompt, p.rejected.answer) for p in pairs
    ]
    assert result["accuracy"] == pytest.approx(sum(leads) / 12) and result["score"] is None


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_reward_model_gets_the_accuracy_of_its_training_run_on_the_same_split(lora_rank):
    flags = {"dataset": kit.PAIRS[:40], "eval_fraction": 0.4}
    last = kit.train("reward", lora_rank=lora_rank, **flags)[-1]
    (result,) = results(model=["run"], **flags)
    assert (result["accuracy"], result["longer_wins"]) == pytest.approx(
        (last["eval/accuracy"], last["eval/longer_wins"])
    )


def test_another_vocabulary_gets_a_win_rate_and_no_kl():
    _, other = results(model=[kit.tiny(), kit.tiny("gpt2", size=300)], reward_fn=VOWELS, chat=True)
    assert other["kl"] is None and 0 < other["win_rate"] < 1


def test_text_stays_text_in_the_page_which_fetches_nothing():
    name, prompt = "_<b>$x^$", "</p><script>alert(1)</script><img src=x>"
    kit.train("grpo", output_dir=name)
    results(model=[kit.tiny(), name], dataset=[{"prompt": prompt}], reward_fn=VOWELS)
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attrs: tags.append((tag, dict(attrs))), texts.append
    parser.feed(Path("report/report.html").read_text("utf-8"))
    assert prompt in texts and name in texts and not {"script", "b", "a", "link"} & {tag for tag, _ in tags}
    assert [attrs["src"][:10] for tag, attrs in tags if tag == "img"] == ["data:image"]


def test_two_processes_give_the_same_report():
    shutil.copytree(kit.tiny("gpt2"), "other")
    flags = {"model": [kit.tiny(), "other"], "dataset": kit.PAIRS[:9], "reward_model": kit.tiny(labels=1)}
    expected = results(**flags)
    done = on_two_processes(kit.ROOT / "compare.py", *words(fsdp=True, **flags))
    assert done.returncode == 0, done.stderr[-3000:]
    _, result = json.loads(Path("report/report.json").read_text())["models"]
    for key in ("score", "kl", "win_rate", "accuracy"):
        assert result[key] == pytest.approx(expected[1][key], abs=1e-4)


def test_each_tokenizer_is_loaded_once(monkeypatch):
    names = [kit.tiny(), kit.tiny("qwen2"), kit.tiny(labels=1)]
    loaded = []
    load = data.load_tokenizer
    monkeypatch.setattr(
        data, "load_tokenizer", lambda name, *args, **flags: loaded.append(name) or load(name, *args, **flags)
    )
    words = ["--model", *names, "--dataset", kit.write_rows(kit.PAIRS[:2]), "--max-new-tokens", "0"]
    compare.main(console.parse(compare.Config, words))
    assert loaded == names


def test_a_mean_has_students_interval_over_prompts():
    mean, interval = compare.mean_with_interval(torch.tensor([[0.0, 2], [2, 2], [math.nan, 3], [math.nan, math.nan]]))
    assert (mean, interval) == (2, pytest.approx([2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5], abs=1e-3))
    assert compare.equal_groups(torch.tensor([[0.35, 0.35], [0, 1], [math.nan, 1], [2, 1]])) == 0.5


def test_a_win_on_one_reward_alone_shows_as_that(capsys):
    Path("r.py").write_text(
        "def right(completions, log_metric):\n    log_metric('asked', 3)\n    return [0] * len(completions)\n"
        "def taught(completions): return [text.count('~') for text in completions]"
    )
    kit.train("sft", dataset=[{"text": "~" * 30}] * 4, learning_rate=0.02, max_steps=10)
    rows = [{"prompt": f"{row}~"} for row in range(12)]
    _, ours = results(model=[kit.tiny(), "run"], dataset=rows, reward_fn=["r.py:right", "r.py:taught"], best_of=2)
    assert (ours["parts"]["reward/right"], ours["parts"]["asked"], ours["parts"]["reward/taught"]) == (
        0,
        3,
        ours["score"],
    )
    said = capsys.readouterr().out
    assert "It gains nothing on reward/right." in said and "reward/taught" in said and "50% (" not in said

    by_prompt = [line["models"][1] for line in kit.read_rows("report/scores.jsonl")]
    for name in ("score", "kl"):
        mean, interval = compare.mean_with_interval(torch.tensor([each[name] for each in by_prompt]))
        assert [mean, *interval] == pytest.approx([ours[name], *ours[f"{name}_interval"]]) and len(by_prompt) == 12
    page = Path("report/report.html").read_text()
    assert "rows.jsonl: 12 prompts. Answers to each: 2, of up to 6 tokens, at temperature 1" in page


def test_the_reference_need_not_be_the_model_to_beat():
    names = [kit.tiny(), kit.tiny("qwen2"), kit.tiny("gpt2")]
    flags = {"dataset": kit.PAIRS[:6], "reward_fn": VOWELS}
    from_the_first = results(model=names, **flags)[1:]
    against_the_second = results(model=names[1:], **flags)
    for found, measured, beaten in zip(
        results(model=names[1:], ref_model=names[0], **flags), from_the_first, against_the_second, strict=True
    ):
        assert (found["kl"], found["accuracy"], found["win_rate"]) == (
            measured["kl"],
            measured["accuracy"],
            beaten["win_rate"],
        )


def test_agents_are_judged_on_the_tasks_that_they_held_out():
    Path("e.py").write_text(
        "class E:\n def reset(self, level):\n  self.left = level % 3\n"
        "  self.metrics = {'success': level >= 0}\n  return 'Q'\n"
        " def step(self, text):\n  self.left -= 1\n  return 'On', 1 + len(text) / 1000, self.left < 0"
    )
    held_out = kit.write_rows([{"level": level} for level in (0, 1, 2, -1)], "held.jsonl")
    kit.train("agent", env="e.py:E", dataset=[{"level": 7}, {"level": 8}], eval_dataset=held_out, learning_rate=0.01)
    first, same, trained = results(model=[kit.tiny(), kit.tiny(), "run"], env="e.py:E", dataset=None, max_turns=2)
    assert (first["parts"]["success"], first["parts"]["turns"], first["ended"]) == (0.75, 1.75, 0.5)
    assert (
        1.75 < first["score"] == same["score"] < 1.85 and (same["win_rate"], same["kl"]) == (0.5, 0) and trained["kl"]
    )


def test_it_takes_a_runs_limits_and_reward_model_and_only_names_its_code(capsys):
    Path("mine.py").write_text("open('ran', 'w')\ndef zero(prompts): return [0] * len(prompts)")
    kit.train("grpo", reward_model=kit.tiny(labels=1), reward_fn="mine.py:zero", max_new_tokens=3, max_length=99)
    Path("ran").unlink()
    first, _ = results(model=[kit.tiny(), "run"], max_new_tokens=None)
    assert first["length"] <= 3 and first["score"] is not None and not Path("ran").exists()
    assert json.loads(Path("report/report.json").read_text())["flags"]["max_length"] == 99
    assert "add: --reward-fn mine.py:zero" in capsys.readouterr().out


def test_a_shorter_winner_of_a_check_raises_no_doubt_about_length():
    first = {"name": "theirs", "length": 9, "parts": {}}
    ours = first | {
        "name": "ours",
        "win_rate": 0.9,
        "win_rate_interval": [0.8, 1],
        "win_rate_at_equal_length_interval": None,
    }
    for length, flags, has_doubt in [(3, {}, False), (12, {}, True), (3, {"reward_model": "model"}, True)]:
        config = compare.Config(rewards=scoring.Flags(reward_fn=[VOWELS], **flags))
        (line,) = compare.verdicts([first, ours | {"length": length}], first, config)
        assert ("length" in line) == has_doubt


@pytest.mark.parametrize("file", ["answers.jsonl", "pairs.jsonl"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_sampled_answers_are_trained_by_their_scores_and_end_as_they_did(file, is_chat):
    scores, ended = torch.tensor([[0.0, 2, 1]]), torch.tensor([[1.0, 0, 1]])
    answers = compare.Answers([[" bad", " good but", " fair"]], scores, scores, ended, scores, {})
    prompt = common.Prompt([1], [{"role": "user", "content": "Q"}] if is_chat else "Q")
    Path(file).write_text(compare.training_data([prompt], [{}], answers, compare.Config())[file])
    end = "<|im_end|>" if is_chat else kit.EOS
    pairs = [(" good but", f" bad{end}"), (" good but", f" fair{end}"), (f" fair{end}", f" bad{end}")]
    assert [(row["chosen"], row["rejected"]) for row in kit.preview("dpo", file)] == pairs[
        : 3 if "answers" in file else 1
    ]
    assert [row["trained"] for row in kit.preview("kto", file)] == list(pairs[0])
    assert all(end in row["chosen"] for row in kit.preview("reward", file))  # where every text is scored
