"""--push-to-hub."""

import re
import tempfile
from pathlib import Path

import huggingface_hub

from plainrlhf import console
from plainrlhf.console import UserError
from plainrlhf.runtime import _model_card, _safe_writes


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
        return not _model_card.is_ours(Path(api.hf_hub_download(repo, "README.md", cache_dir=scratch)))


def push(folder: Path, files: list[str], repo: str, public: bool) -> None:
    files = [name for name in files if (folder / name).exists()]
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
        stale = [name for name in there if re.fullmatch(_safe_writes.MODEL_FILE, name) and name not in files]
        deletions = [huggingface_hub.CommitOperationDelete(name) for name in stale]
        api.create_commit(repo, [*deletions, *additions], commit_message="Upload a model trained with plainrlhf")
    except Exception as error:  # whatever went wrong, the user needs to hear that the model is safe
        raise UserError(
            f"The upload to {repo} failed ({console.first_line(error)}). The model is safe in {folder}. "
            f"To retry, repeat the command with --resume --output-dir {folder}"
        ) from None
    console.say(f"uploaded to {repo}")
