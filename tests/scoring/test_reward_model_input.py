"""A reward model reads a sampled response exactly as it read its training rows."""

import functools

import comparing
import kit
import pytest
import torch
from samples import FOLDER, NAMES, chat, tokenizer_for

from plainrlhf import data, models, scoring
from plainrlhf.chat import Row, Turns, as_answer
from plainrlhf.console import UserError
from plainrlhf.records import Prompt

ASKED = chat("2+2?")
PLAIN = {"role": "assistant", "content": "Four."}
REASONED = PLAIN | {"reasoning_content": "Two and two."}
IN_TAGS = PLAIN | {"content": "<think>\nTwo and two.\n</think>\n\nFour."}
ONLY_REASONING = {"role": "assistant", "content": "", "reasoning_content": "Two and"}
OTHER = {"role": "assistant", "content": "Five.", "reasoning_content": "A guess."}


@functools.cache
def chat_tokenizer(name):
    tokenizer = tokenizer_for(name)
    tokenizer.format = "chat"
    return tokenizer


def written(policy, message):
    """The prompt, and the response of a policy that has learned this answer by heart."""
    (tokens,) = policy.encode_answers(Row(ASKED, [[message]]))
    return Prompt(tokens.prompt, ASKED), tokens.answer


def cut_off_after(words, policy, response):
    return next(response[:count] for count in range(len(response)) if words in policy.decode(response[:count]))


def scored(scorer, policy, prompt, response):
    return scorer.encode_for_reward(prompt.text, as_answer(policy, prompt, response), {})


def trained_on(scorer, message):
    return scorer.encode_answers(Row(ASKED, [[message]]), for_scorer=True)[0].ids


def hides_reasoning(name):
    """These templates show a finished turn without its reasoning, so reward.py refuses rows that have any."""
    if not name.startswith(("deepseek_r1", "deepseekv3")):
        return False
    return "Two and two." not in chat_tokenizer(name).hf.apply_chat_template([*ASKED, IN_TAGS], tokenize=False)


@pytest.mark.parametrize("name", NAMES)
def test_a_response_that_equals_a_rows_answer_gets_that_rows_ids(name):
    own = chat_tokenizer(name)
    others = [chat_tokenizer(other) for other in ("smollm2", "qwen3", "gptoss")]
    for policy, scorer in [(own, own), *((own, other) for other in others), *((other, own) for other in others)]:
        assert scored(scorer, policy, *written(policy, PLAIN)) == trained_on(scorer, PLAIN)
        if scorer is own and hides_reasoning(name):
            with pytest.raises(UserError, match="loses the answer's reasoning"):
                trained_on(scorer, REASONED)
            continue
        for message in (REASONED, IN_TAGS):
            assert scored(scorer, policy, *written(policy, message)) == trained_on(scorer, message)
        prompt, response = written(policy, REASONED)
        unfinished = cut_off_after("Two and", policy, response)
        assert scored(scorer, policy, prompt, unfinished) == trained_on(scorer, ONLY_REASONING)


@pytest.mark.parametrize("name", NAMES)
def test_a_function_gets_the_reasoning_in_think_tags(name):
    policy = chat_tokenizer(name)

    def words(prompt, response):
        return "".join(scoring.completion(policy, prompt, response).split())

    prompt, response = written(policy, REASONED)
    assert words(prompt, response) == "<think>Twoandtwo.</think>Four."
    assert words(prompt, cut_off_after("Two and", policy, response)) == "<think>Twoand"
    assert words(*written(policy, PLAIN)) in ("Four.", "<think></think>Four.")


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "olmo3_think", "lfm2_2_5", "gemma4_v10", "gptoss"])
@pytest.mark.parametrize(
    "message",
    [
        PLAIN | {"content": "<think>Two and two.</think>Four."},
        PLAIN | {"content": "<think>\n\n</think>\n\nFour."},
        PLAIN | {"reasoning_content": "\nTwo and two.\n"},
        {"role": "assistant", "content": "<|start|> is one.", "reasoning_content": "Is <|end|> a token?"},
        PLAIN,
    ],
)
def test_the_ids_depend_neither_on_a_rows_spacing_nor_on_its_other_answer(name, message):
    tokenizer = chat_tokenizer(name)
    chosen, _ = tokenizer.encode_answers(Row(ASKED, [[message], [OTHER]]), for_scorer=True)
    assert scored(tokenizer, tokenizer, *written(tokenizer, message)) == chosen.ids


