"""Evidence on its way into Chroma: one small file for each note, so that it needs no lock."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mpr.errors import MprError
from mpr.files import write_whole
from mpr.memory.store.formats import decode, encode
from mpr.memory.store.snapshot import Batch
from mpr.memory.store.worker import Worker

logger = logging.getLogger("mpr")


@dataclass(frozen=True)
class Note:
    path: Path
    generation: str | None
    """The life of the memory that it is about, if its writer knew."""
    batch: Batch


@dataclass(frozen=True)
class Spool:
    """Any number of processes may add notes and fold them: an episode counts only once."""

    path: Path

    def add(self, batch: Batch, generation: str | None) -> None:
        name = f"{time.time_ns():020}-{os.urandom(6).hex()}_{generation or ''}.json"
        if not self.path.is_dir():
            self.path.mkdir(exist_ok=True)
        write_whole(f"{self.path}/{name}", encode(batch).encode())

    def files(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.path.glob("*.json"))

    def notes(self, files: Iterable[Path], skip: Container[Path] = ()) -> Iterator[Note]:
        for file in files:
            # One that is gone has been folded, so the caller's next read of Chroma has it.
            with suppress(FileNotFoundError):
                if file not in skip:
                    batch = decode(file.read_bytes(), str(file))
                    if batch is None:
                        logger.warning("The evidence in %s is damaged, and is left out.", file)
                    yield Note(file, file.stem.partition("_")[2] or None, batch or Batch())

    def clear(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path)


class Folding(Worker[bool]):
    """Calls `fold` a little after a note, so that one write takes many, until it succeeds."""

    def __init__(self, fold: Callable[[], None], delay: float, grace: float) -> None:
        super().__init__(grace)
        self._fold = fold
        self._delay = delay

    def after_fork(self) -> None:
        super().after_fork()
        self._due = False

    def schedule(self) -> None:
        """A fold that is yet to begin will find the note, so its thread need not wake."""
        if not self._due and (self._inbox.empty() or self._thread is None):
            self._send(True)

    def _work(self) -> None:
        stop = warned = False
        while not stop:
            due, self._due = time.monotonic() + self._delay, True
            while not stop and (left := due - time.monotonic()) > 0:
                _, stop = self._receive(left)
            self._due = False
            try:
                return self._fold()
            except (MprError, OSError) as error:
                if not warned:
                    logger.warning("Evidence stays in its spool for now. %s", error)
                warned = True
        return None
