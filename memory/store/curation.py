"""What people's decisions change in a memory, as pure functions: adding, editing, importing a pack,
syncing with one, and rolling back."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby

from pydantic import ValidationError

from mpr.errors import InputError
from mpr.memory.rules.cel import tokens
from mpr.memory.rules.examples import broken_examples
from mpr.memory.rules.vocabulary import check_rule
from mpr.memory.store.legacy import packs_of
from mpr.memory.store.snapshot import Revision, Snapshot, standing, version_of
from mpr.rule import SIGNATURE, Effect, Record, Rule, Status, StoredRule, digest, rule_id
from mpr.text import one_line

MIN_DIGITS = 4

_ADDED, _APPROVED = "Added by the user.", "Approved by the user."
# How the reasons begin that a program or a pack gives, and not a person who looked at one rule.
_STATEMENTS = (_ADDED, "Imported from ", "Synced with ", "Removed from ")
_STATED = (*Rule.model_fields, "source", "environment", "actor", "passage", "blocks", "allows")
_NOT_CONTENT = SIGNATURE | {"revision", "reason", "episodes", "wins", "losses", "resets"}
# Ever weaker signs that a rule in the pack is a stored rule, edited.
_LIKENESS: tuple[Callable[[StoredRule], Hashable], ...] = (
    lambda rule: plain(rule.text),
    lambda rule: rule.executable and (rule.effect, rule.action),
)


@dataclass(frozen=True)
class Change:
    """A rule's next revision, beside the one that it follows, if any."""

    before: StoredRule | None
    after: StoredRule


@dataclass(frozen=True)
class Version:
    """A write that changed rules. `by` is empty if no person signed it; `at`, if it is undated."""

    version: str
    by: str
    at: str
    revisions: list[StoredRule]


@dataclass(frozen=True)
class Imported:
    """What an import did. `kept` were in the memory already and stay as they were."""

    added: list[StoredRule]
    enforced: list[StoredRule]
    kept: list[StoredRule]
    outdated: list[StoredRule] = field(default_factory=list)
    """Stored rules that the pack has since dropped or changed. Only a sync updates them."""


def make_rule(**fields: object) -> Rule:
    """A rule from what a person typed."""
    try:
        return Rule.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"The rule's {first['loc'][0]} is not valid. {first['msg']}.") from None


def identity(rule: Rule) -> tuple[object, ...]:
    """Equal for exact duplicates: by what they do or, for advice, by what they say."""
    words = None if rule.executable else plain(rule.text)
    return rule.effect, frozenset(rule.actions), tokens(rule.when or ""), words


def full_status(rule: Rule) -> Status:
    return "enforced" if rule.executable else "advisory"


def added(rules: Mapping[str, StoredRule], rule: Rule, enforce: bool) -> StoredRule:
    """The revision that makes `rule` the user's, or the current one if it already is."""
    status = full_status(rule) if enforce else "advisory"
    mine = {"source": "user", "approved": True, "status": status, "priority": rule.priority}
    old = by_identity(rules.values()).get(identity(rule))
    if old is None:
        fields = rule.model_dump(include=set(Rule.model_fields)) | mine
        return StoredRule(id=free_id(rule, rules), reason=_ADDED, **fields)
    mine["text"] = old.text if plain(old.text) == plain(rule.text) else rule.text
    if all(getattr(old, name) == value for name, value in mine.items()):
        return old
    return old.revised(_ADDED, threads=(), **mine)


def overruled(snapshot: Snapshot, rule: Rule, enforce: bool) -> StoredRule | None:
    """The rule as a person left it, if stating `rule` again would undo what they decided."""
    if (decided := decisions(snapshot).get(identity(rule))) is None:
        return None
    wanted = added({decided.id: decided}, rule, enforce)
    if wanted is decided:
        return None
    if decided.status == "retired" or wanted.id != decided.id:
        return decided
    # The program may have changed too. What it states for the first time is not a repeat.
    history = snapshot.history(decided.id)
    new = {
        name: value
        for name in ("text", "priority", "status")
        if (value := getattr(wanted, name)) not in [getattr(each, name) for each in history]
    }
    return decided.revised(_ADDED, **new) if new else decided


