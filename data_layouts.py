"""The earlier name of data/_layouts.py."""

from data._layouts import *  # noqa: F403
