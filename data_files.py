"""The earlier name of data/_files.py and data/_sources.py."""

from data._files import *  # noqa: F403
from data._sources import Source  # noqa: F401
