"""Log-probs, scores and samples from a model.

    policy = workers.prepare(models.load_policy(flags, tokenizer, workers))
    policy(batch)        # (N, T) the log-prob of each answer token, 0 on padding
    scorer(batch)        # (N,) a score for each sequence
    models.sample(policy, workers, prompts, max_new_tokens)

Each gives what stock transformers gives for one sequence at a time, without dropout, and over the tokenizer's ids alone
where the embeddings are padded. `.hf` is the transformers or peft model inside. Inputs and results live on the CPU:
they are a few numbers a token, and the scripts need no devices.
"""

from plainrlhf.models._drawing import Reshape, Sampling, nucleus
from plainrlhf.models._fast_sampler import KVCache
from plainrlhf.models._flags import Flags
from plainrlhf.models._lora import trained_rows
from plainrlhf.models._memory_plan import Plan
from plainrlhf.models._merging import merged, stands_alone
from plainrlhf.models._model import Model
from plainrlhf.models._origin import Origin, check_base
from plainrlhf.models._policy import Policy
from plainrlhf.models._roles import (
    check_teacher,
    frozen_copy,
    is_scorer,
    load_critic,
    load_policy,
    load_reference,
    load_reward_model,
    load_scorer,
    load_tokenizer,
    reads_ids_of,
)
from plainrlhf.models._routers import balance_routers
from plainrlhf.models._sampling import (
    Reference,
    check_sampler,
    read_logprobs,
    read_reference,
    sample,
    sample_answers,
    sample_episodes,
    sampled_logprobs,
    sampler_gap,
    tail_kl,
)
from plainrlhf.models._scorer import Scorer
from plainrlhf.models._vllm import Server
from plainrlhf.models._vllm_setup import ServerFlags, server_command
