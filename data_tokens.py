"""The earlier name of data/_tokens.py and data/_tokenizer_loading.py."""

from data._tokenizer_loading import base_model, load  # noqa: F401
from data._tokens import *  # noqa: F403
