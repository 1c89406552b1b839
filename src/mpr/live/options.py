"""How a live agent is guarded and recorded. docs/middleware.md explains each option."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from langchain_core.embeddings import Embeddings

from mpr.conversations.model import FailureTest, begins_with_error
from mpr.errors import InputError
from mpr.live.evaluation import Evaluator
from mpr.live.host_facts import Facts

Namespace = str | Callable[[Any], str]


@dataclass(frozen=True)
class Options:
    evaluator: Evaluator | None = None
    namespace: Namespace | None = None
    embeddings: Embeddings | None = None
    max_refusals: int = 3
    conversations: str | Path | None = None
    redact: Callable[[str], str] | None = None
    retention_days: int = 30
    challenge: bool = False
    facts: Facts | None = None
    failed: FailureTest = begins_with_error
    clock: Callable[[], datetime] = datetime.now
    max_stale: float | None = None
    reflector_prompt: str | None = None
    distiller_prompt: str | None = None

    def __post_init__(self) -> None:
        for name in ("max_refusals", "retention_days"):
            if not isinstance(value := getattr(self, name), int) or value < 0:
                raise InputError(f"`{name}` must be a whole number, 0 or more, not {value!r}.")
        if not isinstance(self.challenge, bool):
            raise InputError(f"`challenge` must be True or False, not {self.challenge!r}.")
        for name in ("evaluator", "redact"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise InputError(f"`{name}` must be a function, not {type(value).__name__}.")
        try:
            inspect.signature(self.failed).bind("tool", "result")
        except TypeError:
            fix = "`failed` must be a function of a tool's name and its result's text."
            raise InputError(fix) from None
        if not callable(self.clock):
            raise InputError("`clock` must be a function that returns a datetime.")
