"""A GPU's kernel launches and host syncs, counted on a CPU: python benchmarks/counts.py [--pairs FILE]

The model has Qwen2.5-0.5B's 24 layers and vocabulary, and tiny widths. Syncs are counted on torch's meta device, which
holds no values: it takes the GPU's branches, and whatever needs a value on the host has to ask for it.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import speed
import torch
import tyro
from torch.utils._python_dispatch import TorchDispatchMode

import common
import grpo
from common import Batch, Tokens
from plainrlhf import models, parallel


class Count(TorchDispatchMode):
    """Counts torch's operations, and reads from the meta device. The first `ones` reads give 1, and the others 0."""

    def __init__(self, ones: int = 0) -> None:
        super().__init__()
        self.operations = 0
        self.syncs = 0
        self._ones = ones

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if not op.is_view and name != "_unsafe_view":
            self.operations += 1
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.syncs += 1
            return torch.full(args[0].shape, self.syncs <= self._ones, dtype=args[0].dtype)
        return op(*args, **kwargs)  # any other way to a value raises an error


def operations(policy: models.Policy, batch: Batch) -> tuple[int, int]:
    """Count the operations of a forward and backward pass: ours with the head, and stock transformers' without it."""
    policy.zero_grad()
    with Count() as ours:
        policy(batch).sum().backward()
    policy.zero_grad()
    with Count() as stock:
        policy.core.base_model(**policy.inputs(batch), use_cache=False).last_hidden_state.sum().backward()
    return ours.operations, stock.operations


def syncs_in_a_pass(policy: models.Policy, batch: Batch) -> int:
    policy = copy.deepcopy(policy).to("meta")
    with Count() as count:
        policy(batch).sum().backward()
    return count.syncs


def syncs_in_sampling(policy: models.Policy, tokens: int) -> int:
    policy = copy.deepcopy(policy).to("meta")
    with Count(ones=tokens // 16) as count:
        policy.generate([[5, 6, 7]] * 8, torch.rand(8, tokens), models.Sampling())
    return count.syncs


def tokens_for_a_group(model: str, prompt: int, budget: int | None = None) -> int:
    """The tokens that go through the model in GRPO's update of 8 answers of 20 tokens, with no reference."""
    flags: dict[str, Any] = {"weights": models.Flags(model), "compute": parallel.Flags(budget)}
    config = grpo.Config(group_size=8, batch_size=8, kl_coef=0, **flags)
    learner, seen = grpo.build(config), []
    learner.policy.core.get_input_embeddings().register_forward_hook(lambda _, ids, out: seen.append(ids[0].numel()))
    grpo.update(learner, [[5] * prompt] * 8, [[6 + row] * 20 for row in range(8)], torch.arange(8.0), config)
    return sum(seen)


def main(pairs: Path | None = None, sampled_tokens: int = 256) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pairs = pairs or speed.example_pairs(Path(scratch, "pairs.jsonl"))
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 24, "num_attention_heads": 2}
        rows = [json.loads(line) for line in pairs.read_text().splitlines()]
        texts = [" ".join(row.values()) for row in rows]
        flags = models.Flags(speed.random_qwen2(Path(scratch), shape | {"num_key_value_heads": 1}, texts))
        workers = parallel.Workers(parallel.Flags())
        policy = models.load_policy(flags, models.load_tokenizer(flags), workers)
        policy.choose_paths(workers, parallel.Workload())  # `workers.prepare` would also tune the model for a CPU
        encode = policy.tokenizer.hf.encode
        for size in (1, 8, 24):
            sides = [(row["prompt"], row[side]) for side in ("chosen", "rejected") for row in rows[:size]]
            batch = common.collate([Tokens.join(encode(prompt), encode(answer)) for prompt, answer in sides])
            ours, stock = operations(policy, batch)
            print(f"{size} pairs: {ours} operations, stock padding {stock}; {syncs_in_a_pass(policy, batch)} host sync")
        print(f"sampling {sampled_tokens} tokens: {syncs_in_sampling(policy, sampled_tokens)} host syncs")
        print(f"8 answers of 20 tokens to a prompt of 500: {tokens_for_a_group(flags.model, 500)} tokens")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
