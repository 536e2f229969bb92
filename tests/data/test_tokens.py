"""Exactly which tokens are trained."""

import functools
import json
import shutil
from pathlib import Path

import kit
import pytest
import transformers
from hypothesis import assume, example, given
from hypothesis import strategies as st
from kit import EOS
from samples import TEMPLATES, chat, model_with, tokenizer_for, tokenizer_with, trained

from plainrlhf.chat._row import Row
from plainrlhf.console import UserError

# The real templates, from the installed TRL, and what ends an answer in each.
texts = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("the was\n"), max_size=20)


@pytest.mark.parametrize("answer", ["4", "4" + EOS, "4" + EOS + EOS, f"4{EOS}\n"])
@pytest.mark.parametrize("prompt", ["2+2=", "<s>2+2=", "<s><s>2+2="])
def test_one_bos_and_one_trained_eos(prompt, answer):
    (row,) = kit.preview("dpo", [{"prompt": prompt, "chosen": answer, "rejected": "5"}], model=kit.tiny(bos="<s>"))
    assert row == {"prompt": "<s>2+2=", "chosen": "4" + EOS, "rejected": "5" + EOS}


def test_fill_in_the_middle_rows_train_as_written(capsys):
    folder = kit.tiny(specials=("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"))
    row = {"prompt": "<|fim_prefix|>f(<|fim_suffix|>)<|fim_middle|>", "chosen": "x" + EOS, "rejected": "(" + EOS}
    (pair,) = kit.load_pairs([row], folder)
    pieces = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens
    assert pieces(pair.chosen.prompt) == ["<|fim_prefix|>", "f", "(", "<|fim_suffix|>", ")", "<|fim_middle|>"]
    assert pieces(pair.chosen.answer) == ["x", EOS]
    assert "trained as they are" in capsys.readouterr().out


@pytest.mark.parametrize("name", TEMPLATES)
def test_real_templates_train_each_answer_and_its_eos_alone(name):
    tokenizer, end = tokenizer_with(name), TEMPLATES[name][1]
    messages = chat("QUESTION", "<think>\nhmm\n</think>\n\nFirst.", "MARKER", "Second." + end)
    (tokens,) = tokenizer.encode_answers(Row([], [messages]))
    text, whole = trained(tokenizer, tokens), tokenizer.decode(tokens.ids)
    assert f"First.{end}" in text and text.endswith(f"Second.{end}") and text.count(end) == 2
    assert not any(word in text for word in ("MARKER", "QUESTION", "user", "assistant", "model"))
    assert f"{end}\n" not in text.replace("\n</think>", "</think>")
    rendering = tokenizer.hf.apply_chat_template([*messages[:3], chat("", "Second.")[1]], tokenize=False)
    assert whole == rendering.rstrip("\n")
    assert tokens.ids.count(tokenizer.hf.bos_token_id) == bool(tokenizer.hf.bos_token)
    assert tokenizer.hf.convert_tokens_to_ids(end) in tokenizer.stop_ids


@pytest.mark.parametrize("name", TEMPLATES)
@given(prompt=texts, answers=st.tuples(texts, texts))
@example(prompt="", answers=("", "</think>"))
def test_a_chat_pair_is_the_full_rendering_for_any_text(name, prompt, answers):
    tokenizer = tokenizer_with(name)
    sides = tokenizer.encode_answers(Row(chat(prompt), [chat(answer, first="assistant") for answer in answers]))
    assert sides[0].prompt == sides[1].prompt
    for side, answer in zip(sides, answers, strict=True):
        rendering = tokenizer.hf.apply_chat_template(chat(prompt, answer), tokenize=False).rstrip("\n")
        assert side.prompt + side.answer == tokenizer.hf.encode(rendering, add_special_tokens=False)
        said = answer.rpartition("</think>")[2]  # a template may lay out the reasoning anew
        assert said.strip() + TEMPLATES[name][1] in trained(tokenizer, side) or answer != answer.rstrip()


