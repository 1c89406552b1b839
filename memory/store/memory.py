"""The rule memory: append-only records in Chroma, read through immutable snapshots."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from langchain_core.embeddings import Embeddings

from mpr.errors import InputError
from mpr.memory.recall.embedding import Encoder, Vector, default_embeddings
from mpr.memory.rules.conditions import check_rule
from mpr.memory.rules.facts import Vocabulary
from mpr.memory.store import curation
from mpr.memory.store.chroma import Cursor, Tables, Update
from mpr.memory.store.folder import Folder
from mpr.memory.store.packs import Pack, read_pack, write_pack
from mpr.memory.store.server import Server
from mpr.memory.store.snapshot import Batch, Snapshot
from mpr.rule import Evidence, Rule, Status, StoredRule
from mpr.text import one_line

if TYPE_CHECKING:
    from chromadb.api import ClientAPI

__all__ = ["RuleMemory", "Snapshot"]

# Generous room on disk for one record with its indexes.
_RECORD_BYTES = 16_000


class RuleMemory:
    """Rules with their history and evidence. Safe to share among threads and processes.

    `location` is a folder, the URL of a Chroma server, or None to keep rules in this process.
    A frozen memory must exist, is read once, and is never written to.
    """

    def __init__(
        self,
        location: str | Path | None = None,
        *,
        namespace: str = "default",
        embeddings: Embeddings | None = None,
        frozen: bool = False,
    ) -> None:
        self.location = location
        self.namespace = namespace
        self.frozen = frozen
        self._name = "in this process" if location is None else str(location)
        self._tables = Tables(namespace, self._name)
        self._place = self._locate(location)
        self._chose_embedder = embeddings is not None
        self._encoder = Encoder(default_embeddings() if embeddings is None else embeddings)
        self._lock = threading.RLock()
        self._cursor = Cursor()
        self._snapshot = Snapshot(self._encoder, self._name)

    def snapshot(self) -> Snapshot:
        """The memory as it is now: the same object as last time if nothing has changed."""
        snapshot = self._current()
        if self._chose_embedder:
            snapshot.check_embedder()
        return snapshot

    def require(self) -> None:
        """Refuse a memory or namespace that nothing was ever written to."""
        self._current()
        if self._place is not None and self._cursor.generation is None:
            raise self._missing()

    def write(
        self, revisions: Sequence[StoredRule] = (), evidence: Sequence[tuple[str, Evidence]] = ()
    ) -> None:
        """Append revisions and (rule id, evidence) pairs, all or none. A repeat is harmless."""
        self._refuse_if_frozen()
        with self._lock:
            current = self._current()
            batch = current.unseen(Batch(revisions, evidence))
            if not batch and self._cursor.generation is not None:
                return
            vectors = self._vectors(current, batch)
            if self._place is None:
                self._snapshot = current.extended(batch, vectors, current.embedder)
                return

            def append(client: "ClientAPI") -> Update:
                self._tables.append(client, batch, vectors, current.embedder)
                return self._read(client)

            size = _RECORD_BYTES * len(batch.revisions) + 1000 * len(batch.evidence)
            self._apply(self._place.write(append, size, len(vectors) + 1))

    def similarity(self, a: str, b: str) -> float:
        """The cosine between two texts."""
        return float(self._encoder.text(a) @ self._encoder.text(b))

    def rules(self, status: Status | None = None) -> list[StoredRule]:
        """The rules with one status, or all of them, retired ones too."""
        return [rule for rule in self._current().rules.values() if status in (None, rule.status)]

    def get(self, id: str) -> StoredRule:
        """A rule by its id, or by a start of it that no other id shares."""
        rules = self._current().rules
        found = [id] if id in rules else [each for each in rules if id and each.startswith(id)]
        if not found:
            raise InputError(f"No rule has the id {id!r}. See `mpr rules list --all`.")
        if len(found) > 1:
            some = one_line(", ".join(found), 80)
            raise InputError(f"{len(found)} ids start with {id!r} ({some}). Give more of the id.")
        return rules[found[0]]

    def add(self, rule: Rule | str, *, enforce: bool = True) -> StoredRule:
        """State a rule of your own. A duplicate merges with the stored one, which becomes yours."""
        rule = curation.make_rule(text=rule) if isinstance(rule, str) else rule
        check_rule(rule)
        with self._lock:
            return self._decide(curation.added(self._current().rules, rule, enforce))

    def approve(self, id: str) -> StoredRule:
        """Vouch for a rule: it is enforced if it can be, and the gate leaves it alone."""
        with self._lock:
            rule = self.get(id)
            return self._settle(rule, curation.full_status(rule), "Approved by the user.")

    def retire(self, id: str, reason: str = "Retired by the user.") -> StoredRule:
        """Withdraw a rule for good: the gate never revives it. Its history stays."""
        with self._lock:
            return self._settle(self.get(id), "retired", reason)

    def export_pack(self, path: str | Path, description: str = "") -> int:
        """Write every rule that is not retired to a YAML pack, and say how many."""
        rules = [rule for rule in self.rules() if rule.status != "retired"]
        write_pack(Path(path), rules, description)
        return len(rules)

    def import_pack(
        self,
        path: str | Path | Pack,
        *,
        enforce: bool = False,
        vocabulary: Vocabulary | None = None,
    ) -> curation.Imported:
        """Add a pack's rules, all or none. They only advise, unless you ask to `enforce`."""
        pack = path if isinstance(path, Pack) else read_pack(Path(path))
        pack.check(vocabulary)
        with self._lock:
            result = curation.imported(self._current().rules, pack.rules, pack.path.name, enforce)
            self.write([*result.added, *result.enforced])
        return result

    def purge(self) -> None:
        """Delete this namespace with its history and evidence. There is no way back."""
        self._refuse_if_frozen()
        with self._lock:
            if self._place is not None:
                self._place.purge()
            self._cursor, self._snapshot = Cursor(), Snapshot(self._encoder, self._name)

    def _locate(self, location: str | Path | None) -> Folder | Server | None:
        if location is None:
            if self.frozen:
                raise InputError("A frozen memory needs a location. Give its folder or URL.")
            return None
        if isinstance(location, str) and "://" in location:
            return Server(location, self._tables)
        if not str(location).strip():
            raise InputError("The memory's location is empty. Give a folder or a URL.")
        return Folder(Path(location), self.namespace, self.frozen)

    def _current(self) -> Snapshot:
        with self._lock:
            if self._place is None or (self.frozen and self._cursor.generation is not None):
                return self._snapshot
            if (update := self._place.read(self._read)) is not None:
                self._apply(update)
            if self.frozen and self._cursor.generation is None:
                raise self._missing()
            return self._snapshot

    def _read(self, client: "ClientAPI") -> Update:
        return self._tables.read(client, self._cursor, self._snapshot.vectors)

    def _apply(self, update: Update) -> None:
        base = self._snapshot
        if self._cursor.generation not in (None, update.cursor.generation):
            base = Snapshot(self._encoder, self._name)
        embedder = update.embedder or self._encoder.name
        self._snapshot = base.extended(update.batch, update.vectors, embedder)
        self._cursor = update.cursor

    def _vectors(self, current: Snapshot, batch: Batch) -> dict[str, Vector]:
        """A vector for each text of a batch. Only new texts need the embedder."""
        known = current.vectors
        texts = dict.fromkeys(text for rule in batch.revisions for text in rule.embedded)
        vectors = {text: known[text] for text in texts if text in known}
        if new := [text for text in texts if text not in known]:
            current.check_embedder()
            vectors.update(zip(new, self._encoder.texts(new), strict=True))
            current.check_embedder(vectors[new[0]])
        return vectors

    def _settle(self, rule: StoredRule, status: Status, reason: str) -> StoredRule:
        if not (rule.approved and rule.status == status):
            rule = rule.revised(reason, status=status, approved=True)
        return self._decide(rule)

    def _decide(self, revision: StoredRule) -> StoredRule:
        self.write([revision])
        return self._snapshot.rules[revision.id]

    def _refuse_if_frozen(self) -> None:
        if self.frozen:
            raise InputError(f"The memory {self._name} is frozen. Open it without frozen=True.")

    def _missing(self) -> InputError:
        what = "" if self.namespace == "default" else f" with the namespace {self.namespace!r}"
        return InputError(
            f"There is no memory at {self._name}{what}. Check --memory and --namespace, or make "
            "one with `mpr train`, `mpr rules add` or `mpr rules import`."
        )
