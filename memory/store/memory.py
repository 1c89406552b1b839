"""The rule memory: append-only records in Chroma, read through immutable snapshots."""

import getpass
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from mpr.errors import InputError
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.memory.store import curation, versions
from mpr.memory.store.base import Store
from mpr.memory.store.changes import Change, outdated, synced
from mpr.memory.store.packs import Pack, read_pack, write_pack
from mpr.memory.store.snapshot import Batch, Snapshot, now
from mpr.memory.store.versions import Version
from mpr.rule import Effect, Mark, Record, Rule, Status, StoredRule
from mpr.text import one_line

__all__ = ["RuleMemory", "Snapshot"]

MAX_NAME = 200


class RuleMemory(Store):
    """Rules with their history and evidence. Safe to share among threads and processes.

    `location` is a folder, the URL of a Chroma server, or None to keep rules in this process.
    A frozen memory must exist, is read once, and is never written to. Each decision records when
    it was made and `by` whom, which is the login name unless you give another. `max_stale` is
    for `current`, and `spool` for `note`.
    """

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

    def add(self, rule: Rule | str, *, enforce: bool = True, by: str | None = None) -> StoredRule:
        """State a rule of your own. A duplicate merges with the stored one, which becomes yours."""
        rule = curation.make_rule(text=rule) if isinstance(rule, str) else rule
        check_rule(rule)
        with self._lock:
            return self._decide([curation.added(self._read().rules, rule, enforce)], by)[0]

    def approve(
        self, id: str, *, effect: Literal["ask", "forbid"] | None = None, by: str | None = None
    ) -> StoredRule:
        """Vouch for a rule: it is enforced if it can be, and the gate leaves it alone.

        With `effect="ask"`, the calls that it would refuse wait for a person instead.
        """
        with self._lock:
            return self._decide([curation.approved(self.get(id), effect)], by)[0]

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
        """Revise a rule, which keeps its id and status. None leaves a field, and "" clears it."""
        fields = {"text": text, "when": when, "action": action, "effect": effect}
        given = {name: value for name, value in fields.items() if value is not None}
        with self._lock:
            rule = curation.edited(self.get(id), given, record)
            check_rule(rule, vocabulary)
            return self._decide([rule], by)[0]

    def mark(
        self, id: str, conversation: str, call: str, right: bool, *, by: str | None = None
    ) -> Mark:
        """Say whether a rule was right to block one call. The latest mark on a call counts."""
        if not isinstance(right, bool) or not isinstance(conversation, str) or not call:
            raise InputError("A mark needs a conversation's id, a call's id, and True or False.")
        with self._lock:
            id, at = self.get(id).id, now()
            for old in self._read().marks(id):
                # The clock of whoever marked it before may be ahead of ours.
                if (old.conversation, old.call) == (conversation, call) and old.at >= at:
                    later = datetime.fromisoformat(old.at) + timedelta(microseconds=1)
                    at = later.isoformat(timespec="microseconds")
            mark = Mark(conversation=conversation, call=call, right=right, by=who(by), at=at)
            self._append(Batch(marks=[(id, mark)]))
        return mark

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
        by: str | None = None,
    ) -> curation.Imported:
        """Add a pack's rules, all or none. They only advise, unless you ask to `enforce`."""
        pack = _checked(path, vocabulary)
        with self._lock:
            before = self._read()
            result, shared = curation.imported(before, pack.rules, pack.name, enforce)
            revisions = self._decide([*result.added, *result.enforced, *shared], by)
        stored = {rule.id: rule for rule in revisions}
        return replace(
            result,
            added=[stored[rule.id] for rule in result.added],
            enforced=[stored[rule.id] for rule in result.enforced],
            outdated=outdated(before, pack.rules, pack.name),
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
        pack = _checked(path, vocabulary)
        with self._lock:
            return self._make(synced(self._read(), pack.rules, pack.name, enforce), dry_run, by)

    def versions(self) -> list[Version]:
        """Each write that changed a rule, oldest first."""
        return versions.versions(self._log())

    def rollback(
        self, version: str, *, dry_run: bool = False, by: str | None = None
    ) -> list[Change]:
        """Make the rules what they were at a version, by new revisions. Evidence stays."""
        with self._lock:
            log = self._log()
            return self._make(versions.rolled_back(self._read(), log, version), dry_run, by)

    def _make(self, changes: list[Change], dry_run: bool, by: str | None) -> list[Change]:
        if dry_run:
            return changes
        made = self._decide([change.after for change in changes], by)
        return [Change(change.before, rule) for change, rule in zip(changes, made, strict=True)]

    def _decide(self, revisions: Sequence[StoredRule], by: str | None) -> list[StoredRule]:
        """Sign and write revisions. One that is stored already keeps its first signature."""
        signature = {"by": who(by), "at": now("seconds")}
        after = self._append(Batch([rule.model_copy(update=signature) for rule in revisions]))
        return [after.rules[rule.id] for rule in revisions]


def _checked(path: str | Path | Pack, vocabulary: Vocabulary | None) -> Pack:
    pack = path if isinstance(path, Pack) else read_pack(Path(path))
    pack.check(vocabulary)
    return pack


def who(by: str | None) -> str:
    if by is None:
        try:
            return getpass.getuser()
        except (KeyError, OSError):  # A container's user may have no name.
            return "unknown"
    if not isinstance(by, str) or not 0 < len(by.strip()) <= MAX_NAME:
        raise InputError(f"--by (by= in Python) takes a name of 1 to {MAX_NAME} characters.")
    return by.strip()
