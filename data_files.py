"""The earlier name of data/_files.py."""

from data._files import *  # noqa: F403
