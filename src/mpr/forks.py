"""A forked child inherits its parent's locks and sockets, but none of its threads."""

import os
from typing import Protocol
from weakref import WeakSet


class Renewable(Protocol):
    def after_fork(self) -> None: ...


_watched: WeakSet[Renewable] = WeakSet()


def renew_after_fork(owner: Renewable) -> None:
    """Call `owner.after_fork()` in each child, for as long as the owner lives."""
    _watched.add(owner)


def _renew() -> None:
    for owner in list(_watched):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
