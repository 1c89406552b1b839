"""A copy of a Chroma folder to go back to, if a write that saves an index does not finish.

Chroma saves an index as several files, in place. Killed between them, it never opens again.
"""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mpr.memory.store.chroma import SAVE_EVERY

DATABASE = "chroma.sqlite3"
INDEX_FOLDERS = "????????-????-????-????-????????????"


class Undo:
    """The copy is named for its write's stamp, so it is void once any release has written since.

    Use it under the folder's lock.
    """

    def __init__(self, home: Path, stamp: bytes) -> None:
        self._home = home
        self._copy = home / f".undo-{stamp.hex()[:64]}"
        self._draft = home / ".undo-draft"

    def whole(self) -> Path:
        """Where the files of the last finished write are."""
        return self._copy if self._copy.exists() else self._home

    def roll_back(self) -> None:
        """If this is killed too, the next call does it all again."""
        if self._copy.exists():
            remove_store(self._home)
            copy_store(self._copy, self._home, durably=True)
        self.discard()

    def discard(self) -> None:
        if self._copy.exists():
            shutil.rmtree(self._draft, ignore_errors=True)
            self._copy.rename(self._draft)
        for copy in self._home.glob(".undo-*"):
            shutil.rmtree(copy)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """A write that raises leaves the copy, as a killed one does."""
        self._draft.mkdir()
        copy_store(self._home, self._draft, durably=True)
        self._draft.rename(self._copy)
        yield
        self.discard()


def may_save_index(home: Path, rows: int) -> bool:
    """Whether adding rows can reach a save. Other writes touch only SQLite, which is atomic."""
    unsaved = "SELECT count(*) FROM embeddings_queue GROUP BY topic"
    try:
        with closing(sqlite3.connect(f"{(home / DATABASE).as_uri()}?mode=ro", uri=True)) as db:
            counts: list[int] = [count for (count,) in db.execute(unsaved)]
    except sqlite3.Error:
        return True
    return max(counts, default=0) + rows >= SAVE_EVERY


def store_files(home: Path) -> list[Path]:
    return [*sorted(home.glob(DATABASE + "*")), *home.glob(INDEX_FOLDERS + "/*")]


def copy_store(source: Path, target: Path, durably: bool = False) -> None:
    for file in store_files(source):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
        if durably:
            with copy.open("r+b") as written:
                os.fsync(written.fileno())


def remove_store(home: Path) -> None:
    for file in sorted(home.glob(DATABASE + "*")):
        file.unlink()
    for index in home.glob(INDEX_FOLDERS):
        shutil.rmtree(index)
