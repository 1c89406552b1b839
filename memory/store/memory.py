"""The rule memory: rules in Chroma and their evidence in SQL, read through immutable snapshots."""

import asyncio
import getpass
import logging
import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal

from cachetools import LRUCache
from langchain_core.embeddings import Embeddings

from mpr.conversations.model import Tool
from mpr.errors import InputError, StorageError
from mpr.forks import renew_after_fork
from mpr.memory.recall.embedding import Encoder, Vector, default_embeddings
from mpr.memory.recall.retrieval import within_budget
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.memory.store import curation
from mpr.memory.store.curation import Change, Version
from mpr.memory.store.packs import Pack, read_pack, write_pack
from mpr.memory.store.replica import Replica
from mpr.memory.store.snapshot import Snapshot, mark_item, now, plan_item
from mpr.memory.store.worker import in_thread
from mpr.rule import Effect, Evidence, Mark, Plan, Record, Rule, Status, StoredRule
from mpr.text import one_line

MAX_STALE = 300.0
MAX_NAME = 200

logger = logging.getLogger("mpr")


class RuleMemory:
    """Rules with their history and evidence. Safe to share among threads and processes.

    `location` is a folder, the URL of a Chroma server, or None to keep rules in this process.
    `database` is a PostgreSQL URL for the evidence. Without one, it is in a SQLite file: in the
    memory's folder or, for a server, in the folder that `database` or `spool` names.

    A frozen memory must exist, is read once, and is never written to. Each decision records when
    it was made and `by` whom, which is the login name unless you give another.
    """

    def __init__(
        self,
        location: str | Path | None = None,
        *,
        namespace: str = "default",
        embeddings: Embeddings | None = None,
        frozen: bool = False,
        max_stale: float = MAX_STALE,
        database: str | Path | None = None,
        spool: str | Path | None = None,
    ) -> None:
        if not isinstance(max_stale, int | float) or not max_stale >= 0:
            raise InputError(f"max_stale is {max_stale!r}. Give a number of seconds, 0 or more.")
        if location is None and frozen:
            raise InputError("A frozen memory needs a location. Give its folder or URL.")
        self.location, self.namespace, self.frozen = location, namespace, frozen
        self.database = database or spool
        self._chose_embedder = embeddings is not None
        self._encoder = Encoder(default_embeddings() if embeddings is None else embeddings)
        empty = Snapshot(self._encoder, "in this process" if location is None else str(location))
        self._replica = Replica(location, namespace, self.database, empty, frozen, max_stale)
        # The threads do not refer to this object, so dropping it is what ends them.
        weakref.finalize(self, self._replica.stop)
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._lock, self._recalling = threading.RLock(), threading.Lock()
        self._recalled: LRUCache[object, set[str]] = LRUCache(maxsize=64)

    # Reading.

    def snapshot(self) -> Snapshot:
        """The memory as it is now: the same object as last time if nothing has changed.

        It waits for a lock, or for a server to come back. Live requests use `current`.
        """
        snapshot = self._checked(self._replica.refresh())
        self._replica.remember_version(snapshot)
        return snapshot

    def current(self, within: float = 0, *, counts: bool = True) -> Snapshot:
        """The memory as it is now, or was at most `within` seconds ago.

        While it cannot be read, this gives the last rules read until they are `max_stale` seconds
        old, and then raises StorageError. Without `counts`, SQL is not asked, and they may be old.
        """
        return self._checked(self._replica.current(within, counts))

    async def acurrent(self, within: float = 0) -> Snapshot:
        """As `current`, blocking neither the event loop nor a thread of its executor."""
        return await asyncio.wrap_future(in_thread(partial(self.current, within)))

    def last(self) -> Snapshot | None:
        """The last snapshot read, however old, with no I/O. None before the first."""
        read = self.location is None or self._replica.read_at > -math.inf
        return self._replica.snapshot if read else None

    @property
    def reachable(self) -> bool:
        """False while live reads fail or hang, when `write` would wait. It costs no I/O."""
        return self._replica.reachable

    @property
    def missing(self) -> Literal["namespace", "memory"] | None:
        """What the last read did not find: this namespace, or any memory at all in that folder or
        on that server. It costs no I/O."""
        return self._replica.missing

    def require(self) -> None:
        """Refuse a memory or namespace that nothing was ever written to."""
        self._read()
        if self.location is not None and self._replica.generation is None:
            raise self._replica.not_found()

    def rules(self, status: Status | None = None) -> list[StoredRule]:
        """The rules with one status, or all of them, retired ones too."""
        return [rule for rule in self._read().rules.values() if status in (None, rule.status)]

    def get(self, id: str) -> StoredRule:
        """A rule by its id, or by a start of it that no other id shares."""
        rules = self._read().rules
        found = [id] if id in rules else [each for each in rules if id and each.startswith(id)]
        if not found:
            raise InputError(f"No rule has the id {id!r}. See `mpr rules list --all`.")
        if len(found) > 1:
            some = one_line(", ".join(found), 80)
            raise InputError(f"{len(found)} ids start with {id!r} ({some}). Give more of the id.")
        return rules[found[0]]

    def recall(
        self,
        views: Sequence[str],
        tokens: int,
        keep: Callable[[StoredRule], bool] = lambda rule: True,
        *,
        counts: bool = True,
    ) -> list[StoredRule]:
        """The active rules that `keep` passes, in the order of their ids. If they take more than
        `tokens`, a query of Chroma chooses those that best fit the views of the situation."""
        snapshot = self.current(within=1, counts=counts)
        rules = [rule for rule in snapshot.rules.values() if rule.active and keep(rule)]
        # Each step of a turn asks the same, and a query of a folder takes a twentieth of a second.
        key = snapshot.rules_version, tuple(views), tokens, tuple(rule.id for rule in rules)
        with self._recalling:
            chosen = self._recalled.get(key)
        if chosen is None:
            found = within_budget(snapshot, rules, views, tokens, self._replica.nearest)
            with self._recalling:
                chosen = self._recalled[key] = {rule.id for rule in found}
        return [rule for rule in rules if rule.id in chosen]

    def tools(self) -> dict[str, Tool]:
        """The tools that any agent with this memory has had. Where two differ, both fit."""
        self._read()
        return self._replica.tools()

    def versions(self) -> list[Version]:
        """Each write that changed a rule, oldest first."""
        self.require()
        return curation.versions(self._replica.snapshot)

    def similarity(self, a: str, b: str) -> float:
        """The cosine between two texts."""
        return float(self._encoder.text(a) @ self._encoder.text(b))

    # What agents and learning write.

    def write(
        self,
        revisions: Sequence[StoredRule] = (),
        evidence: Sequence[tuple[str, Evidence]] = (),
        plans: Sequence[Plan] = (),
    ) -> None:
        """Store revisions, all or none, with (rule id, evidence) pairs and plans. A repeat is
        harmless, and completes a write that was interrupted."""
        self._refuse_if_frozen()
        with self._lock:
            before = self._read()
            new = before.unseen(revisions)
            vectors = self._vectors(before, new)
            # Evidence counts only once its rule is there, so a new rule and its own come at once.
            if first := [entry for entry in evidence if entry[0] not in before.rules]:
                self._replica.add(first, {})
            if new:
                self._replica.add_revisions(new, vectors)
            if (rest := [entry for entry in evidence if entry[0] in before.rules]) or plans:
                self._replica.add(rest, {"plans": list(map(plan_item, plans))})
            self._replica.create()

    def note(self, evidence: Sequence[tuple[str, Evidence]]) -> None:
        """Keep evidence without waiting for Chroma. It outlives this process once this returns."""
        self._refuse_if_frozen()
        if evidence:
            self._replica.note(evidence)

    def remember_tools(self, tools: Mapping[str, Tool], create: bool = False) -> None:
        """Keep the schemas, so that rules can be checked against them. It never waits for a
        server. They are stored once the memory exists, and with `create` they make it exist."""
        kept: Any = {
            # An example of a result may hold a customer's data.
            name: {key: value for key, value in tool.items() if key != "example"}
            for name, tool in tools.items()
        }
        self._replica.remember_tools(kept, create)

    # What people decide.

    def add(
        self,
        rule: Rule | str,
        *,
        enforce: bool = True,
        revive: bool = False,
        vocabulary: Vocabulary | None = None,
        by: str | None = None,
    ) -> StoredRule:
        """State a rule of your own. A duplicate merges with the stored one, which becomes yours.

        A program may state its rules at every start: one that a person has since retired or
        changed stays as they left it, unless you ask to `revive` it.
        """
        rule = curation.make_rule(text=rule) if isinstance(rule, str) else rule
        check_rule(rule, vocabulary)
        with self._lock:
            snapshot = self._read()
            if not revive and (decided := curation.overruled(snapshot, rule, enforce)):
                logger.warning(
                    "The rule %s is %s as %s left it, not as add() states it. %s",
                    *(decided.id, decided.status, decided.by or "a person"),
                    "Change the code to match, or pass revive=True.",
                )
                return self._decide([decided], by)[0]
            new = curation.added(snapshot.rules, rule, enforce)
            if new.id not in snapshot.rules and vocabulary is None:
                self._check_names(partial(check_rule, new))
            return self._decide([new], by)[0]

    def approve(
        self,
        id: str,
        *,
        effect: Literal["ask", "forbid"] | None = None,
        revision: int | None = None,
        by: str | None = None,
    ) -> StoredRule:
        """Vouch for a rule: it is enforced if it can be, and the gate leaves it alone.

        With `effect="ask"`, the calls that it would refuse wait for a person instead. With the
        `revision` that you read, it is refused if the rule has changed since.
        """
        with self._lock:
            rule = self.get(id)
            if revision not in (None, rule.revision):
                raise InputError(
                    f"{rule.id} is at revision {rule.revision}, not {revision}. "
                    f"Read it again with `mpr rules show {rule.id}`."
                )
            return self._decide([curation.approved(rule, effect)], by)[0]

    def retire(
        self, id: str, reason: str = "Retired by the user.", *, by: str | None = None
    ) -> StoredRule:
        """Withdraw a rule for good: the gate never revives it. Its history stays."""
        with self._lock:
            return self._decide([curation.settled(self.get(id), reason, status="retired")], by)[0]

    def edit(
        self,
        id: str,
        *,
        text: str | None = None,
        when: str | None = None,
        action: str | None = None,
        effect: Effect | None = None,
        record: Record | None = None,
        vocabulary: Vocabulary | None = None,
        by: str | None = None,
    ) -> StoredRule:
        """Revise a rule, which keeps its id and status. None leaves a field, and "" clears it.

        Without a `record`, a new action or condition is tested on the recorded turns.
        """
        fields = {"text": text, "when": when, "action": action, "effect": effect}
        given = {name: value for name, value in fields.items() if value is not None}
        with self._lock:
            old = self.get(id)
            rule = curation.edited(old, given, record)
            check_rule(rule, vocabulary)
            if (rule.action, rule.when) != (old.action, old.when):
                if vocabulary is None:
                    self._check_names(partial(check_rule, rule))
                rule = rule.model_copy(update={"record": record or self._retested(rule)})
            return self._decide([rule], by)[0]

    def mark(
        self, id: str, conversation: str, call: str, right: bool, *, by: str | None = None
    ) -> Mark:
        """Say whether a rule was right to block one call. The latest mark on a call counts."""
        if not isinstance(right, bool) or not isinstance(conversation, str) or not call:
            raise InputError("A mark needs a conversation's id, a call's id, and True or False.")
        self._refuse_if_frozen()
        with self._lock:
            id, at = self.get(id).id, now()
            for old in self._replica.snapshot.marks(id):
                # The clock of whoever marked it before may be ahead of ours.
                if (old.conversation, old.call) == (conversation, call) and old.at >= at:
                    later = datetime.fromisoformat(old.at) + timedelta(microseconds=1)
                    at = later.isoformat(timespec="microseconds")
            mark = Mark(conversation=conversation, call=call, right=right, by=who(by), at=at)
            self._replica.add((), {"marks": [mark_item(id, mark)]})
        return mark

    def export_pack(self, path: str | Path, description: str = "") -> int:
        """Write the rules to a YAML pack, and say how many. It leaves out those that are retired,
        and those that only the threads that they came from are shown."""
        rules = [rule for rule in self.rules() if rule.status != "retired" and not rule.threads]
        write_pack(Path(path), rules, description)
        return len(rules)

    def import_pack(
        self,
        path: str | Path | Pack,
        *,
        enforce: bool = False,
        vocabulary: Vocabulary | None = None,
        by: str | None = None,
    ) -> curation.Imported:
        """Add a pack's rules, all or none. They only advise, unless you ask to `enforce`."""
        with self._lock:
            pack, before = self._checked_pack(path, vocabulary), self._read()
            result, shared = curation.imported(before, pack.rules, pack.name, enforce)
            revisions = self._decide([*result.added, *result.enforced, *shared], by)
        stored = {rule.id: rule for rule in revisions}
        return replace(
            result,
            added=[stored[rule.id] for rule in result.added],
            enforced=[stored[rule.id] for rule in result.enforced],
            outdated=curation.outdated(before, pack.rules, pack.name),
        )

    def sync_pack(
        self,
        path: str | Path | Pack,
        *,
        enforce: bool = False,
        vocabulary: Vocabulary | None = None,
        dry_run: bool = False,
        by: str | None = None,
    ) -> list[Change]:
        """Add, revise and retire the rules that came from this pack, until they match it."""
        with self._lock:
            pack = self._checked_pack(path, vocabulary)
            changes = curation.synced(self._read(), pack.rules, pack.name, enforce)
            return self._make(changes, dry_run, by)

    def rollback(
        self, version: str, *, dry_run: bool = False, by: str | None = None
    ) -> list[Change]:
        """Make the rules what they were at a version, by new revisions. Evidence stays."""
        with self._lock:
            self.require()
            changes = curation.rolled_back(self._replica.snapshot, version, self._replica.versions)
            return self._make(changes, dry_run, by)

    def purge(self) -> None:
        """Delete this namespace with its history and evidence. There is no way back."""
        self._refuse_if_frozen()
        with self._lock:
            self._replica.purge()

    def close(self) -> None:
        """Share what was noted, end our threads and free the sockets. Later use opens them anew."""
        self._replica.close()

    def _read(self) -> Snapshot:
        return self._replica.refresh(counts_needed=False)

    def _checked(self, snapshot: Snapshot) -> Snapshot:
        if self._chose_embedder:
            snapshot.check_embedder()
        return snapshot

    def _checked_pack(self, path: str | Path | Pack, vocabulary: Vocabulary | None) -> Pack:
        pack = path if isinstance(path, Pack) else read_pack(Path(path))
        pack.check(vocabulary)
        if vocabulary is None:
            known = curation.by_identity(self._read().rules.values())
            new = partial(pack.check, skip=lambda rule: curation.identity(rule) in known)
            self._check_names(new)
        return pack

    def _check_names(self, check: Callable[[Vocabulary], None]) -> None:
        """Against the tools met so far. Other agents, or a new release, may have more."""
        if tools := self._replica.tools():
            try:
                check(Vocabulary.of_tools(tools, complete=False))
            except InputError as error:
                raise InputError(
                    f"{error} If the name is new, run the agent once first, or give its tools to "
                    "memory.remember_tools()."
                ) from None

    def _retested(self, rule: StoredRule) -> Record | None:
        """A decision must not wait for the database."""
        from mpr.backtesting import retest

        try:
            return retest(self, rule)
        except StorageError as error:
            logger.warning("The rule %s is edited, but not tested again. %s", rule.id, error)
            return None

    def _make(self, changes: list[Change], dry_run: bool, by: str | None) -> list[Change]:
        if dry_run:
            return changes
        made = self._decide([change.after for change in changes], by)
        return [Change(change.before, rule) for change, rule in zip(changes, made, strict=True)]

    def _decide(self, revisions: Sequence[StoredRule], by: str | None) -> list[StoredRule]:
        """Sign and write revisions. One that is stored already keeps its first signature."""
        signature = {"by": who(by), "at": now("seconds")}
        self.write([rule.model_copy(update=signature) for rule in revisions])
        return [self._replica.snapshot.rules[rule.id] for rule in revisions]

    def _vectors(self, snapshot: Snapshot, rules: Sequence[StoredRule]) -> dict[str, Vector]:
        """Only new texts need the embedder."""
        texts = dict.fromkeys(text for rule in rules for text in rule.embedded)
        if not (new := [text for text in texts if text not in snapshot.vectors]):
            return {}
        snapshot.check_embedder()
        vectors = dict(zip(new, self._encoder.texts(new), strict=True))
        snapshot.check_embedder(vectors[new[0]])
        return vectors

    def _refuse_if_frozen(self) -> None:
        if self.frozen:
            raise InputError(f"The memory {self.location} is frozen. Open it without frozen=True.")


def who(by: str | None) -> str:
    if by is None:
        try:
            return getpass.getuser()
        except (KeyError, OSError):  # A container's user may have no name.
            return "unknown"
    if not isinstance(by, str) or not 0 < len(by.strip()) <= MAX_NAME:
        raise InputError(f"--by (by= in Python) takes a name of 1 to {MAX_NAME} characters.")
    return by.strip()
