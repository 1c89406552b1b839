"""Recorded turns on disk: ROOT/NAMESPACE/DAY/RUN_ID, each a run folder of one episode.

A folder for each turn means that writers share no file and that recording reads no history. A
folder for each day means that expiry looks at no turn.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime
from itertools import islice
from pathlib import Path
from uuid import uuid4

from mpr.errors import InputError, StorageError
from mpr.memory.rules.facts import Trail
from mpr.memory.store.chroma import key_of
from mpr.runs.folder import Run

WINS_KEPT = 50
_DAY = "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]"
_NAMESPACE = "[0-9a-f]" * len(key_of(""))
_RUN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_WON = "won.txt"


def beside(memory: str | Path | None) -> Path | None:
    """The usual place. It is outside the memory, so that sharing rules shares no conversation."""
    if memory is None or "://" in str(memory):
        return None
    return Path(f"{Path(memory).expanduser().resolve()}-conversations")


class Conversations:
    def __init__(self, root: Path) -> None:
        self.root = root

    def claim(self, namespace: str, wanted: str | None) -> Path:
        """A new folder, named by the host's run id unless that is taken or unfit as a name."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        day = self.root / key_of(namespace) / today().isoformat()
        day.mkdir(parents=True, exist_ok=True)
        if wanted and _RUN_ID.fullmatch(wanted) and not self._locate(namespace, wanted):
            with suppress(FileExistsError):
                (day / wanted).mkdir()
                return day / wanted
        path = day / str(uuid4())
        path.mkdir()
        return path

    def find(self, namespace: str, run_id: str) -> Path:
        if path := self._locate(namespace, run_id):
            return path
        raise InputError(
            f"The namespace {namespace!r} has no recorded run {run_id[:80]!r}. Give the result's "
            "`mpr_run_id` and its namespace, within the retention period."
        )

    def note_win(self, path: Path) -> None:
        # One short write in append mode does not mix with another process's.
        with path.with_name(_WON).open("a") as file:
            file.write(f"{path.name}\n")

    def wins(self, namespace: str) -> list[Trail]:
        """The latest turns that went well, which a new rule must not have blocked."""
        trails = []
        for path in dict.fromkeys(islice(self._won(namespace), WINS_KEPT)):
            # One that expired meanwhile, or is damaged, must not stop all learning.
            with suppress(InputError):
                episode = Run(path).episode(path.name)
                trails += [Trail.of(episode)] if episode["outcome"] == "won" else []
        return trails

    def expire(self, days: int) -> None:
        for day in list(self.root.glob(f"{_NAMESPACE}/{_DAY}")):
            if (today() - date.fromisoformat(day.name)).days > days:
                _delete(day)

    def has(self, namespace: str) -> bool:
        return bool(self._days(namespace))

    def purge(self, namespace: str) -> None:
        _delete(self.root / key_of(namespace))

    def _days(self, namespace: str) -> list[Path]:
        return sorted((self.root / key_of(namespace)).glob(_DAY), reverse=True)

    def _locate(self, namespace: str, run_id: str) -> Path | None:
        days = self._days(namespace) if _RUN_ID.fullmatch(run_id) else []
        return next((day / run_id for day in days if (day / run_id).is_dir()), None)

    def _won(self, namespace: str) -> Iterator[Path]:
        for day in self._days(namespace):
            with suppress(FileNotFoundError):
                yield from (day / name for name in reversed((day / _WON).read_text().split()))


def today() -> date:
    return datetime.now(UTC).date()


def _delete(folder: Path) -> None:
    # Another process may be deleting the same files, or adding one.
    for _ in range(3):
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return
    raise StorageError(f"Cannot delete all of {folder}. Check its permissions, then try again.")