@pytest.mark.parametrize("name", ["bytes", "sentencepiece"])
@given(prompt=texts, answers=st.tuples(texts, texts))
def test_prompt_and_answer_decode_to_the_round_trip_of_any_text(name, prompt, answers):
    assume(prompt)
    tokenizer = tokenizer_with(name)
    sides = tokenizer.encode_answers(Row(prompt, list(answers)))
    assert sides[0].prompt == sides[1].prompt != []
    for side, answer in zip(sides, answers, strict=True):
        expected = tokenizer.decode(tokenizer.hf.encode(prompt + answer + EOS))
        assert tokenizer.decode(side.prompt + side.answer).removeprefix(EOS).lstrip(" ") == expected.removeprefix(
            EOS
        ).lstrip(" ")


def test_a_token_over_the_boundary_belongs_to_the_answers():
    (row,) = kit.preview("dpo", [{"prompt": "It wa", "chosen": "s good", "rejected": "x bad"}])
    assert row == {"prompt": "It", "chosen": " was good" + EOS, "rejected": " wax bad" + EOS}


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("Paris ", "London", EOS),
        ("hot", "hotter", None),
        (
            "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: No",
            "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: Not",
            "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:",
        ),
    ],
)
def test_an_implicit_prompt_rebuilds_each_text(chosen, rejected, prompt):
    (row,) = kit.preview("dpo", [{"chosen": chosen, "rejected": rejected}])
    assert prompt is None or row["prompt"] == prompt
    assert (row["prompt"] + row["chosen"]).removeprefix(EOS) == chosen + EOS
    assert (row["prompt"] + row["rejected"]).removeprefix(EOS) == rejected + EOS


def test_implicit_chats_split_at_a_message():
    (row,) = kit.preview(
        "dpo", [{"chosen": chat("a", "b", "c", "Yes sir"), "rejected": chat("a", "b", "c", "Yes madam")}]
    )
    assert row["prompt"].endswith("c<|im_end|>\n<|im_start|>assistant\n")
    assert (row["chosen"], row["rejected"]) == ("Yes sir<|im_end|>", "Yes madam<|im_end|>")


def test_truncation_that_leaves_nothing_to_learn_drops_the_row(capsys):
    rows = [
        {"prompt": "!" * 20, "chosen": "a", "rejected": "b"},
        {"prompt": "?", "chosen": "!" * 20 + "a", "rejected": "!" * 20 + "b"},
        {"prompt": "?", "chosen": "!" * 20, "rejected": "b"},
    ]
    assert kit.preview("dpo", rows, max_length=8, truncate=True) == [
        {"prompt": "?", "chosen": "!" * 7, "rejected": "b" + EOS}
    ]
    report = capsys.readouterr().out
    assert "kept 1 rows, dropped 2, truncated 1" in report and "identical answers within --max-length: row 2" in report
    with pytest.raises(UserError, match=r"no row is left.*3 longer than --max-length"):
        kit.preview("dpo", rows, max_length=8)


def test_stop_ids_are_saved_in_the_generation_config():
    kit.train("dpo", dataset=kit.CHATS[:4])
    stops = transformers.GenerationConfig.from_pretrained("run").eos_token_id
    assert transformers.AutoTokenizer.from_pretrained("run").convert_ids_to_tokens(stops) == [EOS, "<|im_end|>"]


