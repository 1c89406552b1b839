"""Meta-Policy Reflexion: an agent that turns its failures into readable, executable rules."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpr.api import build_agent, evaluate, train
    from mpr.environment import Environment, Observation
    from mpr.memory.store import RuleMemory
    from mpr.rule import Rule

__all__ = ["Environment", "Observation", "Rule", "RuleMemory", "build_agent", "evaluate", "train"]

# Names load on first use, so that `mpr --help` does not wait for LangGraph and Chroma.
_MODULES = {
    "Environment": "mpr.environment",
    "Observation": "mpr.environment",
    "Rule": "mpr.rule",
    "RuleMemory": "mpr.memory.store",
    "build_agent": "mpr.api",
    "evaluate": "mpr.api",
    "train": "mpr.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mpr' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
