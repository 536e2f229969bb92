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
    """Files, folders or Hub ids. By default, the script's training and test files in examples/."""
    dataset_config: str | None = None
    """The configuration of a Hub data set."""
    split: str | None = None
    """The split to train on, which is train by default. In a single file, a `split` column tells the splits."""
    streaming: bool = False
    """Tokenize while training, and store nothing. Needs --max-steps."""
    eval_dataset: Annotated[list[str], PATH, ADDS_UP, FREE_ON_RESUME] = field(default_factory=list)
    """Data sets to evaluate on before the first step, periodically and at the end."""
    eval_split: Annotated[str | None, FREE_ON_RESUME] = None
    """The split to evaluate on, which is test by default. Without --eval-dataset, it is a split of --dataset."""
    columns: Annotated[list[str], FREE_ON_RESUME] = field(default_factory=list)
    """Where each field is, as in: prompt=question chosen=answers.0.text. FIELD= leaves a field out."""
    row_fn: Annotated[str | None, PATH, FREE_ON_RESUME] = None
    """A function, as FILE.py:NAME, that turns each raw row into a row in a known layout, a list of them, or None."""
    system_prompt: str | None = None
    """The system message of every row that has none. It makes plain strings chats."""
    chat: bool = False
    """Treat plain strings as user and assistant turns."""
    max_length: Count | None = None
    """Rows with more tokens than this are dropped. By default it is 1,024, or the model's limit if that is lower."""
    truncate: bool = False
    """Cut rows that are longer than --max-length at the end, instead of dropping them."""
    encoding: Annotated[str | None, FREE_ON_RESUME] = None
    """The encoding of text files that are not UTF-8, UTF-16 or Windows-1252, as in: cp1251."""
    winner_values: list[str] = field(default_factory=list)
    """The winner column's value when the first answer won, its value when the second won, and any for a tie."""
    answer_order: Literal["best-first", "worst-first"] | None = None
    """The order of a list of answers that has no scores."""
    dataset_weights: list[float] = field(default_factory=list)
    """Each data set's share of the rows drawn. By default every row counts once."""
    eval_fraction: Fraction = 0.0
    """Hold out this share of the prompts, with all their rows, for evaluation."""
    chat_template_kwargs: str | None = None
    """JSON for the chat template, as in: '{"enable_thinking": false}'. A row's own values override these."""
    template_date: Annotated[str | None, FREE_ON_RESUME, NOT_INHERITED] = None
    """The date that a chat template prints, as YYYY-MM-DD. By default it is the day on which the run started."""

    def length_limit(self, of_model: int) -> int:
        """--max-length, or its default for a model whose own limit is `of_model`."""
        return self.max_length or min(1024, of_model)

    def template_options(self) -> Columns:
        return values.as_json(self.chat_template_kwargs, "--chat-template-kwargs", dict) or {}

    @property
    def holds_out(self) -> bool:
        """True if the flags name any rows for evaluation."""
        return bool(self.eval_dataset or self.eval_split or self.eval_fraction)

    @property
    def datasets(self) -> list[str]:
        if isinstance(self.dataset, str):
            return [self.dataset]
        return self.dataset or []
