"""Tiny random models, small data, and naive implementations that use none of our code."""

import contextlib
import copy
import functools
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

from plainrlhf import console, data, models, parallel, runtime
from plainrlhf.records import Tokens

ROOT = Path(__file__).resolve().parent.parent
EOS = "<|endoftext|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATS = [json.loads(line) for line in (ROOT / "examples" / "pairs_train.jsonl").read_text("utf-8").splitlines()]
PAIRS = [
    {"prompt": row["prompt"][0]["content"]} | {side: " " + row[side][0]["content"] for side in ("chosen", "rejected")}
    for row in CHATS
]
REWARDS = str(ROOT / "tests" / "reward_functions.py")
ENVIRONMENTS = str(ROOT / "tests" / "environments.py")
PAPERS_GRPO = {"kl_coef": 0.1, "kl_estimator": "k3", "advantage_scale": "std", "loss_mean": "sequence"}
DECODERS = ["qwen2", "qwen3", "qwen3_moe", "llama", "gpt_neox", "gpt2"]
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_LLAMA = _SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "attention_dropout": 0.1}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [1.0, 3.0, 9.0, 9.0],
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA = _LLAMA | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {"global_head_dim": 16, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 420}
_GEMMA4_VISION = {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}
_QWEN3_5 = _LLAMA | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_QWEN3_5 |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_QWEN3_5_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_QWEN3_5_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_LLAMA4 = _LLAMA | {"intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 8}
_LLAMA4_VISION = {"image_size": 16, "patch_size": 4, "vision_output_dim": 16, "projector_input_dim": 16}
_CONFIGS = {
    "qwen2": _LLAMA | {"tie_word_embeddings": True},
    "qwen3": _LLAMA,
    "qwen3_moe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "llama": _LLAMA,
    "smollm3": _LLAMA | {"no_rope_layer_interval": 2},
    "gpt_neox": _SHAPE | {"intermediate_size": 48, "hidden_dropout": 0.1},
    "gpt2": _SHAPE,
    "mistral": _LLAMA | {"sliding_window": 9},
    "gemma3_text": _LLAMA | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": _LLAMA | {"sliding_window": 9, "final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5},
    "granite": _LLAMA | {"logits_scaling": 4.0},
    "cohere": _LLAMA | {"logit_scale": 0.25},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"]},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "olmoe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "glm4_moe": _LLAMA | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "phi3": _LLAMA | {"original_max_position_embeddings": 12, "rope_parameters": _LONG_ROPE},
    "qwen3_5": {"text_config": _QWEN3_5, "vision_config": _QWEN3_5_VISION},
    "qwen3_5_moe": {"text_config": _QWEN3_5 | _QWEN3_5_EXPERTS, "vision_config": _QWEN3_5_VISION},
    "gemma3": {
        "text_config": _GEMMA,
        "vision_config": _VISION | {"image_size": 16, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {"text_config": _GEMMA | _GEMMA4, "vision_config": _VISION | _GEMMA4_VISION},
    "llama4_text": _LLAMA4,
    "llama4": {"text_config": _LLAMA4, "vision_config": _VISION | _LLAMA4_VISION},
    "falcon": _SHAPE | {"hidden_dropout": 0.1, "attention_dropout": 0.1},
    "distilbert": _SHAPE | {"hidden_dim": 48},
}


def _folder():
    return tempfile.mkdtemp(dir=os.environ["HF_HOME"])


def make_tokenizer(specials=("<|im_start|>", "<|im_end|>"), template=CHATML, bos=None, size=420, **options):
    """Byte-level BPE. Its pad token is its EOS unless `pad_token` says otherwise."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[EOS, *specials, *([bos] if bos else [])],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(["".join(pair.values()) for pair in PAIRS], trainer)
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    options = {"eos_token": EOS, "pad_token": EOS, "bos_token": bos} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **options)


def _wordpiece():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz.,!?", "the", "it", "is"]
    words += [f"##{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


@functools.cache
def tiny(kind="llama", labels=0, dtype=torch.float32, longest=None, layers=None, width=None, **tokenizer_options):
    """The folder of a random model: a language model, or a classifier if it has labels. Do not write to it."""
    tokenizer = _wordpiece() if kind == "distilbert" else make_tokenizer(**tokenizer_options)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
    ids["pad_token_id"] = tokenizer.pad_token_id if labels or kind == "gemma4" else None
    options, own = copy.deepcopy(_CONFIGS[kind]), ids | {"vocab_size": len(tokenizer), "initializer_range": 0.1}
    options.get("text_config", options).update(own, **({"max_position_embeddings": longest} if longest else {}))
    options |= {"num_hidden_layers": layers} if layers else {}
    options |= {"hidden_size": width, "intermediate_size": 5 * width, "head_dim": width // 4} if width else {}
    config = transformers.AutoConfig.for_model(kind, **options, **({"num_labels": labels} if labels else {}))
    auto = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModelForCausalLM
    auto = transformers.AutoModelForImageTextToText if "text_config" in options else auto
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = (transformers.AutoModel if kind == "distilbert" and not labels else auto).from_config(config)
    folder = _folder()
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@functools.cache
def real(name):
    """The name of a trained model, once it is downloaded. Without it, the test is skipped."""
    try:
        huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded here ({type(error).__name__})")
    return name


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def arguments(script, **flags):
    """A command line for a short run on a tiny model. Keywords are flags; None removes one."""
    defaults = {"model": None if "model" in flags else tiny(), "output_dir": "run", "save_every": 0}
    defaults |= {"learning_rate": 1e-3, "batch_size": 4, "max_steps": 2}
    if script.split("_")[0] in ("ppo", "grpo"):  # a copy is called ppo_something
        defaults |= {"max_new_tokens": 6, "batch_size": 8, "group_size": 4 if script.startswith("grpo") else None}
        defaults["reward_fn"] = None if "reward_model" in flags else f"{REWARDS}:vowels"
    if script == "agent":
        defaults |= {"max_new_tokens": 4, "batch_size": 8, "group_size": 4, "max_turns": 3}
        defaults["env"] = f"{ENVIRONMENTS}:Vowels"
    if script == "distill":
        defaults |= {"max_new_tokens": 6, "teacher": None if "teacher" in flags else tiny("qwen3")}
    flags = defaults | flags
    if (rows := flags.get("dataset", PAIRS[:10])) and isinstance(rows[0], dict):
        flags["dataset"] = write_rows(rows)
    return spelled(flags)


def spelled(flags):
    words = []
    for name, value in flags.items():
        if value is not None and value is not False:
            words += [
                console.flag_name(name),
                *map(str, value if isinstance(value, list) else [value] * (value is not True)),
            ]
    return words


def configure(script, **flags):
    return console.parse(importlib.import_module(script).Config, arguments(script, **flags))


def train(script, **flags):
    """Run a script in this process, and give its metrics. A step or two of a tiny model may well have no gradient."""
    config = configure(script, **flags)
    with contextlib.suppress(runtime.ZeroGradientError):
        importlib.import_module(script).main(config)
    return read_rows(Path(config.run.output_dir, "metrics.jsonl"))


def edited(script, name, *replacements):
    """Write a copy of a script to the current folder, with (old, new) replaced. Gives the module's name."""
    source = (ROOT / f"{script}.py").read_text()
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(f"{script}_{name}.py").write_text(source)
    sys.modules.pop(f"{script}_{name}", None)
    importlib.invalidate_caches()
    return f"{script}_{name}"


def worked_edits():
    """Each edit in docs/modify.md by its heading, as the script and its replacements."""
    edits = {}
    for heading, diff in re.findall(
        r"### (.*?)\n.*?```diff\n(.*?)```", (ROOT / "docs/modify.md").read_text("utf-8"), re.DOTALL
    ):
        hunks = [hunk.splitlines(True) for hunk in diff.split("@@ ")[1:]]
        sides = [["".join(line[1:] for line in hunk[1:] if line[0] != skip) for skip in "+-"] for hunk in hunks]
        edits[re.sub(r"\W", "_", heading.lower())] = (hunks[0][0].removesuffix(".py\n"), sides)
    return edits


def preview(script, rows, **flags):
    with contextlib.suppress(SystemExit):
        train(script, dataset=rows, dry_run=True, **flags)
    return read_rows("run/preview.jsonl")


def environment():
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}


def python(*words, **options):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=600, **options)


