"""Rewards for sampled responses: a reward model, the user's functions, or a weighted sum of them.

    rewards = scoring.Rewards(flags, model_flags, tokenizer, workers, functions, common.collate)
    scores, each_reward = rewards(prompts, responses)

`scores` has the shape (N,), with NaN where no reward applies. `each_reward` holds each reward's own scores by name.
A reward that fails raises `console.StepError`. `as_scores` and `as_episodes` check what comes from a user's own code.

`Environments` gives rewards turn by turn: `reset(rows)`, `step(responses)` until the episodes end, and `close()`.
`Episodes` collects the episodes' tokens while they run.
"""

from plainrlhf.scoring._conversions import FAILED, Ids, as_episodes, as_scores
from plainrlhf.scoring._dry_run import check, check_environment, load_functions
from plainrlhf.scoring._environments import EnvironmentFlags, Environments
from plainrlhf.scoring._episodes import Episode, Episodes
from plainrlhf.scoring._functions import Flags, Functions
from plainrlhf.scoring._rewards import Rewards, completion
