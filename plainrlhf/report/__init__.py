"""What compare.py needs around its statistics: the rows that a comparison may use, and the report's tables and page."""

from plainrlhf.report._page import Shown, SideBySide, page
from plainrlhf.report._rows import (
    History,
    PastRun,
    as_in_training,
    encoded_for,
    formatted_for,
    held_out_by,
    histories,
    pairs_to_judge,
    past_runs,
    prompts_to_judge,
    tasks_to_judge,
)
from plainrlhf.report._tables import Figures, tables