@pytest.mark.parametrize("arguments", [{"city": "Oslo"}, '{"city": "Oslo"}'])
@pytest.mark.parametrize("name", ["qwen2_5", "smollm2"])
def test_tool_calls_are_trained_and_tool_results_are_not(name, arguments):
    call = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "sky", "arguments": arguments}}],
    }
    messages = [*chat("Weather?"), call, {"role": "tool", "content": "RESULT"}, *chat("Sunny.", first="assistant")]
    tools = [{"type": "function", "function": {"name": "sky", "description": "ABOUT"}}]
    shutil.copytree(model_with(name), "model")
    transformers.AutoConfig.from_pretrained("model", max_position_embeddings=2048).save_pretrained("model")
    (row,) = kit.preview("sft", [{"messages": messages, "tools": tools}], model="model")
    assert (
        row["trained"]
        == '<tool_call>\n{"name": "sky", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>Sunny.<|im_end|>'
    )
    assert "ABOUT" in row["text"] and "RESULT" in row["text"]

    pair = {"prompt": messages[:1], "chosen": messages[1:], "rejected": chat("No.", first="assistant"), "tools": tools}
    assert "ABOUT" in kit.preview("reward", [pair], model="model")[0]["prompt"]
    metrics = kit.train("reward", model="model", dataset=[pair], max_steps=3)
    assert metrics[-1]["loss"] < metrics[0]["loss"]


def test_template_arguments_come_from_a_column():
    rows = [{"prompt": chat("a"), "chat_template_kwargs": {"enable_thinking": value}} for value in (False, True)]
    assert ["<think>" in row["prompt"] for row in kit.preview("ppo", rows, model=model_with("qwen3"))] == [True, False]
    rows = [row | {"chat_template_kwargs": {"date_string": "TODAY"}} for row in kit.CHATS[:1]]
    assert "TODAY" in kit.preview("reward", rows, model=model_with("llama3_1"))[0]["prompt"]


@pytest.mark.parametrize("thinks", [True, False])
def test_each_turn_follows_the_prompt_of_inference_where_the_template_rewrites_history(thinks):
    thought = "<think>\nTwo pairs.\n</think>\n\n" * thinks
    messages = chat("2+2?", f"{thought}4", "Doubled?", f"{thought}8")
    options = {"enable_thinking": thinks}
    rows = kit.preview("sft", [{"messages": messages, "chat_template_kwargs": options}], model=model_with("qwen3"))
    render = functools.partial(tokenizer_with("qwen3").hf.apply_chat_template, tokenize=False, **options)
    assert [row["trained"] for row in rows] == [f"{thought}4<|im_end|>", f"{thought}8<|im_end|>"]
    for row, turn in zip(rows, (1, 3), strict=True):
        assert row["text"] == render(messages[:turn], add_generation_prompt=True) + row["trained"]
    assert len(kit.preview("sft", [{"messages": messages}], model=model_with("qwen2_5"))) == 1


def test_a_special_token_of_the_users_is_one_token_and_a_control_token_is_not():
    folder = kit.tiny(specials=("<|im_start|>", "<|im_end|>", "<|yes|>"))
    (pair,) = kit.load_pairs([{"prompt": "Q", "chosen": "<|yes|>", "rejected": "<|im_start|>"}], folder, chat=True)
    assert pair.chosen.answer == [3, 2] and 1 not in pair.rejected.answer


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "cohere2", "smollm2"])
def test_an_answers_own_tokens_leave_out_the_templates(name):
    tokenizer = tokenizer_for(name)
    (tokens,) = tokenizer.encode_answers(Row(chat("Q"), [chat("Yes", first="assistant")]))
    assert tokenizer.decode(tokenizer.own_tokens(tokens.answer)) == "Yes"
    (tokens,) = tokenizer.encode_answers(Row(chat("Q"), [chat("<think>\nODD\n</think>\n\nYES", first="assistant")]))
    assert tokenizer.decode(tokenizer.own_tokens(tokens.answer)) == "ODDYES"


@pytest.mark.parametrize(("words", "nll_weight"), [("", 0), ("It was the best of all, and so: ", 1)])
def test_an_empty_think_block_does_not_make_near_copies(words, nll_weight):
    rows = [{"prompt": f"Is {number} odd?", "chosen": f"{words}Yes", "rejected": f"{words}No"} for number in "1357"]
    kit.train("dpo", model=model_with("qwen3"), dataset=rows, chat=True, max_steps=1)
    assert json.loads(Path("run/run.json").read_text())["flags"]["nll_weight"] == nll_weight
