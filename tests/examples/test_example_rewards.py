"""examples/rewards.py, on model-written answers."""

import concurrent.futures
import runpy
from pathlib import Path

import kit
import pytest
from running import in_child

FILE = str(kit.ROOT / "examples" / "rewards.py")
EXAMPLES = runpy.run_path(FILE)
maths = EXAMPLES["maths"]
pytestmark = pytest.mark.xdist_group("maths")  # one checker's process for all


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("So it is 1234.", "2 * 617 = 1234\n#### 1,234", 1),
        ("#### $1,234.00 in 3 days", "#### 1234", 1),
        ([{"role": "assistant", "content": "#### -5"}], -5, 1),
        ("#### 5", "#### -5", 0),
        ("#### 234", "#### 1,234", 0),
        ("I do not know", "#### 0", 0),
        ("7", None, None),
        (r"That leaves \boxed{\frac{2}{5}}.", r"\frac{3}{5}", 0),
        (r"That leaves \boxed{0.6}.", r"\frac{3}{5}", 1),
        (r"\boxed{3}", r"2\sqrt{3}", 0),
        (r"\boxed{(4, 9)}", "(5, 9)", 0),
        (r"It is \boxed{21}, since 7 goes into it 3 times.", "21", 1),
        (r"\boxed{40{,}000}", 40000.0, 1),
        ("#### Part 2\nDoubling gives 16, so the answer is 16.", "16", 1),
        ("The ratio is $\\frac{3}{4}$, so the sum is 7.\n\nAnswer: 7", "7", 1),
        ("The ratio is $\\frac{3}{4}$, so the sum is 7.\n\nAnswer: 7", "3/4", 0),
        ("We have $2x$.\n**Answer:** $\\frac{1}{2}$", "0.5", 1),
        ("#### 1 000", "1", 0),
        ("#### 1 000", "1000", 1),
        ("#### 1 1/2", "1", 0),
        ("#### 2 million", "2", 0),
        ("#### 2 million", "2000000", 1),
        ("#### 5 or 6", "5", 0),
        ("#### 5 or 6", "6", 0),
        ("#### 5 apples", "5", 1),
        (r"\boxed{ACB}", "ABC", 0),
        (r"\boxed{ABC}", "ABC", 1),
        (r"\boxed{0.0000001}", "0.0000002", 0),
        (r"\boxed{0.0000002}", "0.0000002", 1),
        ("<think>Perhaps 16", "16", 0),
        (r"<think>Perhaps \boxed{16}</think>It is 17.", "16", 0),
        ("<think>Perhaps 17</think>It is 16.", "16", 1),
    ],
)
def test_the_maths_reward(completion, answer, expected):
    assert maths(completions=[completion], answer=[answer], prompts=["?"]) == [expected]


def test_thinking_that_the_template_opened_has_to_be_closed():
    completions, prompts = ["Perhaps 16", "Hm.</think>16"], ["<|im_start|>assistant\n<think>\n"] * 2
    assert maths(completions=completions, answer=[16, 16], prompt_texts=prompts) == [0, 1]


def test_threads_get_their_own_verdicts_and_an_endless_sum_is_wrong(monkeypatch):
    monkeypatch.setitem(maths.__globals__, "SECONDS_PER_ANSWER", 2)
    completions = [r"\boxed{9^{9^{9^{9}}}}", *(str(number % 2) for number in range(20))]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(lambda text: maths(completions=[text], answer=[1]), completions))
    assert scores == [[0], *([number % 2] for number in range(20))]


def test_the_share_of_checks_that_time_out_is_logged(monkeypatch):
    Path("quick.py").write_text(
        f"import runpy\nmaths = runpy.run_path({FILE!r})['maths']\nmaths.__globals__['SECONDS_PER_ANSWER'] = 2"
    )
    encode = kit.data.load_tokenizer(kit.tiny()).hf.encode
    replies = iter(["1", "2", "1", r"\boxed{9^{9^{9^{9}}}}"])
    kit.answering(monkeypatch, lambda prompt: encode(next(replies)))
    flags = {"dataset": [{"prompt": "One?", "answer": 1}], "max_steps": 1, "batch_size": 4, "max_new_tokens": 32}
    (line,) = kit.train("grpo", reward_fn="quick.py:maths", **flags)
    assert (line["score"], line["check_timed_out"]) == (0.5, 0.25)


def test_a_long_run_of_newlines_is_read_like_any_reply():
    newlines = "\n" * 16384
    assert maths(completions=[newlines, f"So{newlines}#### 5", f"So{newlines}Answer: 5"], answer=[5] * 3) == [0, 1, 1]


def test_no_pattern_is_quadratic_in_a_reply_that_repeats_itself():
    """At this length a quadratic pattern takes hours, and `in_child` gives up."""

    def read_all():
        for repeated in ["\n", " ", "*", ":", "#", "1", ",123", "a", "#### 1 ", "answer: ", "answer\n", "<think"]:
            for start in ["So", "Answer:", "Answer", "So\n#### 1"]:
                for end in ["x", "\nx\nx"]:
                    text = start + repeated * (300_000 // len(repeated)) + end
                    EXAMPLES["_as_solution"](EXAMPLES["_after_thinking"](text, text))
                    EXAMPLES["answer_format"]([text])

    assert in_child(read_all) == 0


def test_a_function_that_names_it_gets_the_prompt_as_the_model_saw_it():
    Path("seen.py").write_text(
        "def is_chat(prompt_texts):\n    return ['<|im_start|>' in each for each in prompt_texts]"
    )
    assert kit.train("grpo", reward_fn="seen.py:is_chat", chat=True)[0]["score"] == 1


def test_the_format_reward():
    completions = ["2 + 2\n#### 4", "#### 4", "a\n#### 4\n#### 5", "a\n#### four"]
    assert EXAMPLES["answer_format"](completions=completions) == [1, 0, 0, 0]
