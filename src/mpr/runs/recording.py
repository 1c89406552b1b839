"""A run folder for an agent graph that plays on its own: in Studio, or inside an application."""

import threading
from pathlib import Path

from mpr.memory.learning.ledger import Commit
from mpr.memory.store.snapshot import Snapshot
from mpr.nodes.context import Context
from mpr.records import Episode
from mpr.runs.folder import Header
from mpr.runs.journal import RunJournal, new_header

WAIT_SECONDS = 60


def agent_header(context: Context) -> Header:
    """Settings are left out of the identity: each episode records its own."""
    traits = context.traits
    identity = {
        "environment": traits.name,
        "label": traits.label or traits.name,
        "actor": context.actor_name,
    }
    return new_header("agent", identity, source=context.spec.source())


class Recording:
    """A `Context.record`. It holds the folder only while it writes, so processes can share one."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path.absolute()
        self._header = header
        self._lock = threading.Lock()
        # A wrong folder is refused now, not after an episode has been paid for.
        self._open().close()

    def __call__(self, episode: Episode, snapshot: Snapshot, changes: Commit | None) -> None:
        with self._lock, self._open() as journal:
            journal.note_rules(snapshot)
            journal.add_episode(episode)
            if changes is not None:
                journal.add_commit(episode["id"], changes.as_json())
            journal.append({"type": "end", "stop": ""})

    def _open(self) -> RunJournal:
        return RunJournal(self._path, self._header, WAIT_SECONDS)
