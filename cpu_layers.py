"""The earlier name of parallel/_cpu_layers.py."""

from parallel._cpu_layers import *  # noqa: F403
