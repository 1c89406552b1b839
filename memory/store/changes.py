"""Making a pack's rules in a memory match the pack, as pure functions."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from mpr.memory.store.curation import by_identity, free_id, full_status, identity, packs_of, plain
from mpr.memory.store.snapshot import Snapshot
from mpr.rule import Rule, StoredRule

_STATED = (*Rule.model_fields, "source", "environment", "actor", "blocks", "allows")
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
