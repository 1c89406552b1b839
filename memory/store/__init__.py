"""Where rules are kept: Chroma in a folder or on a server, snapshots and packs."""

from typing import Any


def __getattr__(name: str) -> Any:
    # `mpr.memory.store.RuleMemory` is a released path, and pickles may name it.
    if name not in ("RuleMemory", "Snapshot"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mpr.memory.store import memory

    return getattr(memory, name)
