"""--push-to-hub: checking the repository before training, and uploading the final model."""

import re
import tempfile
from pathlib import Path

import huggingface_hub

from plainrlhf import console
from plainrlhf.console import UserError
from plainrlhf.runtime import _model_card, _safe_writes
from plainrlhf.runtime._flags import Flags
from plainrlhf.runtime._overwriting import Json


def check_repo(flags: Flags, earlier: Json | None) -> None:
    """Before training, refuse a repository that the model must not or cannot be uploaded to."""
    repo = str(flags.push_to_hub)
    api = huggingface_hub.HfApi()
    try:
        huggingface_hub.utils.validate_repo_id(repo)
        user = api.whoami()["name"]
        objection = _objection(api, repo if "/" in repo else f"{user}/{repo}", flags, earlier or {})
    except Exception as error:  # no token, a refused token, or no network
        raise UserError(f"--push-to-hub {repo}: {console.first_line(error)} Log in with `hf auth login`.") from None
    if objection:
        raise UserError(f"--push-to-hub {repo}: {objection}, or name another.")
    try:
        # Only the Hub knows what a fine-grained token may do, so the repository is created now.
        created = api.create_repo(repo, private=not flags.hub_public, exist_ok=True)
        api.auth_check(created.repo_id, write=True)
    except Exception as error:
        raise UserError(
            f"--push-to-hub {repo}: cannot write to that repository ({console.first_line(error)}). "
            "Log in with `hf auth login`, and give a token that has write access to it."
        ) from None


def _objection(api: huggingface_hub.HfApi, repo: str, flags: Flags, record: Json) -> str:
    """The reason why the model must not go to this repository, or an empty string."""
    try:
        is_public = not api.model_info(repo).private
    except huggingface_hub.errors.RepositoryNotFoundError:
        return ""
    if is_public and not flags.hub_public:
        return "that repository is public. Add --hub-public"
    may_replace = flags.hub_replace or record.get("pushed_to") == flags.push_to_hub
    if not may_replace and any(re.fullmatch(_safe_writes.MODEL_FILE, name) for name in api.list_repo_files(repo)):
        return "that repository holds another model. Add --hub-replace to delete it"
    return ""


def _has_their_card(api: huggingface_hub.HfApi, repo: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        return not _model_card.is_ours(Path(api.hf_hub_download(repo, "README.md", cache_dir=scratch)))


def push(folder: Path, record: Json, flags: Flags) -> None:
    repo = str(flags.push_to_hub)
    # A merged model goes without its adapter, whose config may name a local path.
    files = [name for name in record["model_files"] if (folder / name).exists() and not name.startswith("adapter/")]
    try:
        api = huggingface_hub.HfApi()
        repo = api.create_repo(repo, private=not flags.hub_public, exist_ok=True).repo_id
        if objection := _objection(api, repo, flags, record):  # the repository may have changed during training
            raise UserError(objection)
        there = api.list_repo_files(repo)
        if "README.md" in there and _has_their_card(api, repo):
            console.say(f"The README.md of {repo} is not as we wrote it, so it stays as it is.")
            files = [name for name in files if name != "README.md"]
        additions = [huggingface_hub.CommitOperationAdd(name, folder / name) for name in files]
        # What is left of another model, such as an adapter, would be loaded in place of this one.
        stale = [name for name in there if re.fullmatch(_safe_writes.MODEL_FILE, name) and name not in files]
        deletions = [huggingface_hub.CommitOperationDelete(name) for name in stale]
        api.create_commit(repo, [*deletions, *additions], commit_message="Upload a model trained with plainrlhf")
    except Exception as error:  # whatever went wrong, the user needs to hear that the model is safe
        raise UserError(
            f"The upload to {repo} failed ({console.first_line(error)}). The model is safe in {folder}. "
            f"To retry, repeat the command with --resume --output-dir {folder}"
        ) from None
    console.say(f"uploaded to {repo}")
