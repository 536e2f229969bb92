"""A run's models, built without their weights, so that a mistake shows before any are downloaded or loaded."""

from dataclasses import dataclass

import torch

from plainrlhf import console, data
from plainrlhf.models import _build, _loading
from plainrlhf.models._flags import Flags
from plainrlhf.models._model import Model
from plainrlhf.parallel import Workers


@dataclass
class Plan:
    """What a script will load. --model is trained, as a policy unless it `is_scorer`."""

    is_scorer: bool = False
    reference: str | None = None
    teacher: str | None = None
    critic: str | None = None
    reward_model: str | None = None
    reward_label: str | None = None

    def check(self, flags: Flags, train: data.Dataset, workers: Workers) -> None:
        try:
            with torch.device("meta"):
                self._outlines(flags, train, workers)
        except console.UserError:
            raise
        except Exception as error:  # a model's own code may need real weights
            console.say(f"The models cannot be checked before they load ({console.first_line(error)}).")

    def _outlines(self, flags: Flags, train: data.Dataset, workers: Workers) -> list[Model]:
        tokenizer = train.tokenizer
        task: _loading.Task = "SEQ_CLS" if self.is_scorer else "CAUSAL_LM"
        hf = _loading.load(flags.model, "--model", task, flags, tokenizer, workers)
        outlines = [Model(hf, tokenizer, workers.compute_dtype)]
        for flag, name in {"--ref-model": self.reference, "--teacher": self.teacher}.items():
            if name:
                outlines.append(_build.load_reference(name, flags, tokenizer, workers, flag))
        if self.critic:
            outlines.append(_build.load_critic(self.critic, flags, tokenizer, workers))
        if self.reward_model:
            outlines.append(scorer := _build.load_reward_model(self.reward_model, self.reward_label, flags, workers))
            prompt = next(train.sample(1))
            scorer.tokenizer.encode_for_reward(prompt.text, "Yes.", prompt.template_kwargs)  # its template may refuse
        return outlines
