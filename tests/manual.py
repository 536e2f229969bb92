"""The manual's pages, and tiny stand-ins for what its commands would download."""

import functools
import re
import shutil
from pathlib import Path

import kit
import transformers

PATHS = {path.name: path for path in [*kit.ROOT.glob("*.md"), *kit.ROOT.glob("docs/*.md")]}
PATHS |= {f"course/{path.name}": path for path in kit.ROOT.glob("docs/course/*.md")}
PAGES = {name: path.read_text("utf-8") for name, path in PATHS.items()}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


_BASE = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-1b-deduped"]

_CHAT = [f"Qwen/Qwen2.5-{size}" for size in ("0.5B", "0.5B-Instruct", "7B-Instruct", "Coder-0.5B")]

PROBLEMS = [{"question": f"What is {number} and 1?", "answer": f"#### {number + 1}"} for number in range(32)]

PAIRS = kit.PAIRS[:48]

_FILES = {
    "thumbs": [{"prompt": p["prompt"], "completion": p["chosen"], "label": i % 2} for i, p in enumerate(PAIRS)],
    "prompts": [{"prompt": pair["prompt"]} for pair in PAIRS[:16]],
    "problems": PROBLEMS,
    "chats": kit.CHATS[:16],
    "hh_harm": [{k: f"\n\nHuman: {p['prompt']}\n\nAssistant:{p[k]}" for k in ("chosen", "rejected")} for p in PAIRS],
}


@functools.cache
def sentiment_classifier():
    folder = shutil.copytree(kit.tiny("distilbert", labels=2), kit.tiny("distilbert", labels=2) + "-named")
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "label2id": {"NEGATIVE": 0, "POSITIVE": 1}}
    transformers.AutoConfig.from_pretrained(folder, **labels).save_pretrained(folder)
    return folder


def stand_in_for_the_world(block):
    """A folder with a Hub id's name is loaded in its place."""
    folders = dict.fromkeys(_BASE, kit.tiny("gpt2", template=None)) | {"examples": kit.ROOT / "examples"}
    folders |= dict.fromkeys([*_CHAT, "HuggingFaceTB/SmolLM2-135M-Instruct"], kit.tiny(longest=2048))
    folders["distilbert/distilgpt2"] = kit.tiny("gpt2", layers=6, template=None)  # its configs name layers
    folders["distilbert/distilbert-base-uncased-finetuned-sst-2-english"] = sentiment_classifier()
    if "plainrlhf merge" in block:
        kit.train("dpo", lora_rank=2, output_dir="runs/adapter")
        block += " --output-dir runs/adapter --output-dir runs/merged"
    written = re.findall(r"--output-dir (\S+)", block)
    for name in dict.fromkeys(re.findall(r"runs/[\w/-]+", block)):
        if not name.startswith(tuple(written)) and not any(each.startswith(name) for each in written):
            shutil.copytree(kit.tiny(labels=int("reward" in name)), name)
    for name, folder in folders.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(folder)
    for name in re.findall(r"[ =](\w+\.jsonl)", block):
        kit.write_rows(next((rows for part, rows in _FILES.items() if part in name), PAIRS), name)
    for name in re.findall(r"answer_key\.py (\w+\.py)", block):
        if name == "online_dpo.py":
            script, replacements = kit.worked_edits()["online_dpo"]
            Path(kit.edited(script, "online", *replacements) + ".py").rename(name)
        else:
            shutil.copy(kit.ROOT / ("grpo.py" if name == "mine.py" else name), name)
    if "standalone/" in block:  # a copy, since the exercises write into it
        shutil.copytree(kit.ROOT / "standalone", "standalone", ignore=shutil.ignore_patterns("my_*"))
    Path("code.csv").write_text("prompt,chosen,rejected\nx =, (1),(1\n")
