"""Meta-Policy Reflexion: an agent that turns its failures into readable, executable rules."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpr.api import build_agent, evaluate, train
    from mpr.backtesting import backtest
    from mpr.environment import Environment, Observation, check_environment
    from mpr.environments.questions import QuestionFile
    from mpr.environments.tools import ToolEnvironment
    from mpr.guard.check_call import check_call
    from mpr.guard.guard import Guard
    from mpr.integrations.agent import create_agent
    from mpr.learning import judge, learn
    from mpr.memory.store.memory import RuleMemory
    from mpr.middleware import RuleMiddleware
    from mpr.rule import Rule

__all__ = [
    "Environment",
    "Guard",
    "Observation",
    "QuestionFile",
    "Rule",
    "RuleMemory",
    "RuleMiddleware",
    "ToolEnvironment",
    "backtest",
    "build_agent",
    "check_call",
    "check_environment",
    "create_agent",
    "evaluate",
    "judge",
    "learn",
    "train",
]

# Names load on first use, so that `mpr --help` does not wait for LangGraph and Chroma.
_MODULES = {
    "Environment": "mpr.environment",
    "Guard": "mpr.guard.guard",
    "Observation": "mpr.environment",
    "QuestionFile": "mpr.environments.questions",
    "Rule": "mpr.rule",
    "RuleMemory": "mpr.memory.store.memory",
    "RuleMiddleware": "mpr.middleware",
    "ToolEnvironment": "mpr.environments.tools",
    "backtest": "mpr.backtesting",
    "build_agent": "mpr.api",
    "check_call": "mpr.guard.check_call",
    "check_environment": "mpr.environment",
    "create_agent": "mpr.integrations.agent",
    "evaluate": "mpr.api",
    "judge": "mpr.learning",
    "learn": "mpr.learning",
    "train": "mpr.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mpr' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
