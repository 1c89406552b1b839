"""Reading memories of formats 1 and 2.

Such a namespace is two collections: `log`, with one JSON record for each write, and `texts`, with
a vector for each text. Evidence on its way into the log waited in a spool, one file for each note.
A migration leaves the log where it is, so that each machine's database can take in its evidence.
"""

import json
import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpr.errors import StorageError
from mpr.memory.recall.embedding import Vector
from mpr.memory.store.snapshot import (
    FORMAT,
    Revision,
    Summaries,
    Summary,
    Write,
    check_format,
    counts_of,
    mark_item,
    merged,
    plan_hash,
    plan_item,
    revision_hash,
    version_of,
)
from mpr.rule import Evidence, Mark, Plan, StoredRule, digest, key_of

if TYPE_CHECKING:
    from chromadb.api.models.Collection import Collection

_PAGE = 1000
_END = "migrated"
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError)

logger = logging.getLogger("mpr")


@dataclass
class Log:
    """A whole log, replayed."""

    revisions: list[Revision] = field(default_factory=list)
    evidence: dict[tuple[str, str], Evidence] = field(default_factory=dict)
    marks: list[tuple[str, Mark]] = field(default_factory=list)
    plans: dict[tuple[str, str], Plan] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    """Each version that a reader may have seen, with its `rules_version`."""
    _known: set[int] = field(default_factory=set)
    _rules_sum: int = 0
    _other_sum: int = 0

    def summaries(self) -> Summaries:
        items: dict[str, Any] = {
            "counts": ((id, counts_of(id, each)) for (id, _), each in self.evidence.items()),
            "marks": (mark_item(id, mark) for id, mark in self.marks),
            "plans": map(plan_item, self.plans.values()),
        }
        return {("old", kind): Summary("0", merged(kind, each)) for kind, each in items.items()}

    def add(self, record: dict[str, Any], number: int, at: str) -> None:
        dumps, new = record["revisions"], dict[int, StoredRule]()
        for dump, more in zip(dumps, record.get("annotations", [{}] * len(dumps)), strict=True):
            rule = StoredRule.model_validate(dump | more)
            if (hashed := revision_hash(rule)) not in self._known:
                new.setdefault(hashed, rule)
        self._known.update(new)
        self._rules_sum += sum(new)
        self.marks += [(id, Mark.model_validate(each)) for id, each in record.get("marks", ())]
        for plan in map(Plan.model_validate, record.get("plans", ())):
            if plan.beats(longer := self.plans.get(plan.key)):
                self.plans[plan.key] = plan
                self._other_sum += plan_hash(plan) - (plan_hash(longer) if longer else 0)
        for id, each in _evidence(record):
            old = self.evidence.get((id, each.episode))
            if old is None or each.late > old.late:
                self.evidence[id, each.episode] = each
                self._other_sum += counts_of(id, each)[2] - (counts_of(id, old)[2] if old else 0)
        version = version_of(self._rules_sum + self._other_sum)
        self.versions[version] = version_of(self._rules_sum)
        write = Write(number, at, f"old{number}", len(new), version)
        self.revisions += [Revision.of(rule, write) for rule in new.values()]


def collection_names(namespace: str) -> tuple[str, str]:
    """The log, and the texts."""
    return f"mpr-{key_of(namespace)}-log", f"mpr-{key_of(namespace)}-texts"


def close_log(log: "Collection") -> None:
    """An older release that reads this far asks for an upgrade. It must not go on enforcing rules
    that no longer change."""
    log.modify(metadata={**log.metadata, "format": FORMAT})
    row: Any = {"batch": json.dumps({"format": FORMAT})}
    log.add([_END], embeddings=np.zeros((1, 1), dtype=np.float32), metadatas=[row])


def read_log(log: "Collection", location: str) -> Log:
    check_format((log.metadata or {}).get("format"), location)
    found = Log()
    for number, (id, row) in enumerate(_rows(log), 1):
        if id == _END:
            break
        try:
            found.add(json.loads(row["batch"]), number, row.get("at", ""))
        except _DAMAGE:
            raise damaged(location, "a record cannot be read") from None
    return found


def read_vectors(texts: "Collection | None", log: Log, location: str) -> dict[str, Vector]:
    wanted = {digest(text): text for each in log.revisions for text in each.rule.embedded}
    ids, vectors = list(wanted), dict[str, Vector]()
    for start in range(0, len(ids), _PAGE):
        if texts is not None:
            found: Any = texts.get(ids[start : start + _PAGE], include=["embeddings"])
            matrix = np.asarray(found["embeddings"], dtype=np.float32)
            vectors.update(zip((wanted[id] for id in found["ids"]), matrix, strict=True))
    if len(vectors) < len(ids):
        raise damaged(location, "some rules have no vector")
    return vectors


def spool_of(folder: Path, url: str | None, namespace: str) -> Path:
    return folder / (".spool" if url is None else f".spool-{key_of(f'{url} {namespace}')}")


def read_spool(spool: Path, generation: str) -> dict[Path, list[tuple[str, Evidence]]]:
    """The notes about this life of the memory, oldest first."""
    notes = {}
    for file in sorted(spool.glob("*.json")):
        if file.stem.partition("_")[2] in ("", generation):
            try:
                with suppress(FileNotFoundError):
                    notes[file] = _evidence(json.loads(file.read_bytes()))
            except (OSError, *_DAMAGE):
                logger.warning("The evidence in %s cannot be read, and is left out.", file)
    return notes


def clear_spool(spool: Path) -> None:
    shutil.rmtree(spool, ignore_errors=True)


def undo_copy(home: Path, stamp: bytes) -> Path:
    """Where a writer that was killed left the files as they were before it began."""
    return home / f".undo-{stamp.hex()[:64]}"


def packs_of(history: Sequence[StoredRule]) -> tuple[str, ...]:
    """The packs that a rule belongs to. Format 1 names one only in the reason for a revision."""
    for rule in reversed(history):
        if rule.packs:
            return rule.packs
        if not rule.by and (found := re.fullmatch(r"Imported from (.+)\.", rule.reason)):
            return (found[1],)
    return ()


def damaged(location: str, how: str) -> StorageError:
    return StorageError(f"The memory {location} is damaged: {how}. Restore a copy.")


def _evidence(record: dict[str, Any]) -> list[tuple[str, Evidence]]:
    return [(id, Evidence.model_validate(each)) for id, each in record["evidence"]]


def _rows(log: "Collection") -> Iterator[tuple[str, Any]]:
    """Chroma returns rows in the order in which they were added."""
    for start in range(0, log.count(), _PAGE):
        page: Any = log.get(offset=start, limit=_PAGE, include=["metadatas"])
        yield from zip(page["ids"], page["metadatas"], strict=True)
