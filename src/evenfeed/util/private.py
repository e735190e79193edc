"""Checks the private names of other libraries whose renaming would otherwise go unnoticed."""

import contextlib
from collections.abc import Iterator
from typing import Any

from evenfeed.errors import ConfigError


def require(owner: Any, name: str, library: str, purpose: str) -> None:
    """Call this before assigning to, overriding or searching for a member of `owner`."""
    if not hasattr(owner, name):
        raise ConfigError(
            f"This version of {library} has no {name}, which evenfeed needs to {purpose}. Upgrade "
            f"evenfeed, or install an earlier version of {library}."
        )


@contextlib.contextmanager
def replaced(instance: object, name: str, value: object) -> Iterator[None]:
    """For a while, this one object has that attribute. Its class stays as it is."""
    attributes = vars(instance)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(original)
