"""For programs that call these. The stock layers compute the same, about as fast, so they are left as they are."""

import contextlib

adding_in_place = contextlib.nullcontext


def install(model: object) -> None:
    """Leaves the model as it is."""
