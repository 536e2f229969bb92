"""A tokenizer from the Hub or a folder, with its model's stop ids and any other chat template."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path

import packaging.version
import transformers

from plainrlhf import console
from plainrlhf.chat._tokenizer import Tokenizer
from plainrlhf.console import UserError

_OLDEST_TRANSFORMERS = (5, 25, 1)  # older ones ignore a KV cache that is passed as `cache`


def base_model(name: str) -> str | None:
    """The model under an adapter, or None if `name` is a full model."""
    if path := transformers.utils.find_adapter_config_file(name):
        return json.loads(Path(path).read_text())["base_model_name_or_path"]
    return None


def load(name: str, flag: str = "--model", template: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
    """A model's tokenizer. `template` is a Jinja file or another model, and `flag` names the model in messages."""
    if packaging.version.Version(transformers.__version__).release < _OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, _OLDEST_TRANSFORMERS))
        raise UserError(f"transformers {transformers.__version__} would sample wrongly. Install {oldest} or later.")
    transformers.logging.set_verbosity_error()  # we report missing weights and long rows ourselves
    transformers.logging.disable_progress_bar()
    hf, config = _load(name, flag, trust_remote_code)
    base = base_model(name) or name
    tokenizer = Tokenizer(hf, config, _generation_stops(config, [base, name]))
    for file in ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"):
        with contextlib.suppress(OSError):
            tokenizer.processor_files[file] = Path(transformers.utils.cached_file(base, file)).read_bytes()
    if template and Path(template).is_file():
        tokenizer.use_template(Path(template).read_text(encoding="utf-8-sig", errors="replace"))
    elif template:
        donor, _ = _load(template, "--chat-template", trust_remote_code)
        if not donor.chat_template:
            raise UserError(f"--chat-template {template}: that model has no chat template. Name an instruct model.")
        tokenizer.use_template(donor.get_chat_template(), donor)
    return tokenizer


def _load(
    name: str, flag: str, trust_remote_code: bool
) -> tuple[transformers.PreTrainedTokenizerBase, transformers.PretrainedConfig]:
    if not Path(name).is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(?<!\.jinja)", name):
        raise UserError(f"{flag} {name}: no such file or folder, and not a Hub id.")
    try:
        base = base_model(name) or name
        if Path(base).is_absolute() and not Path(base).exists():
            raise UserError(
                f"{flag} {name} is an adapter, and its base {base} is gone. Put that model back, or write where it "
                "is now as base_model_name_or_path in adapter_config.json."
            )
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code).get_text_config()
        has_own_tokenizer = base == name or transformers.utils.has_file(name, "tokenizer_config.json")
        source = name if has_own_tokenizer else base
        hf = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        if type(hf).__name__ == "MistralCommonBackend":  # that class has no chat template and no added tokens
            hf = transformers.AutoTokenizer.from_pretrained(source, mistral_format=False)
        if not hf.encode("a", add_special_tokens=False):
            raise ValueError("it has no tokenizer files")
    except UserError:
        raise
    except Exception as error:  # the Hub client, the config and the tokenizer each raise their own kinds
        if "trust_remote_code" in str(error):
            raise UserError(f"{flag} {name} brings its own code. Add --trust-remote-code if you trust it.") from None
        raise UserError(f"{flag} {name}: cannot load it ({console.first_line(error)}). Check the id or path.") from None
    return hf, config


def _generation_stops(config: transformers.PretrainedConfig, sources: list[str]) -> list[int]:
    """The EOS ids of the last source that has a generation config, or else those of the model's config."""
    stops = getattr(config, "eos_token_id", [])
    for source in dict.fromkeys(sources):
        with contextlib.suppress(OSError):
            stops = transformers.GenerationConfig.from_pretrained(source).eos_token_id
    return stops if isinstance(stops, list) else [stops]
