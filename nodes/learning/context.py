"""What the learning graph works with: its options, its state, its report, and the live objects."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from typing_extensions import TypedDict

from mpr.conversations.model import REPLY, Tool
from mpr.errors import InputError
from mpr.memory.learning.backtest import BlockedCall, Reading, Standing, TestedRule
from mpr.memory.learning.calls.corpus import Corpus
from mpr.memory.learning.calls.distil import Drafts
from mpr.memory.learning.calls.judge import Agreement, Judgement, sure
from mpr.memory.learning.calls.prompting import Asker, Progress
from mpr.memory.learning.calls.reflect import Finding
from mpr.memory.learning.gate import History
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.models.chat import Chat
from mpr.records import Decision, Json, Role, Usage
from mpr.rule import Rule
from mpr.runs.journal import RunJournal
from mpr.text import one_line

COMMIT = "learning"
MAX_CALLS = 40


class Options(BaseModel):
    """All that affects what is learned, besides the input, the memory and the models."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    tools: re.Pattern[str] | None = None
    max_false_blocks: float | None = Field(None, ge=0, le=1)
    max_rules: int | None = Field(None, ge=1)
    hold_out: float = Field(0.2, ge=0, le=0.5)
    repairs: int = Field(2, ge=0, le=10)
    max_calls: int = Field(MAX_CALLS, ge=3)

    @classmethod
    def of(cls, **given: Any) -> "Options":
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            is_share = name in ("max_false_blocks", "hold_out")
            hint = " It is a share, so write 5% as 0.05." if is_share else ""
            flag = f"--{name.replace('_', '-')} ({name}= in Python)"
            raise InputError(f"{flag}: {problem['msg']}.{hint}") from None


class Advice(Decision):
    passage: str
    lacks: str
    """What would have to be known for it to be a rule that blocks."""


class Rejected(Decision):
    passage: str
    when: str | None
    disputed: list[BlockedCall]
    """The first calls that it would block in conversations that did not fail."""


class Learned(Reading):
    """What `mpr learn` gives back. It is plain JSON."""

    calls: int
    failed: int
    passed: int
    unjudged: int
    model_judged: int
    """How many of `failed` and `passed` have their verdict from a model."""
    agreement: Agreement
    verdicts: str | None
    """A CSV file of those that this run's model gave, if the run has a folder."""
    left_out: int
    """Conversations beyond the sample."""
    tools: list[str] | None
    """Those that could get rules. None: the miner chose."""
    rules: list[TestedRule]
    """The blocking rules that were admitted, or that the memory had already."""
    blocks: list[BlockedCall]
    """The first calls that each of them blocks, those in passed conversations first."""
    advice: list[Advice]
    rejected: list[Rejected]
    uncovered: list[str]
    """The sentences of the policy that no rule quotes."""
    why_none: str
    """Why no rule that blocks was kept, if none was."""
    together: Standing
    """Of all the memory's blocking rules."""
    held_out_tasks: int
    held_out: Standing | None
    """On those tasks, of the rules that the gate chose without them."""
    usage: Usage
    run: str | None


class LearningOutput(TypedDict, total=False):
    report: Learned


class LearningState(LearningOutput, total=False):
    run: str
    options: Json
    """For a server, which finds the context again from the state."""
    tools: list[str] | None
    """Those that may get rules. None leaves that to the miner."""
    judgements: dict[str, Judgement]
    findings: dict[str, Finding]
    drafts: Drafts
    due: list[list[str]]
    """The groups of tools that the distiller is asked about next."""
    reviews: int
    """How often the drafts have gone back to the distiller."""
    calls: int
    mined: list[Json]
    mined_without_held_out: list[Json]


@dataclass(eq=False)
class LearningContext:
    corpus: Corpus
    reading: Reading
    memory: RuleMemory
    options: Options
    policy: str
    chats: dict[Role, Chat]
    """Empty if there is no model."""
    schemas: Mapping[str, Tool] = field(default_factory=dict)
    """Those that were given for this run. The memory will remember them."""
    sentence: bool = False
    """The policy is a person's own rule, in words. Nothing else is learned."""
    confirm_ban: Callable[[Rule], None] = lambda rule: None
    """May raise, to keep a sentence from becoming a rule that bans a whole tool."""
    journal: RunJournal | None = None
    workers: int = 8
    progress: Progress = lambda what, done, total: None
    _histories: dict[int, History] = field(default_factory=dict)

    @cached_property
    def snapshot(self) -> Snapshot:
        return self.memory.snapshot()

    @cached_property
    def asker(self) -> Asker:
        if self.journal is None:
            return Asker(self.chats, self.workers, self.progress)
        earlier = [event for event in self.journal.run.events if event["type"] == "call"]
        return Asker(self.chats, self.workers, self.progress, earlier, self.journal.append)

    def history(self, state: LearningState) -> History:
        """Of the conversations that a model may see. The corpus takes in the judge's verdicts."""
        verdicts = sure(state["judgements"])
        if len(verdicts) not in self._histories:
            self.corpus.add_model_verdicts(verdicts)
            limit, trails = self.options.max_false_blocks, self.corpus.open
            self._histories = {len(verdicts): History(lambda: trails, self.snapshot, limit)}
        return self._histories[len(verdicts)]

    @property
    def named_tools(self) -> list[str] | None:
        if (pattern := self.options.tools) is None:
            return None
        named = [name for name in self.corpus.tools if pattern.search(name)]
        if named or pattern.fullmatch(REPLY):
            return named
        flag = "--action" if self.sentence else "--tools"
        known = one_line(", ".join(self.corpus.tools), 600) or "none"
        raise InputError(f"{flag} matches no tool. They are: {known}.")

    @property
    def committed(self) -> Json | None:
        return self.journal.commit(COMMIT) if self.journal else None
