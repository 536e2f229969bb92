"""The earlier name of data/_tokens.py."""

from data._tokens import *  # noqa: F403
