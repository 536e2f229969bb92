"""The flags that say which data, and how to read it."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from plainrlhf.chat import values
from plainrlhf.console import ADDS_UP, FREE_ON_RESUME, NOT_INHERITED, PATH, Count, Fraction
from plainrlhf.records import Columns


@dataclass
class Flags:
    """The data."""

    dataset: Annotated[str | list[str] | None, PATH, ADDS_UP, FREE_ON_RESUME] = None
    """Files, folders or Hub ids. By default the script's file in examples/, with its held-out twin."""
    dataset_config: str | None = None
    """The configuration of a Hub data set."""
    split: str | None = None
    """The split to train on; train by default."""
    streaming: bool = False
    """Tokenize while training, and store nothing. Needs --max-steps."""
    eval_dataset: Annotated[list[str], PATH, ADDS_UP, FREE_ON_RESUME] = field(default_factory=list)
    """Sets to evaluate before the first step, periodically and at the end."""
    eval_split: Annotated[str | None, FREE_ON_RESUME] = None
    """The split to evaluate; test by default. Alone, it names a split of --dataset."""
    columns: Annotated[list[str], FREE_ON_RESUME] = field(default_factory=list)
    """Where each field is, as in: prompt=question chosen=answers.0.text. FIELD= leaves a field out."""
    row_fn: Annotated[str | None, PATH, FREE_ON_RESUME] = None
    """A function, as FILE.py:NAME, from each raw row to a row in a known layout, a list of them, or None."""
    system_prompt: str | None = None
    """The system message of every row that has none. It makes plain strings chats."""
    chat: bool = False
    """Treat plain strings as user and assistant turns."""
    max_length: Count | None = None
    """Tokens in a prompt and its answer: 1,024, or the model's limit if lower. Longer rows are dropped."""
    truncate: bool = False
    """Cut rows that are longer than --max-length at the end, instead of dropping them."""
    encoding: Annotated[str | None, FREE_ON_RESUME] = None
    """The encoding of text files that are not UTF-8, UTF-16 or Windows-1252, as in: cp1251."""
    winner_values: list[str] = field(default_factory=list)
    """What a winner column holds for the first answer, for the second, and then for a tie."""
    answer_order: Literal["best-first", "worst-first"] | None = None
    """The order of a list of answers that has no scores."""
    dataset_weights: list[float] = field(default_factory=list)
    """Each data set's share of the rows drawn. By default every row counts once."""
    eval_fraction: Fraction = 0.0
    """Hold out this share of the prompts, with all their rows, for evaluation."""
    chat_template_kwargs: str | None = None
    """JSON for the chat template, as in: '{"enable_thinking": false}'. A row's own values override these."""
    template_date: Annotated[str | None, FREE_ON_RESUME, NOT_INHERITED] = None
    """What a chat template prints as today, as YYYY-MM-DD. A resumed run keeps its first day."""

    def length_limit(self, of_model: int) -> int:
        return self.max_length or min(1024, of_model)

    def template_options(self) -> Columns:
        return values.as_json(self.chat_template_kwargs, "--chat-template-kwargs", dict) or {}

    @property
    def holds_out(self) -> bool:
        return bool(self.eval_dataset or self.eval_split or self.eval_fraction)

    @property
    def datasets(self) -> list[str]:
        if isinstance(self.dataset, str):
            return [self.dataset]
        return self.dataset or []
