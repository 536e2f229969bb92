"""The scripts in standalone/, loaded beside the root's modules of the same names, and short runs of both forms."""

import contextlib
import functools
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import kit
import pytest
import torch
import tyro

FOLDER = kit.ROOT / "standalone"
NAMES = ("reward", "dpo", "ppo")
WITH_PAD = {"specials": ("<|im_start|>", "<|im_end|>", "<pad>"), "pad_token": "<pad>"}


@functools.cache
def load(name):
    spec = importlib.util.spec_from_file_location(f"standalone_{name}", FOLDER / f"{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        if name != "common":
            patch.setitem(sys.modules, "common", load("common"))
        spec.loader.exec_module(module)
    return module


def arguments(script, **flags):
    """As `kit.arguments`, for a standalone script."""
    return kit.arguments(script, save_every=None, **flags)


def train(script, module=None, **flags):
    """Run a standalone script, or a module that is a copy of it, in this process. Gives its metrics."""
    module = module or load(script)
    config = tyro.cli(module.Config, args=arguments(script, **flags))
    module.main(config)
    metrics = Path(config.output.output_dir, "metrics.jsonl")
    return kit.read_rows(metrics) if metrics.exists() else []  # only the main process writes


def prompts_of(pairs):
    return [{"prompt": pair["prompt"]} for pair in pairs]


def respond(prompt):
    """A response of two to six tokens that depends on its prompt alone. Most end with the tiny models' EOS token, 0."""
    words = [40 + (sum(prompt) * place) % 200 for place in range(1, 7)]
    length = 1 + sum(prompt) % 6
    return [*words[:length], 0][:6]


@contextlib.contextmanager
def answering(respond=respond):
    """Makes the samplers of both forms give `respond(prompt)`."""

    def sample(models, prompts, config):
        return [respond(prompt.ids) for prompt in prompts]

    with pytest.MonkeyPatch.context() as patch, mock.patch.object(load("ppo"), "sample", sample):
        kit.answering(patch, respond)
        yield


def steps_of(train, script, **flags):
    """The loss of each step, and the gradient of each update. `train` is this module's, or that of kit."""
    with answering(), kit.gradients() as gradients:
        lines = train(script, **flags)
    return [line["loss"] for line in lines if "loss" in line], gradients


def assert_same_steps(one, other, tolerance=1e-3):
    (losses, gradients), (other_losses, other_gradients) = one, other
    assert losses == pytest.approx(other_losses, abs=tolerance / 10) and len(gradients) > 0
    for gradient, other_gradient in zip(gradients, other_gradients, strict=True):
        assert torch.dist(gradient, other_gradient) < tolerance * gradient.norm()


def assert_both_forms_agree(script, **flags):
    """Every step has to take all the rows, since the two forms shuffle in different ways."""
    root = steps_of(kit.train, script, **flags, output_dir="root")
    assert_same_steps(root, steps_of(train, script, **flags, output_dir="plain"))