def decisions(snapshot: Snapshot) -> dict[tuple[object, ...], StoredRule]:
    """The rules that a person has retired, or changed since they were stated, by each identity
    that they were stated under."""
    found = {}
    for id, rule in snapshot.rules.items():
        history = snapshot.history(id)
        personal = [n for n, each in enumerate(history) if _is_personal(each)]
        if not personal or (rule.status == "retired" and not _is_personal(rule)):
            continue
        if rule.status == "retired":
            found[identity(rule)] = rule
        stated = (old for old in history[: personal[-1]] if old.reason.startswith(_STATEMENTS))
        found |= {identity(old): rule for old in stated}
    # A rule in force that does the same takes the statement, and nothing is undone.
    for rule in snapshot.rules.values():
        if rule.active and rule.approved and found.get(key := identity(rule), rule).id != rule.id:
            del found[key]
    return found


def _is_personal(rule: StoredRule) -> bool:
    """Format 1 has no signatures. In it a person could only approve a rule or retire it."""
    unsigned = rule.approved and (rule.status == "retired" or rule.reason == _APPROVED)
    return bool(rule.by or unsigned) and not rule.reason.startswith(_STATEMENTS)


def settled(rule: StoredRule, reason: str, **fields: object) -> StoredRule:
    """The revision in which a person vouches for these fields, or the current one if it is."""
    if rule.approved and all(getattr(rule, name) == value for name, value in fields.items()):
        return rule
    return rule.revised(reason, approved=True, threads=(), **fields)


def approved(rule: StoredRule, effect: Effect | None) -> StoredRule:
    if effect not in (None, "ask", "forbid"):
        raise InputError(f"A rule is approved as `ask` or as `forbid`, not as {effect!r}.")
    if effect and rule.effect not in ("ask", "forbid"):
        raise InputError(
            f"{rule.id} has the effect `{rule.effect}`, so it names no calls to stop. "
            f"Give it some with `mpr rules edit --effect {effect} --action TOOL --when CONDITION`."
        )
    status = full_status(rule)
    return settled(rule, _APPROVED, status=status, effect=effect or rule.effect)


def edited(rule: StoredRule, given: Mapping[str, object], record: Record | None) -> StoredRule:
    stated = rule.model_dump(include=set(Rule.model_fields))
    new = make_rule(**{**stated, **given})
    if new.model_dump() == stated and record in (None, rule.record):
        return rule
    if not new.executable and (given.get("when") or given.get("action")) and "effect" not in given:
        raise InputError(f"{rule.id} only advises. With an action or a condition, give an effect.")
    fields = new.model_dump() | ({"record": record} if record else {})
    status = full_status(new) if rule.status == "enforced" else rule.status
    if rule.blocks or rule.allows:
        check_rule(new)
    after = rule.model_copy(update=fields | {"blocks": (), "allows": ()})
    # An example that the edit contradicts would fail every later test and import.
    for kind in ("blocks", "allows"):
        fields[kind] = tuple(
            each
            for each in getattr(rule, kind)
            if new.effect in ("forbid", "ask")
            and not any(broken_examples(after.model_copy(update={kind: (each,)})))
        )
    return rule.revised("Edited by the user.", status=status, threads=(), **fields)


def imported(
    snapshot: Snapshot, pack: Iterable[StoredRule], name: str, enforce: bool
) -> tuple[Imported, list[StoredRule]]:
    """What an import does, and revisions for the kept rules that two packs now share."""
    result, shared = Imported([], [], []), []
    known, taken = by_identity(snapshot.rules.values()), set(snapshot.rules)
    reason, decided = f"Imported from {name}.", decisions(snapshot)
    for rule in by_identity(pack).values():
        wanted = enforce and rule.status == "enforced"
        old = known.get(key := identity(rule))
        if key in decided and identity(decided[key]) != key:
            result.kept.append(decided[key])
            continue
        if old is None:
            status = "advisory" if rule.status == "enforced" else rule.status
            changes = {
                "id": free_id(rule, taken),
                "reason": reason,
                "status": full_status(rule) if wanted else status,
                "approved": wanted,
                "packs": (name,),
            }
            result.added.append(rule.model_copy(update=changes))
            taken.add(result.added[-1].id)
            continue
        owners = packs_of(snapshot.history(old.id))
        packs = tuple(sorted({name, *owners}))
        if wanted and not (old.approved and old.status in ("retired", full_status(old))):
            result.enforced.append(settled(old, reason, status=full_status(old), packs=packs))
            continue
        result.kept.append(old)
        if ((owners and name not in owners) or old.threads) and old.status != "retired":
            shared.append(old.revised(reason, packs=packs, threads=()))
    return result, shared


