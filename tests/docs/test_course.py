"""What the course builds by hand is what the scripts do, its reward is hacked, and the notebook runs."""

import re
import sys
from pathlib import Path

import kit
import nbclient
import nbformat
import plain_form
import pytest
import torch
import transformers
from manual import PAGES, stand_in_for_the_world

from plainrlhf.examples import grpo_by_hand, reward_hacking


def test_the_build_by_hand_needs_only_torch_and_transformers():
    lines = Path(grpo_by_hand.__file__).read_text().splitlines()
    imported = {line.split()[1].split(".")[0] for line in lines if line.strip().startswith(("import ", "from "))}
    assert imported == {"torch", "transformers"}


def assert_same_steps(by_hand, of_script):
    assert len(by_hand) == len(of_script) == 3
    for ours, theirs in zip(by_hand, of_script, strict=True):
        assert ours.norm() > 0.01 and (ours - theirs).norm() < 1e-3 * ours.norm()


def test_the_worked_example_of_gae_is_what_the_script_computes():
    ppo, lesson = plain_form.load("ppo"), PAGES["course/6-ppo-grpo.md"]

    def row(title):
        (cells,) = re.findall(rf"^\| {title}[^|]*\| (.*) \|$", lesson, re.MULTILINE)
        return torch.tensor([[float(cell.replace("−", "-")) for cell in cells.split(" | ")]])

    mask, values = torch.ones(1, 3, dtype=torch.bool), row("Value")
    rewards = ppo.token_rewards(torch.tensor([1.0]), torch.ones(1, 3), mask, kl_coef=0.1)
    torch.testing.assert_close(row("Reward"), rewards)
    torch.testing.assert_close(row("Surprise"), ppo.gae(rewards, values, mask, 1, 0))
    torch.testing.assert_close(row("Advantage with λ = 0.5"), ppo.gae(rewards, values, mask, 1, 0.5))
    torch.testing.assert_close(row("Advantage with λ = 1"), ppo.gae(rewards, values, mask, 1, 1))
    torch.testing.assert_close(row("Return"), ppo.gae(rewards, values, mask, 1, 1) + values)


def test_the_group_policy_gradient_by_hand_is_that_of_the_script(monkeypatch):
    """The script gets the responses that were sampled by hand. Its model ends some of them early."""
    model = kit.stock(kit.tiny("gpt2", template=None))
    with torch.no_grad():
        model.transformer.ln_f.bias += 12 * model.lm_head.weight[model.config.eos_token_id]
    model.save_pretrained("start")
    tokenizer = transformers.AutoTokenizer.from_pretrained(kit.tiny("gpt2", template=None))
    tokenizer.save_pretrained("start")
    sampled = {tuple(tokenizer.encode(prompt)): [] for prompt in grpo_by_hand.PROMPTS}

    def sample(policy, prompt, eos, real=grpo_by_hand.sample):
        group = real(policy, prompt, eos)
        rows = [row[: row.index(eos) + 1] if eos in row else row for row in group.tolist()]
        sampled[tuple(prompt[0].tolist())] += rows
        return group

    monkeypatch.setattr(grpo_by_hand, "sample", sample)
    monkeypatch.setattr(grpo_by_hand, "MODEL", "start")
    with kit.gradients() as by_hand:
        grpo_by_hand.main(steps=3)
    assert len({len(response) for responses in sampled.values() for response in responses}) > 2

    kit.answering(monkeypatch, lambda prompt: sampled[tuple(prompt)].pop(0))
    Path("letter.py").write_text("def count(completions):\n    return [text.count('e') for text in completions]\n")
    flags = {"model": "start", "dataset": [{"prompt": prompt} for prompt in grpo_by_hand.PROMPTS], "max_steps": 3}
    flags |= {"reward_fn": "letter.py:count", "group_size": 8, "batch_size": 16, "max_new_tokens": 8}
    with kit.gradients() as of_script:
        kit.train("grpo", learning_rate=grpo_by_hand.LEARNING_RATE, lr_schedule="constant", **flags)
    assert_same_steps(by_hand, of_script)


def test_the_proxy_rises_while_the_true_score_rises_and_falls():
    points = reward_hacking.main(reward_hacking.Config(output_dir=Path("hack")), ["--max-steps", "40"])
    peak = max(points, key=lambda point: point.true)
    end = points[-1]
    assert points[0].kl < peak.kl < end.kl and points[0].proxy < peak.proxy < end.proxy
    assert peak.true > 0.3 and end.true < peak.true - 0.7 and Path("hack/hacking.png").exists()

    # The proxy in the picture is the score that the run saw.
    scores = [line["score"] for line in kit.read_rows("hack/run/metrics.jsonl")]
    assert scores[-1] - scores[0] == pytest.approx(end.proxy, rel=0.2)
    with pytest.raises(SystemExit, match="2"):
        reward_hacking.main(reward_hacking.Config(output_dir=Path("hack")), [])


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_the_notebook_trains_draws_and_compares(monkeypatch):
    """All but the cell that calls pip, which would need a network."""
    notebook = nbformat.read(kit.ROOT / "examples" / "quickstart.ipynb", 4)
    nbformat.validate(notebook)
    stand_in_for_the_world("")
    Path("examples").unlink()  # as on Colab, where the package's own files are found
    monkeypatch.setenv("PYTHONPATH", str(kit.ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").resolve()))
    nbclient.execute(notebook, skip_cells_with_tag="install", timeout=300)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "⟦" in printed and "error:" not in printed and "Traceback" not in printed
    assert "taking the rows that runs/notebook held out" in printed
    curves, report = (output.data for output in outputs if output.output_type == "execute_result")
    assert "image/png" in curves and "runs/notebook" in report["text/html"]
    assert not kit.same_weights("runs/notebook", kit.tiny(longest=2048))
