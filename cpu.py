"""The earlier name of parallel/_cpu.py."""

from parallel._cpu import *  # noqa: F403
