"""Where rules are kept: Chroma in a folder or on a server, evidence in SQL, and packs."""

from typing import Any


def __getattr__(name: str) -> Any:
    # Imported late, so that whoever needs only a snapshot does not wait for SQLAlchemy.
    if name != "RuleMemory":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mpr.memory.store.memory import RuleMemory

    return RuleMemory
