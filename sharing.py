"""The earlier name of runtime/_sharing.py."""

from runtime._sharing import *  # noqa: F403
