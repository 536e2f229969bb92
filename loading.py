"""The earlier name of models/_loading.py."""

from models._loading import *  # noqa: F403
