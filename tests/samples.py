"""Rows, chats and tokenizers that several test modules use."""

import functools
import importlib.resources
import re

import datasets
import kit
import tokenizers
import transformers
from kit import EOS

from plainrlhf import data

USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "A"), ("assistant", "B")]
)

PROMPT = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"

PAIR = {"prompt": PROMPT, "chosen": "A<|im_end|>", "rejected": "B<|im_end|>"}

PAIR_LAYOUTS = {
    "trl": ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, {}),
    "implicit": ({"chosen": [USER, GOOD], "rejected": [USER, BAD]}, {}),
    "ultrafeedback": ({"prompt": "Q", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]}, {}),
    "sharegpt": (
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
        {},
    ),
    "alpaca": ({"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"}, {}),
    "orca": ({"system": "", "question": "Q", "chosen": "A", "rejected": "B"}, {}),
    "openai": ({"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, {}),
    "parts": (
        {"prompt": [USER | {"content": [{"type": "text", "text": "Q"}]}], "chosen": [GOOD], "rejected": [BAD]},
        {},
    ),
    "hh": ({"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"}, {"chat": True}),
    "columns": ({"q": "Q", "j": "A", "k": "B"}, {"chat": True, "columns": ["prompt=q", "chosen=j", "rejected=k"]}),
}

_CHATML = {"specials": ("<|im_start|>", "<|im_end|>")}

_LLAMA = {"specials": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"), "bos": "<|begin_of_text|>"}

_GEMMA = {"specials": ("<start_of_turn>", "<end_of_turn>"), "bos": "<bos>"}

TEMPLATES = {
    "qwen2_5": (_CHATML, "<|im_end|>"),
    "qwen3": (_CHATML, "<|im_end|>"),
    "qwen3_thinking_2507": (_CHATML, "<|im_end|>"),
    "smollm2": (_CHATML, "<|im_end|>"),
    "llama3": (_LLAMA, "<|eot_id|>"),
    "llama3_1": (_LLAMA, "<|eot_id|>"),
    "gemma": (_GEMMA, "<end_of_turn>"),
    "gemma3": (_GEMMA, "<end_of_turn>"),
}


def chat(*contents, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[index % 2], "content": content} for index, content in enumerate(contents)]


def model_with(name):
    source = (importlib.resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    return kit.tiny(template=source, **TEMPLATES[name][0])


@functools.cache
def tokenizer_with(name):
    if name in TEMPLATES:
        return data.load_tokenizer(model_with(name))
    if name == "bytes":
        return data.load_tokenizer(kit.tiny(bos="<s>"))
    backend = tokenizers.SentencePieceBPETokenizer(unk_token="<unk>")  # adds a first space, and has unknown letters
    backend.train_from_iterator(
        [pair["chosen"] for pair in kit.PAIRS], 200, special_tokens=["<unk>", EOS], show_progress=False
    )
    hf = transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token=EOS)
    return data.Tokenizer(hf, transformers.LlamaConfig(), [])


def trained(tokenizer, tokens):
    return tokenizer.decode([token for token, scored in zip(tokens.ids, tokens.scored, strict=True) if scored])


FOLDER = importlib.resources.files("trl") / "chat_templates"

NAMES = sorted(path.name.removesuffix(".jinja") for path in FOLDER.iterdir() if path.name.endswith(".jinja"))

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "ABOUT", "parameters": PARAMETERS}}]


def call(port):
    function = {"name": "tide", "arguments": {"port": port}}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abc123xyz", "type": "function", "function": function}],
    }


@functools.cache
def _bytes():
    return kit.make_tokenizer(specials=(), bos="<s>").backend_tokenizer.to_str()


def tokenizer_for(name):
    """Its only stop is an EOS that the template need not know of, as in a base model."""
    source, backend = (FOLDER / f"{name}.jinja").read_text(), tokenizers.Tokenizer.from_str(_bytes())
    hf = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source, eos_token=EOS, bos_token="<s>"
    )
    tokens = r"<[|｜][^\s<>'\"{}]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:think|s|assistant|user|system)>"
    hf.add_tokens(sorted(set(re.findall(tokens, source))), special_tokens=True)
    return data.Tokenizer(hf, transformers.LlamaConfig(), [])


def sides(rows, **flags):
    return [
        (row["chosen"].removesuffix(kit.EOS), row["rejected"].removesuffix(kit.EOS))
        for row in kit.preview("dpo", rows, **flags)
    ]


def saved(rows, suffix):
    getattr(datasets.Dataset.from_list(rows), f"to_{suffix.removesuffix('l')}")(f"rows.{suffix}")
    return f"rows.{suffix}"
