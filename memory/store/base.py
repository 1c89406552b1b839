"""Only until its last callers use a RuleMemory directly."""

from mpr.memory.store.memory import RuleMemory

Store = RuleMemory


class Live(RuleMemory):
    def __new__(cls, memory: RuleMemory) -> RuleMemory:  # type: ignore[misc]
        return memory
