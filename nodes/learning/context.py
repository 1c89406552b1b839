"""What the learning graph works with: its state, and the live objects beside it."""

import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from typing_extensions import TypedDict

from mpr.errors import ContextOverflow, InputError, ModelError
from mpr.memory.learning.ledger import Ledger
from mpr.memory.learning.logs.briefs import ROOMS, Brief, Briefs
from mpr.memory.learning.logs.casebook import Casebook
from mpr.memory.learning.logs.groups import Group
from mpr.memory.learning.merit import MAX_FALSE_BLOCKS, History
from mpr.memory.learning.reports import Learned, Reading
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.models.asking import ask
from mpr.models.chat import Chat
from mpr.records import Json, Role, Usage, add_usage
from mpr.rule import digest
from mpr.runs.journal import RunJournal
from mpr.text import one_line

T = TypeVar("T")
COMMIT = "learning"


class Options(BaseModel):
    """All that affects what is learned, besides the logs, the memory and the models."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    tools: re.Pattern[str] | None = None
    max_false_blocks: float = Field(MAX_FALSE_BLOCKS, ge=0, le=1)
    hold_out: float = Field(0.2, ge=0, le=0.5)
    repairs: int = Field(2, ge=0, le=10)
    max_calls: int = Field(40, ge=3)

    @classmethod
    def of(cls, **given: Any) -> "Options":
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            hint = " It is a share, so write 5% as 0.05." * (
                name in ("max_false_blocks", "hold_out")
            )
            flag = f"--{name.replace('_', '-')} ({name}= in Python)"
            raise InputError(f"{flag}: {problem['msg']}.{hint}") from None


class LearningOutput(TypedDict, total=False):
    report: Learned


class LearningState(LearningOutput, total=False):
    run: str
    options: Json
    """For a server, which finds the context again from the state."""
    tools: list[str] | None
    """Those that may get rules. None leaves that to the miner."""
    groups: list[Group]
    due: list[int]
    """The groups that the distiller is asked about next."""
    calls: int
    mined: list[Json]
    mined_without_held_out: list[Json]


@dataclass(eq=False)
class LearningContext:
    casebook: Casebook
    reading: Reading
    memory: RuleMemory
    options: Options
    policy: str
    chats: dict[Role, Chat]
    """Empty if there is no model."""
    journal: RunJournal | None = None
    workers: int = 8
    progress: Callable[[str], None] = lambda message: None
    _calls: dict[str, Json] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        events = self.journal.run.events if self.journal else []
        self._calls = {event["key"]: event for event in events if event["type"] == "call"}

    @cached_property
    def snapshot(self) -> Snapshot:
        return self.memory.snapshot()

    @cached_property
    def briefs(self) -> Briefs:
        history = History(lambda: self.casebook.open, self.snapshot, self.options.max_false_blocks)
        return Briefs(self.casebook, history, self.policy, Ledger(self.snapshot).stopping)

    @property
    def named_tools(self) -> list[str] | None:
        if (pattern := self.options.tools) is None:
            return None
        if named := [name for name in self.casebook.tools if pattern.search(name)]:
            return named
        known = one_line(", ".join(self.casebook.tools), 600) or "none"
        raise InputError(f"--tools matches no tool that worked in the logs. They are: {known}.")

    @property
    def committed(self) -> Json | None:
        return self.journal.commit(COMMIT) if self.journal else None

    @property
    def usage(self) -> Usage:
        return add_usage(*(call["usage"] for call in self._calls.values()))

    def ask(self, role: Role, brief_for: Callable[[int], Brief]) -> tuple[str, list[str]]:
        """The reply, and the runs that were shown. A resumed run asks nothing twice."""
        for room in ROOMS:
            with self._lock:  # Back-tests are cached, and only the waiting is worth sharing.
                messages, shown = brief_for(room)
            if (key := digest([role, messages])) not in self._calls:
                try:
                    call = ask(self.chats[role], role, messages, [])
                except ContextOverflow:
                    continue
                with self._lock:
                    self._calls[key] = {"type": "call", "key": key, **call}
                    if self.journal:
                        self.journal.append(self._calls[key])
            return self._calls[key]["reply"], shown
        raise ModelError(
            "The model's context is too short to learn in. Make it longer.", final=True
        )

    def each(self, work: Callable[[T], Group], items: Sequence[T]) -> list[Group]:
        """Side by side. If one fails, the others finish first, so that their replies are kept."""
        with ThreadPool(max(1, min(self.workers, len(items)))) as pool:
            return pool.map(work, items, chunksize=1)
