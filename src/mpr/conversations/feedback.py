"""People's verdicts on the conversations of logs. They are kept beside the memory, so that no log
is ever changed, and a purge of the namespace deletes them."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mpr.conversations.model import Conversation, request_of
from mpr.conversations.store import beside
from mpr.errors import InputError, StorageError
from mpr.rule import digest, key_of

if TYPE_CHECKING:
    from mpr.memory.store.memory import RuleMemory

FILE = "feedback.jsonl"


class Given(NamedTuple):
    passed: bool
    comment: str
    by: str
    at: str


class Feedback:
    """A conversation is known by its id and its first request, since two logs may share ids."""

    def __init__(self, root: Path, namespace: str) -> None:
        self._root, self.path = root, root / key_of(namespace) / FILE
        self._given: dict[str, dict[str, Given]] = {}
        lines = self.path.read_bytes().split(b"\n") if self.path.exists() else []
        # What follows the last newline is not whole yet.
        for number, text in enumerate(lines[:-1], 1):
            try:
                fields = json.loads(text)
                id_, request = fields.pop("id"), fields.pop("request")
                self._given.setdefault(id_, {})[request] = Given(**fields)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise InputError(f"{self.path}, line {number}, is damaged. Delete it.") from error

    @classmethod
    def of(cls, memory: "RuleMemory") -> "Feedback | None":
        root = beside(memory.location)
        return cls(root, memory.namespace) if root else None

    def on(self, id: str, request: str) -> Given | None:
        return self._given[id].get(_key(request)) if id in self._given else None

    def add(self, conversation: Conversation, given: Given) -> None:
        """The latest verdict on a conversation counts, and the earlier ones stay in the file."""
        id_, request = conversation["id"], _key(request_of(conversation))
        text = json.dumps({"id": id_, "request": request, **given._asdict()})
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.parent.mkdir(exist_ok=True)
            # One write in append mode does not mix with another process's.
            with self.path.open("ab", buffering=0) as file:
                file.write(text.encode() + b"\n")
        except OSError as error:
            raise StorageError(f"Cannot write to {self.path}: {error.strerror}.") from error
        self._given.setdefault(id_, {})[request] = given


def _key(request: str) -> str:
    return digest(request[:200])[:16]
