"""Keeps a slot from being refilled while a forked child of the trainer may be reading it.

A child inherits the batches that its parent holds, in memory that stays shared. So the parent
holds on to them until the child has ended, which it learns from a pipe that the child keeps open.
"""

import contextlib
import os
import select
import threading
import weakref
from collections.abc import Iterator

from evenfeed.fetch.collate import Array

_lent: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_held: dict[int, list[Array]] = {}  # by the pipe that ends with the child
_forking = threading.local()


def protect(root: Array) -> None:
    _lent[id(root)] = root
    for pipe in list(_held):
        poll = select.poll()
        poll.register(pipe)
        if poll.poll(0) and _held.pop(pipe, None) is not None:
            os.close(pipe)


@contextlib.contextmanager
def starting_worker() -> Iterator[None]:
    """A worker reads no batch, and would hold those of other loaders for all its life."""
    _forking.worker = True
    try:
        yield
    finally:
        _forking.worker = False


def _before_fork() -> None:
    roots = [] if getattr(_forking, "worker", False) else list(_lent.values())
    _forking.pending = (*os.pipe(), roots) if roots else None


def _in_parent() -> None:
    pending, _forking.pending = getattr(_forking, "pending", None), None
    if pending is not None:
        ours, childs, roots = pending
        _held[ours] = roots
        os.close(childs)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent)
