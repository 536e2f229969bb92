"""What each launched process does for test_both_forms.py: the runs in jobs.json, keeping losses and gradients."""

import json
import os
from pathlib import Path
from unittest import mock

import accelerate
import kit
import plain_form
import torch

if __name__ == "__main__":
    rank = os.environ["RANK"]
    with mock.patch.object(accelerate.Accelerator, "end_training"):  # the next run needs the process group
        for name, (script, flags) in json.loads(Path("jobs.json").read_text()).items():
            if name == "sampled":
                with kit.gradients() as gradients:
                    steps = plain_form.train(script, **flags, output_dir=name), gradients
            else:
                steps = plain_form.steps_of(plain_form.train, script, **flags, output_dir=name)
            torch.save(steps, f"{name}-{rank}.pt")
    torch.distributed.destroy_process_group()
