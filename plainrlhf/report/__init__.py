"""What compare.py needs around its statistics: the rows that a comparison may use, and the report's tables and page."""

from plainrlhf.report._page import Shown, SideBySide, page
from plainrlhf.report._past_runs import (
    PastRun,
    as_in_training,
    formatted_for,
    held_out_by,
    past_runs,
    share_chat_template,
)
from plainrlhf.report._rows import History, encoded_for, histories, pairs_to_judge, prompts_to_judge, tasks_to_judge
from plainrlhf.report._tables import Figures, tables
