"""The turn folders that `mpr.live` still writes."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import lru_cache
from pathlib import Path
from uuid import uuid4

from mpr.conversations.recorded import DAY, INDEX, NAMESPACE, RUN_ID, TURN, Recorded, RecordedTurn
from mpr.conversations.values import dump
from mpr.errors import InputError, StorageError
from mpr.files import write, write_whole
from mpr.rule import digest, key_of


class Conversations:
    def __init__(self, root: Path) -> None:
        self.root = root

    def claim(self, namespace: str, wanted: str | None) -> Path:
        """A new folder, named by the host's run id unless that is taken or unfit as a name."""
        day = _day_folder(self.root, namespace, today())
        if not day.is_dir():
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            day.mkdir(parents=True, exist_ok=True)
        if wanted and RUN_ID.fullmatch(wanted) and not self.recorded(namespace).path(wanted):
            with suppress(FileExistsError):
                (day / wanted).mkdir()
                return day / wanted
        path = day / str(uuid4())
        path.mkdir()
        return path

    def find(self, namespace: str, run_id: str) -> Path:
        if path := self.recorded(namespace).path(run_id):
            return path
        raise InputError(
            f"The namespace {namespace!r} has no recorded run {run_id[:80]!r}. Give the result's "
            "`mpr_run_id` and its namespace, within the retention period."
        )

    def latest_of(self, namespace: str, thread_id: str) -> Path | None:
        """The last turn of one of the host's threads."""
        recorded, key = self.recorded(namespace), digest(str(thread_id))[:16]
        rows = (row for row in reversed(recorded.listings.values()) if row["thread"] == key)
        return next((recorded.path(row["id"]) for row in rows), None)

    def recorded(self, namespace: str) -> Recorded:
        return Recorded(self.root / key_of(namespace))

    def save(self, path: Path, turn: RecordedTurn) -> None:
        write_whole(f"{path}/{TURN}", dump(turn))

    def add_to_index(self, path: Path, fields: Mapping[str, object]) -> None:
        """The fields of a `Listing`, or those that have changed."""
        write(path.with_name(INDEX), dump({"id": path.name, **fields}) + b"\n", append=True)

    def expire(self, days: int) -> None:
        for day in list(self.root.glob(f"{NAMESPACE}/{DAY}")):
            if (today() - date.fromisoformat(day.name)).days > days:
                _delete(day)

    def has(self, namespace: str) -> bool:
        return bool(self.recorded(namespace).days)

    def purge(self, namespace: str) -> None:
        _delete(self.root / key_of(namespace))


def today() -> date:
    return datetime.now(UTC).date()


@lru_cache(maxsize=256)
def _day_folder(root: Path, namespace: str, day: date) -> Path:
    return root / key_of(namespace) / day.isoformat()


def _delete(folder: Path) -> None:
    # Another process may be deleting the same files, or adding one.
    for _ in range(3):
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return
    raise StorageError(f"Cannot delete all of {folder}. Check its permissions, then try again.")
