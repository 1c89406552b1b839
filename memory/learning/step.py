"""The one learning step: from a judged episode to the gate's decisions, written to the memory."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from mpr.memory.learning.backtest import Precedent
from mpr.memory.learning.ledger import Commit, SavedCommit
from mpr.memory.learning.merit import History
from mpr.memory.learning.outcomes import judge
from mpr.memory.store.base import Live, Store
from mpr.records import Episode, Json


class CommitLog(Protocol):
    def commit(self, key: str) -> Json | None: ...

    def add_commit(self, key: str, commit: SavedCommit) -> None: ...


def learn_from(
    episode: Episode,
    memory: Store | Live,
    wins: Sequence[Precedent],
    *,
    replay_safe: bool,
    log: CommitLog | None = None,
    late: bool = False,
    history: History | None = None,
    state_facts: Mapping[str, str] | None = None,
    loss: Episode | None = None,
) -> Commit:
    """The decisions reach the `log` before the memory. So a step that is repeated after a crash
    decides nothing anew, and only writes again, which is harmless. A `late` verdict replaces the
    evidence that the episode gave before."""
    if log is not None and (recorded := log.commit(episode["id"])) is not None:
        commit = Commit.from_json(recorded)
    else:
        commit = judge(episode, memory.snapshot(), wins, replay_safe, history, state_facts, loss)
        commit.evidence = [(id, e.model_copy(update={"late": late})) for id, e in commit.evidence]
        if log is not None:
            log.add_commit(episode["id"], commit.as_json())
    memory.write(commit.revisions, commit.evidence, commit.plans)
    return commit