def load_policy(folder, precision="fp32", **flags):
    flags = models.Flags(folder, **flags)
    workers = parallel.Workers(parallel.Flags(precision=precision))
    policy = models.load_policy(flags, models.load_tokenizer(flags), workers)
    policy.choose_paths(workers, parallel.Workload())
    return policy


def load_pairs(rows, folder=None, for_scorer=False, **flags):
    tokenizer = models.load_tokenizer(models.Flags(folder or tiny()))
    name = rows if isinstance(rows, str) else write_rows(rows)
    return list(data.load_pairs(data.Flags(name, **flags), tokenizer, for_scorer)[0])


def answering(monkeypatch, respond):
    """Makes the sampler give `respond(prompt)`."""

    def sample(policy, workers, prompts, *unused, **options):
        return [Tokens.join(prompt, respond(prompt)) for prompt in prompts]

    monkeypatch.setattr(models, "sample_episodes", sample)


def stock(folder, classifier=False, **options):
    auto = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, **options).eval()


def naive_logprobs(model, prompt, answer, temperature=1.0):
    """One sequence, all logits, no tricks: (len(answer),)."""
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(answer)), answer]


def weights(folder):
    (path,) = Path(folder).glob("*model.safetensors")
    return safetensors.torch.load_file(path)


def same_weights(one, other):
    one, other = weights(one), weights(other)
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


@contextlib.contextmanager
def gradients():
    """Collects the gradients that each optimizer step sees, as one vector a step."""
    seen = []

    def keep(optimizer, args, kwargs):
        trained = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        grads = [w.grad.full_tensor() if hasattr(w.grad, "full_tensor") else w.grad for w in trained]
        seen.append(torch.cat([grad.flatten().cpu() for grad in grads]))

    with register_optimizer_step_pre_hook(keep):
        yield seen


def flat_gradient(*modules):
    return torch.cat([weight.grad.flatten() for module in modules for weight in module.parameters()])


def trl_losses(name, model, folder, rows, steps=4, beside=None, **options):
    """The losses of a TRL trainer that takes all rows in each step, with our optimizer settings."""
    import datasets
    import trl

    options |= {"per_device_train_batch_size": len(rows), "max_steps": steps, "learning_rate": 1e-3, "logging_steps": 1}
    options |= {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "save_strategy": "no"}
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        args=getattr(trl, f"{name}Config")("trl", report_to="none", **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        **beside or {},
    )
    for module in [*model.modules(), *(trainer.ref_model.modules() if getattr(trainer, "ref_model", None) else [])]:
        module.attention_dropout = 0.0
    trainer.get_decay_parameter_names = lambda model: []  # one group, so that gradients come in our order
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]