@pytest.mark.parametrize("name", ["gptoss", "muse_glimmer", "inkling", "gemma4", "mistral_large_4"])
def test_no_markup_is_taken_for_the_answer_wherever_a_response_is_cut_off(name):
    policy = chat_tokenizer(name)
    prompt, response = written(policy, REASONED)
    for count in range(1, len(response)):
        assert IN_TAGS["content"].startswith(scoring.completion(policy, prompt, response[:count]))


def test_an_environment_gets_the_reasoning_in_think_tags_too():
    policy = chat_tokenizer("gptoss")
    assert Turns(policy, {}, None, 256).text(written(policy, REASONED)[1]) == IN_TAGS["content"]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_5_think", "deepseek_r1_distill", "gptoss", "gemma4"])
def test_a_row_that_was_cut_off_while_thinking_trains_the_tokens_that_were_sampled(name):
    """compare.py writes such rows, from the text that reward functions get."""
    policy = chat_tokenizer(name)
    prompt, response = written(policy, REASONED)
    unfinished = cut_off_after("Two and", policy, response)
    message = {"role": "assistant", "content": scoring.completion(policy, prompt, unfinished)}
    (tokens,) = policy.encode_answers(Row(ASKED, [[message]], is_cut_off=[True]))
    assert tokens.ids == prompt.ids + unfinished


@pytest.mark.parametrize("name", NAMES)
def test_a_response_that_stops_at_once_is_scored_as_an_empty_answer(name):
    scorer = chat_tokenizer(name)
    prompt, response = written(scorer, PLAIN)
    expected = scorer.decode(trained_on(scorer, PLAIN)).replace("Four.", "")
    assert "".join(scorer.decode(scored(scorer, scorer, prompt, response[-1:])).split()) == "".join(expected.split())


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_that_is_cut_ends_as_a_response_does(name):
    scorer = chat_tokenizer(name)
    expected = scorer.encode_for_reward(ASKED, "!!!", {})
    (long,) = scorer.encode_answers(Row(ASKED, [chat("!" * 30, first="assistant")]), for_scorer=True)
    assert scorer.cut(long, len(expected), for_scorer=True).ids == expected


@pytest.mark.parametrize("model", [{}, {"bos": "<s>"}, {"kind": "distilbert"}])
def test_plain_text_that_is_cut_ends_as_a_response_does(model, capsys):
    folder = kit.tiny(**model)
    scorer = data.load_tokenizer(folder)
    scorer.format = "plain"
    expected = scorer.encode_for_reward("?", "!!!", {})
    rows = [
        {"prompt": "?", "chosen": "!" * 30, "rejected": "."},
        {"prompt": "????", "chosen": "!" * 30, "rejected": "."},
    ]
    (pair,) = kit.load_pairs(rows, folder, for_scorer=True, max_length=len(expected), truncate=True)
    assert pair.chosen.ids == expected
    assert pair.rejected.ids == scorer.encode_for_reward("?", ".", {})
    assert "no answer left within --max-length" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("policy_template", "scorer_template"),
    [("gptoss", "gptoss"), ("gemma4_v10", "gemma4_v10"), ("gptoss", "qwen3_5_think")],
)
def test_the_scripts_give_an_answer_the_score_that_training_gave_it(policy_template, scorer_template, monkeypatch):
    rows = [{"prompt": ASKED, "chosen": [REASONED], "rejected": [OTHER]}]
    flags = {"model": kit.tiny(longest=512), "dataset": rows, "batch_size": 1}
    kit.train("reward", chat_template=FOLDER / f"{scorer_template}.jinja", output_dir="scorer", **flags)
    kit.train("dpo", chat_template=FOLDER / f"{policy_template}.jinja", output_dir="policy", **flags)
    (pair,) = kit.load_pairs(rows, "scorer", for_scorer=True)
    expected = kit.stock("scorer", classifier=True)(torch.tensor([pair.chosen.ids])).logits.item()

    _, response = written(models.load_tokenizer(models.Flags("policy")), REASONED)
    kit.answering(monkeypatch, lambda prompt: response)
    flags = {"model": "policy", "reward_model": "scorer", "dataset": [{"prompt": ASKED}], "max_new_tokens": 64}
    for script in ("ppo", "grpo"):
        kit.train(script, output_dir=script, max_steps=1, **flags)
        sample = kit.read_rows(f"{script}/samples.jsonl")[0]
        assert sample["score"] == pytest.approx(expected, abs=1e-5)
        assert sample["completion"] == IN_TAGS["content"]

    (result,) = comparing.results(trained_rows=True, **flags)
    assert result["score"] == pytest.approx(expected, abs=1e-5)
