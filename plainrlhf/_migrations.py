"""A run.json of any release, as today's code would have written it. There is one step for each release."""

from typing import Any

Json = dict[str, Any]


def _from_5255ac6(record: Json) -> Json:
    """That release did not record which flags were at their defaults, so any of them may have been."""
    record = {"algorithm": record["script"], "at_default": list(record["flags"])} | record
    return _with_flags(record, all={"lora_alpha": None}, dpo={"ref_model": None})


def _from_516d416(record: Json) -> Json:
    """That release had no flags for top-p, an entropy bonus, a system prompt or GRPO's variants."""
    of_rl = {"top_p": 1.0, "entropy_coef": 0.0, "reward_probability": False}
    of_grpo = of_rl | {"ratio": "token", "drop_cut_off": False, "kl_estimator": "k3"}
    return _with_flags(record, all={"system_prompt": None}, ppo=of_rl, grpo=of_grpo, agent={"kl_estimator": "k3"})


def _from_d846b40(record: Json) -> Json:
    """In that release PPO's critic had the policy's learning rate, and its loss trained the shared layers too."""
    record["flags"].pop("data_rules", None)
    of_ppo = {"value_learning_rate": record["flags"].get("learning_rate"), "critic_trains_policy": True}
    return _with_flags(record, ppo=of_ppo)


def _from_f6cdbe5(record: Json) -> Json:
    """That release did not record its automatic flags, and gave a separate critic the policy's learning rate."""
    flags = dict(record["flags"])
    automatic = _absent_from_command(record, "learning_rate", "nll_weight")
    if flags.get("value_model") and flags.get("value_learning_rate") is None:
        flags["value_learning_rate"] = flags["learning_rate"]
        automatic.append("value_learning_rate")
    return record | {"flags": flags, "automatic": automatic, "row_kind": _row_kind(record)}


def _row_kind(record: Json) -> str:
    """What the run read its rows as. sft.py's texts count as pairs here, since it took the same example files."""
    if record["algorithm"] == "agent":
        return "tasks"
    if record["algorithm"] in ("ppo", "grpo") or record["flags"].get("answers") == "student":
        return "prompts"
    return "pairs"


def _absent_from_command(record: Json, *names: str) -> list[str]:
    """Those of these flags that the user surely did not give. A command that reads flags from a file cannot tell."""
    command = record.get("command", "").replace("_", "-")
    is_the_scripts = record["script"].replace("_", "-") in command
    if not is_the_scripts or "--config" in command or "--resume" in command:
        return []
    return [name for name in names if name in record["flags"] and f"--{name}".replace("_", "-") not in command]


def _with_flags(record: Json, **by_algorithm: Json) -> Json:
    """Add flags that the run did not have, at the values that do what it did."""
    later = by_algorithm.get("all", {}) | by_algorithm.get(record["algorithm"], {})
    added = [name for name in later if name not in record["flags"]]
    return record | {"flags": later | record["flags"], "at_default": record["at_default"] + added}


_STEPS = [_from_5255ac6, _from_516d416, _from_d846b40, _from_f6cdbe5]
RELEASE = len(_STEPS)


def migrated(record: Json) -> Json:
    """The first three releases wrote no number, so their records go through every step. That harms none of them."""
    for step in _STEPS[record.get("release", 0) :]:
        record = step(record)
    return record
