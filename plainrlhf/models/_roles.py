"""The models that scripts ask for by role."""

import copy
import json
from pathlib import Path
from typing import TypeVar

import transformers
from torch import nn

from plainrlhf import console, data
from plainrlhf.data import Tokenizer
from plainrlhf.models import _loading
from plainrlhf.models._flags import Flags
from plainrlhf.models._loading import Request
from plainrlhf.models._model import Model
from plainrlhf.models._policy import Policy
from plainrlhf.models._scorer import Scorer
from plainrlhf.models._stored_tensors import Stored
from plainrlhf.parallel import Workers

_Model = TypeVar("_Model", bound=Model)


def load_tokenizer(flags: Flags) -> Tokenizer:
    return data.load_tokenizer(flags.model, "--model", flags.chat_template, flags.trust_remote_code)


def _tokenizer_of(name: str, flag: str, flags: Flags) -> Tokenizer:
    return data.load_tokenizer(name, flag, trust_remote_code=flags.trust_remote_code)


def load_policy(flags: Flags, tokenizer: Tokenizer, workers: Workers) -> Policy:
    request = Request(flags.model, "--model", "CAUSAL_LM", "saved")
    return Policy(_loading.load(request, flags, tokenizer, workers), tokenizer, workers)


def load_scorer(flags: Flags, tokenizer: Tokenizer, workers: Workers) -> Scorer:
    """A classifier to train. If its tokenizer has no pad token but one that ends a text, both get a new one."""
    tokenizer.use_distinct_pad()
    request = Request(flags.model, "--model", "SEQ_CLS", "saved")
    return Scorer(_loading.load(request, flags, tokenizer, workers), tokenizer, workers)


def load_reference(
    name: str, flags: Flags, tokenizer: Tokenizer, workers: Workers, flag: str = "--ref-model", on_meta: bool = False
) -> Policy:
    """A frozen policy that reads the token ids of `tokenizer`. `flag` names it in messages."""
    if name != flags.model and not _has_same_vocabulary(_tokenizer_of(name, flag, flags), tokenizer):
        raise console.UserError(f"{flag} {name} has another vocabulary than the policy. Name a model of its family.")
    request = Request(name, flag, "CAUSAL_LM", "frozen", on_meta)
    return Policy(_loading.load(request, flags, tokenizer, workers), tokenizer, workers)


def check_teacher(name: str, flags: Flags, tokenizer: Tokenizer) -> list[int]:
    """Refuse a teacher in which any id means another token than in the student. Gives the teacher's stop ids."""
    if not name:
        raise console.UserError("There is no teacher. Add --teacher MODEL.")
    theirs = _tokenizer_of(name, "--teacher", flags)
    differing = theirs.hf.get_vocab().items() ^ tokenizer.hf.get_vocab().items()
    if unshared := sorted({token for token, _ in differing}):
        raise console.UserError(
            f"--teacher {name} has another vocabulary than --model: {len(unshared):,} tokens differ, such as "
            f"{unshared[0]!r}. Name a model of its family. If only chat tokens differ, add --chat-template {name}."
        )
    return theirs.stop_ids


def _has_same_vocabulary(one: Tokenizer, other: Tokenizer) -> bool:
    """True if every id means the same token in both, though one may have more added tokens at its end."""
    smaller, larger = sorted((one.hf, other.hf), key=len)
    differing = smaller.get_vocab().items() ^ larger.get_vocab().items()
    return differing <= larger.get_added_vocab().items()


def reads_ids_of(model: Policy, tokenizer: Tokenizer) -> bool:
    """True if the model can read text that another model's tokenizer has encoded."""
    return tokenizer.size <= model.vocabulary_size and _has_same_vocabulary(model.tokenizer, tokenizer)


def is_scorer(flags: Flags) -> bool:
    """True if --model has a score head in its files, or is an adapter that makes a classifier."""
    if adapter := transformers.utils.find_adapter_config_file(flags.model):
        return json.loads(Path(adapter).read_text("utf-8")).get("task_type") == "SEQ_CLS"
    config = transformers.AutoConfig.from_pretrained(flags.model, trust_remote_code=flags.trust_remote_code)
    return Stored.of(flags.model, config).is_classifier


def load_critic(name: str, flags: Flags, tokenizer: Tokenizer, workers: Workers, on_meta: bool = False) -> Scorer:
    """A separate value network. It reads the policy's ids, so it needs the policy's vocabulary."""
    own = _tokenizer_of(name, "--value-model", flags)
    smaller, larger = sorted((tokenizer, own), key=lambda each: len(each.hf))
    if not smaller.hf.get_vocab().items() <= larger.hf.get_vocab().items():
        raise console.UserError(f"--value-model {name} has another vocabulary than the policy. Leave the flag out.")
    request = Request(name, "--value-model", "SEQ_CLS", "trained", on_meta)
    critic = Scorer(_loading.load(request, flags, larger, workers), tokenizer, workers)
    if not critic.is_decoder:
        raise console.UserError(f"--value-model {name} is an encoder, which would see the future. Name a decoder.")
    return critic


def load_reward_model(
    name: str,
    label: str | None,
    flags: Flags,
    workers: Workers,
    own: Tokenizer | None = None,
    as_pair: bool | None = None,
    on_meta: bool = False,
) -> Scorer:
    """A frozen classifier with its own tokenizer. `label` says which logit is the reward, if it has several."""
    own = own or _tokenizer_of(name, "--reward-model", flags)
    request = Request(name, "--reward-model", "SEQ_CLS", "frozen", on_meta)
    scorer = Scorer(_loading.load(request, flags, own, workers), own, workers)
    labels = {str(each): index for index, each in scorer.hf.config.id2label.items()}
    if label not in labels and (label is not None or len(labels) > 1):
        raise console.UserError(f"--reward-label must be one of {', '.join(labels)} for this model, not {label}.")

    is_ours = bool(own.format)
    is_from_trl = not is_ours and _is_trained_by_trl(name)
    # Any other trainer's encoder with one score is a cross-encoder, as a ranker and OpenAssistant's reward models are.
    is_cross_encoder = not (is_ours or is_from_trl or scorer.is_decoder) and len(labels) == 1
    reads_pairs = is_cross_encoder if as_pair is None else as_pair
    own.use_as_reward_model(reads_pairs=reads_pairs, other_trainer_added_eos=is_from_trl)
    if as_pair is None and is_cross_encoder and not on_meta:
        console.say(f"{name} gets the prompt and the answer as two texts. --reward-input joined makes them one.")
    if label is not None:
        scorer.label = labels[label]
    return scorer


def _is_trained_by_trl(name: str) -> bool:
    """True for a reward model from TRL, which ends plain text with an EOS token, as we do."""
    try:
        arguments = Path(transformers.utils.cached_file(name, "training_args.bin")).read_bytes()
    except OSError:
        return False
    return b"trl.trainer.reward_config" in arguments  # the pickle names its class, so it need not be unpickled


def frozen_copy(model: _Model) -> _Model:
    """A frozen copy of the model. It shares the weights that are never trained, so LoRA copies only the adapter."""
    shared: dict[int, object] = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    if model.will_be_sharded and not model.is_sharded:
        # FSDP will copy each weight as it shards it, so until then the two models can share all their storage.
        shared = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()}
    shared[id(model.tokenizer)] = model.tokenizer
    shared[id(model.origin)] = model.origin
    return copy.deepcopy(model, shared).requires_grad_(False).eval()
