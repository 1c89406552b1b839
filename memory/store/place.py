"""What a memory needs from where it is kept."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from mpr.memory.recall.embedding import Vector
from mpr.memory.store.snapshot import Batch

if TYPE_CHECKING:
    from chromadb.api import ClientAPI


@dataclass(frozen=True)
class Cursor:
    """How far a reader is. A purge ends a generation; None means that no namespace is there."""

    generation: str | None = None
    records: int = 0
    last: str = ""
    """The id of the last record read."""
    counted: int = 0
    """How many of the first records were read with their evidence. A live read skips that."""
    stamp: bytes | None = None
    """A folder's stamp at the time."""

    def joined(self, other: "Cursor") -> "Cursor":
        """How far two reads of one log got between them."""
        ahead = max(self, other, key=lambda cursor: cursor.records)
        return replace(ahead, counted=max(self.counted, other.counted))


@dataclass(frozen=True)
class Update:
    """What follows a cursor, or, if the cursor is not in the log any more, the `whole` log."""

    cursor: Cursor = Cursor()
    whole: bool = True
    embedder: str = ""
    batches: list[Batch] = field(default_factory=list)
    vectors: dict[str, Vector] = field(default_factory=dict)


Work = Callable[["ClientAPI"], Update]


class Place(Protocol):
    local: bool
    grace: float
    """How long closing, or the end of the process, waits for work that is under way."""
    fold_delay: float
    notes_a_write: int

    def unchanged(self, cursor: Cursor, rules_only: bool) -> bool:
        """True only if that is certain, and cheaper to tell than to read."""

    def read(self, work: Work, patient: bool) -> Update: ...

    def write(self, work: Work, batches: list[Batch], vectors: int, patient: bool) -> Update: ...

    def purge(self, generation: str | None) -> None: ...

    def purged(self, generation: str) -> bool: ...

    def silence(self, thread: int) -> float:
        """For how many seconds a thread's request has gone unanswered."""

    def close(self) -> None: ...