def by_identity(rules: Iterable[StoredRule]) -> dict[tuple[object, ...], StoredRule]:
    """Among duplicates, the one with the most say."""
    order = ("enforced", "advisory", "candidate", "retired")
    found: dict[tuple[object, ...], StoredRule] = {}
    for rule in sorted(rules, key=lambda rule: order.index(rule.status)):
        found.setdefault(identity(rule), rule)
    return found


def free_id(rule: Rule, taken: Container[str]) -> str:
    """A rule keeps its id when revised, so this one's may by now belong to a different rule."""
    id = rule_id(rule)
    while id in taken:
        id = "r" + digest(id)[:8]
    return id


def plain(text: str) -> str:
    return " ".join(text.casefold().split())


def synced(snapshot: Snapshot, pack: list[StoredRule], name: str, enforce: bool) -> list[Change]:
    """A pack that is enforced stays so, or an edit would silently turn a constraint into advice."""
    owners = {id: packs_of(snapshot.history(id)) for id in snapshot.rules}
    members = {id: rule for id, rule in snapshot.rules.items() if name in owners[id]}
    enforce = enforce or any(_enforced_by(name, snapshot.history(id)) for id in members)
    reason, wanted = f"Synced with {name}.", by_identity(pack)
    # An active twin that is not the pack's comes before a retired one that is.
    known = by_identity([*members.values(), *snapshot.rules.values()])
    pairs = {key: known[key] for key in wanted if key in known}
    kept = {rule.id for rule in pairs.values()}
    left = {id: rule for id, rule in members.items() if id not in kept and rule.status != "retired"}
    for likeness in _LIKENESS:
        new = [rule for key, rule in wanted.items() if key not in pairs]
        ours = _lone([rule for rule in left.values() if owners[rule.id] == (name,)], likeness)
        for sign, rule in _lone(new, likeness).items():
            if sign in ours:
                pairs[identity(rule)] = left.pop(ours[sign].id)
    changes, taken = [], set(snapshot.rules)
    for key, rule in wanted.items():
        if (old := pairs.get(key)) is None:
            taken.add(id := free_id(rule, taken))
            fields = _power(rule, None, enforce) | {"id": id, "reason": reason, "packs": (name,)}
            changes.append(Change(None, rule.model_copy(update=fields)))
        elif fields := _differences(rule, old, owners[old.id], name, enforce):
            changes.append(Change(old, old.revised(reason, **fields)))
    for id, old in left.items():
        others = tuple(each for each in owners[id] if each != name)
        fields = {"packs": others} if others else {"status": "retired", "packs": (name,)}
        changes.append(Change(old, old.revised(f"Removed from {name}.", **fields)))
    return changes


def outdated(snapshot: Snapshot, pack: list[StoredRule], name: str) -> list[StoredRule]:
    """The stored rules that the pack has dropped or reworded, and that a plain import leaves."""
    wanted, texts = by_identity(pack), {plain(rule.text) for rule in pack}

    def behind(rule: StoredRule) -> bool:
        member = name in packs_of(snapshot.history(rule.id))
        if (twin := wanted.get(identity(rule))) is None:
            return member or plain(rule.text) in texts
        return member and any(getattr(rule, each) != getattr(twin, each) for each in _STATED)

    return [rule for rule in snapshot.rules.values() if rule.status != "retired" and behind(rule)]


