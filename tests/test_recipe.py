from pathlib import Path

import kit


def test_each_stage_feeds_the_next_and_the_table_has_every_model():
    models = ["--model", kit.tiny("gpt2", specials=(), template=None), "--judge", kit.tiny("distilbert", labels=2)]
    done = kit.python(
        kit.ROOT / "examples" / "recipe.py", *models, "--output-dir", "out", "--max-steps", 2, "--samples", 1
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in Path("out/results.md").read_text().splitlines()[2:]]
    assert [row[0] for row in rows] == ["| sft", "| dpo", "| ppo", "| grpo"]
    assert float(rows[0][2]) == 0
    assert not any(kit.same_weights("out/sft", f"out/{name}") for name in ("dpo", "ppo", "grpo"))
    assert Path("out/results.png").stat().st_size
