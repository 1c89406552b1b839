"""Replies on disk, one file each. A rename publishes a file, so no lock is needed."""

import json
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from mpr.errors import InputError, StorageError
from mpr.files import write_whole
from mpr.records import NativeCall


class Answer(NamedTuple):
    text: str
    cut_off: bool
    tool_calls: tuple[NativeCall, ...] = ()


_ANSWER = TypeAdapter(Answer)


class ReplyCache:
    """Holds replies under a hash of their request: never a prompt, a URL or a key."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot use {folder} as the reply cache: {error.strerror}. Name another folder."
            ) from error

    def get(self, key: str) -> Answer | None:
        """A damaged entry is a miss."""
        try:
            return _ANSWER.validate_python(json.loads(self._path(key).read_bytes()))
        except (OSError, ValueError):
            return None

    def put(self, key: str, answer: Answer) -> None:
        try:
            write_whole(self._path(key), json.dumps(answer._asdict()).encode(), parents=True)
        except OSError as error:
            raise StorageError(
                f"Cannot write to the reply cache {self.folder}: {error.strerror}. "
                "Free some space or name another folder, and repeat the command."
            ) from error

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key[2:]}.json"