def _differences(
    rule: StoredRule, old: StoredRule, owners: tuple[str, ...], name: str, enforce: bool
) -> dict[str, object]:
    """What must change in a stored rule. A person's own rule never becomes the pack's to retire."""
    if not owners and old.approved and old.active:
        return {}
    fields = {each: getattr(rule, each) for each in _STATED} | _power(rule, old, enforce)
    fields["threads"] = ()
    if name in owners and all(getattr(old, each) == value for each, value in fields.items()):
        return {}
    others = () if old.status == "retired" else owners
    return fields | {"packs": tuple(sorted({name, *others}))}


def _power(rule: StoredRule, old: StoredRule | None, enforce: bool) -> dict[str, object]:
    approved = old is not None and old.approved
    if rule.status != "enforced":
        return {"status": rule.status, "approved": approved}
    if enforce or (old and approved and old.status == "enforced"):
        return {"status": full_status(rule), "approved": True}
    # What the gate gave a rule lasts for as long as the rule does the same.
    status = old.status if old and old.active and identity(old) == identity(rule) else "advisory"
    return {"status": status, "approved": approved}


def _enforced_by(name: str, history: list[StoredRule]) -> bool:
    """Whether an import or a sync is what first enforced this rule, and not its own approval."""
    first = next((rule for rule in history if rule.approved and rule.status == "enforced"), None)
    return first is not None and name in packs_of([first]) and not history[-1].resets


def _lone(
    rules: list[StoredRule], likeness: Callable[[StoredRule], Hashable]
) -> dict[Hashable, StoredRule]:
    """The rules that no other is like."""
    groups = defaultdict(list)
    for rule in rules:
        groups[likeness(rule)].append(rule)
    return {sign: group[0] for sign, group in groups.items() if sign and len(group) == 1}


def versions(snapshot: Snapshot) -> list[Version]:
    """Oldest first."""
    found = []
    for write, own in groupby(snapshot.revisions, key=lambda each: each.write):
        rules = [each.rule for each in own]
        by = next((rule.by for rule in rules if rule.by), "")
        found.append(Version(write.version, by, write.at, rules))
    return found


def rolled_back(
    now: Snapshot, version: str, seen: Callable[[str], Mapping[str, str]]
) -> list[Change]:
    """The revisions that make each rule what it was. One that came later is retired. `seen` gives
    the versions that begin with some text, each with its `rules_version`."""
    version, count = _find(now, version.strip().lower(), seen)
    history: dict[str, list[Revision]] = defaultdict(list)
    for revision in now.revisions[:count]:
        history[revision.rule.id].append(revision)
    reason, changes = f"Rolled back to {version}.", []
    for id, rule in now.rules.items():
        if id not in history:
            if rule.status != "retired":
                changes.append(Change(rule, rule.revised(reason, status="retired", approved=True)))
            continue
        old = standing(history[id]).rule
        if _content(old) != _content(rule):
            resets = rule.resets + int(rule.approved and not old.approved)
            packs = packs_of([each.rule for each in history[id]])
            fields = _content(old) | {"packs": packs, "resets": resets}
            changes.append(Change(rule, rule.revised(reason, **fields)))
    return changes


def _content(rule: StoredRule) -> dict[str, object]:
    return {name: value for name, value in rule if name not in _NOT_CONTENT}


def _find(now: Snapshot, start: str, seen: Callable[[str], Mapping[str, str]]) -> tuple[str, int]:
    """The version that starts so, and how many revisions it had."""
    if len(start) < MIN_DIGITS:
        raise InputError(f"Give at least {MIN_DIGITS} characters of one of `mpr rules versions`.")
    counts, total, count = {version_of(0): 0}, 0, 0
    for write, own in groupby(now.revisions, key=lambda each: each.write):
        hashes = [each.hash for each in own]
        total, count = total + sum(hashes), count + len(hashes)
        counts[write.version] = counts[version_of(total)] = count
    if start.isascii() and start.isalnum():
        counts |= {name: counts[rules] for name, rules in seen(start).items() if rules in counts}
    found = {count: name for name, count in counts.items() if name.startswith(start)}
    shown = repr(one_line(start, 40))
    if not found:
        raise InputError(f"This memory never had the version {shown}. See `mpr rules versions`.")
    if len(found) > 1:
        raise InputError(f"{len(found)} versions start with {shown}. Give more of the version.")
    [(count, name)] = found.items()
    return name, count
