"""The earlier name of runtime/_saving.py."""

from runtime._released import restore, training_tensors  # noqa: F401
from runtime._saving import *  # noqa: F403
