import json
from pathlib import Path

import kit


def test_each_stage_feeds_the_next_and_the_report_has_every_model():
    flags = ["--model", kit.tiny("gpt2", specials=(), template=None), "--judge", kit.tiny("distilbert", labels=2)]
    flags += ["--judge-label", "LABEL_1", "--output-dir", "out", "--max-steps", 2, "--samples", 2]
    done = kit.python(kit.ROOT / "examples" / "recipe.py", *flags)
    assert done.returncode == 0, done.stderr
    results = json.loads(Path("out/report/report.json").read_text())["models"]
    assert [Path(result["name"]).name for result in results] == ["sft", "dpo", "ppo", "grpo"]
    assert [result["kl"] == 0 for result in results] == [True, False, False, False]
