"""Run a standalone PPO script, and save its critic's head: python keep_critic.py FILE.safetensors SCRIPT FLAGS...

Such a script saves the policy alone, and answer_key.py needs the critic to grade it.
"""

import runpy
import sys
from pathlib import Path

import safetensors.torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook


def main(file: str, script: str, *flags: str) -> None:
    stepped: list[Optimizer] = []
    sys.argv = [script, *flags]
    sys.path[0] = str(Path(script).resolve().parent)  # as if Python had been started on the script
    with register_optimizer_step_post_hook(lambda optimizer, *unused: stepped.append(optimizer)):
        runpy.run_path(script, run_name="__main__")

    # The critic is the optimizer's last group of parameters. A head has two, and a model of its own has many.
    if stepped and len(critic := stepped[-1].param_groups[-1]["params"]) == 2:
        weight, bias = critic
        safetensors.torch.save_file({"critic.weight": weight.detach(), "critic.bias": bias.detach()}, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
