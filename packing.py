"""The earlier name of models/_packing.py."""

from models._packing import *  # noqa: F403
