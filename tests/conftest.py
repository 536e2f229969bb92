import os
import sys
import tempfile

# Set before any library reads them: the tests need no network, and leave the user's caches and logins alone.
_HOME = tempfile.TemporaryDirectory(prefix="plainrlhf-tests-", ignore_cleanup_errors=True)
_CACHE = os.path.join(os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")), "hub")
os.environ |= {"HF_HOME": _HOME.name, "HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "OMP_NUM_THREADS": "1"}
os.environ |= {"TOKENIZERS_PARALLELISM": "false", "WANDB_ERROR_REPORTING": "false"}
os.environ.pop("HF_TOKEN", None)
if os.environ.get("PLAINRLHF_TEST_REAL"):  # these download models, and have all the cores
    os.environ.setdefault("HF_HUB_CACHE", _CACHE)
    del os.environ["HF_HUB_OFFLINE"], os.environ["OMP_NUM_THREADS"]
else:
    collect_ignore = ["real", "real_vllm"]
if sys.platform != "win32":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
if not os.environ.get("PLAINRLHF_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
import torch._dynamo  # noqa: E402 (it looks at torch.backends.mps.is_available, which a fixture below replaces)

# Autograd counts the GPUs at its first backward pass. On a CUDA build with no GPU, fake tensors would make it find
# some and start threads for them, and after that the tests' forked children could not run a backward pass.
torch.ones((), requires_grad=True).backward()

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folder_on_the_cpu(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])  # for edited copies of the scripts
    if not request.node.get_closest_marker("curves"):  # drawing them takes longer than a tiny run
        monkeypatch.setattr("plainrlhf.runtime._curves.draw", lambda folder: None)
    if not os.environ.get("PLAINRLHF_TEST_GPU"):
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
