"""Writing a run folder, so that a crash at any moment loses no finished episode."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from mpr.environment import Task
from mpr.errors import InputError, StorageError
from mpr.files import DRAFT, write_whole
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Episode, Json
from mpr.rule import digest
from mpr.runs.folder import (
    EPISODES,
    EVENTS,
    FORMAT,
    HEADER,
    STAGES,
    Header,
    Run,
    episode_file,
    row_of,
)

LOCK = ".lock"
PACKAGES = ("meta-policy-reflexion", "langgraph", "langchain-openai", "chromadb", "alfworld")
_AT_START = ("id", "kind", "task", "attempt", "actor", "environment", "settings", "memory", "start")


def new_header(
    command: str,
    identity: Json,
    tasks: Sequence[Task] = (),
    source: Json | None = None,
    memory_version: str | None = None,
) -> Header:
    identity = json.loads(json.dumps({"command": command, **identity}))
    # The id names episodes in the memory's evidence, so it must not depend on where things are.
    placeless = {key: value for key, value in identity.items() if key != "memory"}
    return Header(
        kind="mpr-run",
        format=FORMAT,
        id=digest([placeless, memory_version])[:6],
        command=command,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        identity=identity,
        tasks=[task.model_dump() for task in tasks],
        source=source or {},
        memory_version=memory_version,
        packages=dict(_packages()),
    )


@cache
def _packages() -> dict[str, str]:
    packages = {}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            packages[name] = version(name)
    return packages


class RunJournal:
    """The one writer of a run folder. Opening a folder that holds the same run resumes it."""

    def __init__(self, path: Path, header: Header, wait: float = 0) -> None:
        """`wait` is how many seconds to wait for another writer to finish."""
        self.path = path
        self.on_episode: Callable[[Episode], None] = lambda episode: None
        self._lock = FileLock(path / LOCK, thread_local=False)
        self._refuse_other_folder()
        try:
            with _writing(self.path):
                (path / EPISODES).mkdir(parents=True, exist_ok=True)
                self._acquire(wait)
                if not (path / HEADER).exists():
                    self._write_header(header)
            self.run = Run(path)
            self._refuse_changes(header["identity"])
        except BaseException:
            self.close()
            raise
        self.id = self.run.header["id"]
        self._noted = {(rule.id, rule.revision) for rule in self.run.revisions()}
        self._version: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lock.release()

    def has(self, episode: str) -> bool:
        return episode in self.run.rows and self.run.rows[episode]["outcome"] != "error"

    def episode(self, episode: str) -> Episode:
        return self.run.episode(episode)

    def task_of(self, episode: str) -> str:
        return self.run.rows[episode]["task"]

    def may_have_acted(self, episode: str) -> bool:
        last = next((e for e in reversed(self.run.events) if e.get("id") == episode), None)
        if last is None or last["type"] == "began":
            return last is not None
        tries = self.episode(episode)["unfinished"]
        return bool(last["steps"]) or any(each["rejection"] is None for each in tries)

    def began(self, episode: str) -> None:
        self.append({"type": "began", "id": episode})

    def add_episode(self, episode: Episode) -> None:
        """The steps go to a file of their own. The line in the event log then makes them count."""
        data = b"".join(map(_line, _episode_events(episode)))
        with _writing(self.path):
            write_whole(episode_file(self.path, episode["id"]), data, durably=True)
        self.append({"type": "episode", **row_of(episode)})
        self.on_episode(episode)

    def note_rules(self, snapshot: Snapshot) -> None:
        if snapshot.version == self._version:
            return
        self._version = snapshot.version
        new = [r for r in snapshot.rules.values() if (r.id, r.revision) not in self._noted]
        if new:
            revisions = [rule.model_dump(mode="json") for rule in new]
            self.append({"type": "rules", "version": snapshot.version, "revisions": revisions})

    def commit(self, key: str) -> Json | None:
        return self.run.commits.get(key)

    def add_commit(self, key: str, commit: Mapping[str, Any]) -> None:
        self.append({"type": "commit", "key": key, **commit})

    def append(self, event: Json) -> None:
        if self.run.header["format"] < FORMAT:
            self.run.header["format"] = FORMAT
            with _writing(self.path):
                self._write_header(self.run.header)
        with _writing(self.path), (self.path / EVENTS).open("ab") as file:
            # Whatever follows the last whole line was left by a crash or a full disk.
            file.truncate(self.run.read_bytes)
            file.write(_line(event))
            file.flush()
            os.fsync(file.fileno())
        self._noted.update((rule["id"], rule["revision"]) for rule in event.get("revisions", ()))
        self.run.refresh()

    def _write_header(self, header: Header) -> None:
        write_whole(self.path / HEADER, json.dumps(header, indent=1).encode(), durably=True)

    def _acquire(self, wait: float) -> None:
        try:
            self._lock.acquire(timeout=wait)
        except Timeout:
            raise InputError(
                f"Another process is writing to {self.path}. Wait for it, or use another --out."
            ) from None

    def _refuse_other_folder(self) -> None:
        ours = {LOCK, EPISODES, STAGES, HEADER + ".tmp"}
        if not self.path.exists() or (self.path / HEADER).exists():
            return
        if not self.path.is_dir() or any(
            each.name not in ours and each.suffix != DRAFT for each in self.path.iterdir()
        ):
            raise InputError(f"{self.path} exists and is not a run. Name a new or empty folder.")

    def _refuse_changes(self, identity: Json) -> None:
        if changes := list(_differences(self.run.header["identity"], identity)):
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                "Repeat its settings to resume it, or use another --out."
            )


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write to {path}: {error.strerror}. Finished episodes are safe. "
            "Make room or mend the folder, then repeat the command."
        ) from error


def _episode_events(episode: Episode) -> list[Json]:
    fields: Json = dict(episode)
    start = {"type": "start"} | {name: fields.pop(name) for name in _AT_START}
    steps = [{"type": "step", **step} for step in fields.pop("steps")]
    return [start, *steps, {"type": "end", **fields}]


def _differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        # A setting that a later release adds is absent from older runs, which still resume.
        for key in old:
            yield from _differences(old[key], new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new:
        yield f"{name} was {json.dumps(old)}, now {json.dumps(new)}"


def _line(event: Json) -> bytes:
    return json.dumps(event, separators=(",", ":")).encode() + b"\n"
