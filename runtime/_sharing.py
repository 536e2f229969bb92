"""What a run shows to others: curves, the model card, wandb and the Hub."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub

import console
import data
from console import UserError
from runtime import _saving

_OUR_CARD = r"---\n((base_model|library_name|pipeline_tag): .*\n|tags:\n- plainrlhf\n- .*\n)+---\n\n"
_OUR_CARD += r"Trained with `.*` from plainrlhf\.\n\n```json\n[^`]*```\n"
# By default wandb also takes the console's output, the host's name, the command line, the git state and more.
_NOTHING_ELSE = {"console": "off", "disable_git": True, "disable_code": True, "save_code": False, "host": "hidden"}
_NOTHING_ELSE |= {"x_disable_meta": True, "x_disable_stats": True, "x_disable_machine_info": True}
_NOTHING_ELSE |= {"x_save_requirements": False}
_CURVES = ["loss", "accuracy", "margin", "score", "turns", "kl", "entropy", "length", "chosen_drift", "value_loss"]
_CURVES += ["grad_norm", "chosen_reward", "rejected_reward"]


def draw_curves(folder: Path) -> None:
    from matplotlib.figure import Figure

    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    keys = list(dict.fromkeys(key for row in rows for key in row))
    names = [name for name in _CURVES if name in keys][:6]
    if not names:  # a script's own metrics, or none at all
        return
    figure = Figure(figsize=(4 * min(len(names), 3), 3 * -(-len(names) // 3)), layout="constrained")
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(-(-len(names) // 3), min(len(names), 3), index, title=name, xlabel="step")
        for key in sorted((key for key in keys if key == name or re.fullmatch(f"eval/(.*/)?{name}", key)), key=len):
            points = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
            label = "train" if key == name else key.removesuffix(f"/{name}").replace("$", r"\$")
            axes.plot(*zip(*points, strict=True), "-" if key == name and len(points) > 1 else "o--", label=label)
        axes.legend()
    figure.savefig(folder / "curves.png", dpi=80)


def _without_paths(value: Any, is_path: bool = False) -> Any:
    """A flag's value with local paths cut to their last part. What `is_path` stays whole only as a Hub id."""
    if isinstance(value, list):
        return [_without_paths(item, is_path) for item in value]
    if not isinstance(value, str):
        return value
    is_local = os.path.isabs(value) or os.path.exists(value.rpartition(":")[0] or value)
    if is_local or (is_path and not data.is_hub_id(value)):
        return Path(os.path.abspath(value)).name
    return value


def _shown(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: _without_paths(value, name in console.PATHS) for name, value in flags.items() if name != "output_dir"}


def is_our_card(text: str) -> bool:
    """For a card that we have no checksum of."""
    return bool(re.fullmatch(_OUR_CARD, text))


def write_card(
    folder: Path, script: str, flags: dict[str, Any], datasets: list[str], base: str, is_adapter: bool, tag: str
) -> None:
    """`tag` is the algorithm's name, or reward-model."""
    metadata = huggingface_hub.ModelCardData(
        base_model=None if os.path.exists(base) else base,  # the Hub refuses a base that it does not have
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-classification" if tag == "reward-model" else "text-generation",
        tags=["plainrlhf", tag],
    )
    facts = {"base_model": _without_paths(base), "data": ", ".join(_without_paths(datasets, is_path=True))}
    facts["flags"] = _shown(flags)
    # As JSON, where no name can close the code block or start markup.
    name, listing = re.sub(r"[`\r\n]", "_", script), json.dumps(facts, indent=1, ensure_ascii=False)
    text = f"Trained with `{name}.py` from plainrlhf.\n\n```json\n{listing}\n```"
    (folder / "README.md").write_text(f"---\n{metadata.to_yaml()}\n---\n\n{text}\n", "utf-8", "backslashreplace")


def check_repo(repo: str, may_be_public: bool) -> None:
    """Before training: is the user logged in, and would the model be as private as they think?"""
    api = huggingface_hub.HfApi()
    try:
        huggingface_hub.utils.validate_repo_id(repo)
        user = api.whoami()["name"]
        is_refused = not may_be_public and _is_public(api, repo if "/" in repo else f"{user}/{repo}")
    except Exception as error:  # no token, a refused token, or no network
        raise UserError(f"--push-to-hub {repo}: {console.first_line(error)} Log in with `hf auth login`.") from None
    if is_refused:
        raise UserError(f"--push-to-hub {repo}: that repository is public. Add --hub-public, or name another.")


def _is_public(api: huggingface_hub.HfApi, repo: str) -> bool:
    try:
        return not api.model_info(repo).private
    except huggingface_hub.errors.RepositoryNotFoundError:
        return False


def _has_their_card(api: huggingface_hub.HfApi, repo: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        card = Path(api.hf_hub_download(repo, "README.md", cache_dir=scratch))
        return not is_our_card(card.read_text("utf-8", "replace"))


def push(folder: Path, files: list[str], repo: str, public: bool) -> None:
    try:
        api = huggingface_hub.HfApi()
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        if not public and _is_public(api, repo):  # it may have become so during the training
            raise UserError("it is public, and --hub-public is not given")
        there = api.list_repo_files(repo)
        if "README.md" in there and _has_their_card(api, repo):
            console.say(f"The README.md of {repo} is not as we wrote it, so it stays as it is.")
            files = [name for name in files if name != "README.md"]
        additions = [huggingface_hub.CommitOperationAdd(name, folder / name) for name in files]
        # What is left of another model, such as an adapter, would be loaded in place of this one.
        stale = [name for name in there if re.fullmatch(_saving.MODEL_FILE, name) and name not in files]
        deletions = [huggingface_hub.CommitOperationDelete(name) for name in stale]
        api.create_commit(repo, [*deletions, *additions], commit_message="Upload a model trained with plainrlhf")
    except Exception as error:  # whatever went wrong, the user needs to hear that the model is safe
        raise UserError(
            f"The upload to {repo} failed ({console.first_line(error)}). The model is safe in {folder}. "
            f"To retry, repeat the command with --resume --output-dir {folder}"
        ) from None
    console.say(f"uploaded to {repo}")


class Tracker:
    """A wandb run. A failure turns tracking off and never ends training."""

    def __init__(self, enabled: bool, folder: Path, run_id: str, flags: dict[str, Any]) -> None:
        self._enabled = enabled
        self._run: Any = None
        project = os.environ.get("WANDB_PROJECT", "plainrlhf")
        options = {"project": project, "id": run_id, "name": folder.name, "dir": folder, "config": _shown(flags)}

        def start(wandb: Any) -> None:
            self._run = wandb.init(resume="allow", settings=wandb.Settings(**_NOTHING_ELSE), **options)

        self._guard(start)
        # wandb ignores its own step unless it grows, and so would drop steps that are redone after a resume.
        self._guard(lambda wandb: self._run.define_metric("*", step_metric="step"))

    def log(self, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        def send(wandb: Any) -> None:
            columns = list(dict.fromkeys(key for sample in samples for key in sample))
            rows = [[sample.get(column) for column in columns] for sample in samples]
            table = {"samples": wandb.Table(columns, rows, allow_mixed_types=True)} if samples else {}
            self._run.log(metrics | table)

        self._guard(send)

    def finish(self) -> None:
        self._guard(lambda wandb: self._run.finish())

    def _guard(self, action: Callable[[Any], object]) -> None:
        try:
            if self._enabled:
                os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
                import wandb

                action(wandb)
        except Exception as error:
            self._enabled = False
            console.warn(f"wandb failed, so training goes on without it: {console.first_line(error)}")
