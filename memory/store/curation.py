"""What a person's additions and imports change in a memory, as pure functions."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import ValidationError

from mpr.errors import InputError
from mpr.memory.rules.cel import tokens
from mpr.memory.store.snapshot import Snapshot
from mpr.rule import Effect, Record, Rule, Status, StoredRule, digest, rule_id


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
    return rule.effect, rule.action, tokens(rule.when or ""), words


def packs_of(history: Sequence[StoredRule]) -> tuple[str, ...]:
    """The packs that a rule belongs to. Format 1 names one only in the reason for a revision."""
    for rule in reversed(history):
        if rule.packs:
            return rule.packs
        if not rule.by and (found := re.fullmatch(r"Imported from (.+)\.", rule.reason)):
            return (found[1],)
    return ()


def full_status(rule: Rule) -> Status:
    return "enforced" if rule.executable else "advisory"


def added(rules: Mapping[str, StoredRule], rule: Rule, enforce: bool) -> StoredRule:
    """The revision that makes `rule` the user's, or the current one if it already is."""
    status = full_status(rule) if enforce else "advisory"
    mine = {"source": "user", "approved": True, "status": status, "priority": rule.priority}
    old = by_identity(rules.values()).get(identity(rule))
    if old is None:
        fields = rule.model_dump(include=set(Rule.model_fields)) | mine
        return StoredRule(id=free_id(rule, rules), reason="Added by the user.", **fields)
    mine["text"] = old.text if plain(old.text) == plain(rule.text) else rule.text
    if all(getattr(old, name) == value for name, value in mine.items()):
        return old
    return old.revised("Added by the user.", **mine)


def settled(rule: StoredRule, reason: str, **fields: object) -> StoredRule:
    """The revision in which a person vouches for these fields, or the current one if it is."""
    if rule.approved and all(getattr(rule, name) == value for name, value in fields.items()):
        return rule
    return rule.revised(reason, approved=True, **fields)


def approved(rule: StoredRule, effect: Effect | None) -> StoredRule:
    if effect not in (None, "ask", "forbid"):
        raise InputError(f"A rule is approved as `ask` or as `forbid`, not as {effect!r}.")
    if effect and rule.effect not in ("ask", "forbid"):
        raise InputError(
            f"{rule.id} has the effect `{rule.effect}`, so it names no calls to stop. "
            f"Give it some with `mpr rules edit --effect {effect} --action TOOL --when CONDITION`."
        )
    status = full_status(rule)
    return settled(rule, "Approved by the user.", status=status, effect=effect or rule.effect)


def edited(rule: StoredRule, given: Mapping[str, object], record: Record | None) -> StoredRule:
    stated = rule.model_dump(include=set(Rule.model_fields))
    new = make_rule(**{**stated, **given})
    if new.model_dump() == stated and record in (None, rule.record):
        return rule
    if not new.executable and (given.get("when") or given.get("action")) and "effect" not in given:
        raise InputError(f"{rule.id} only advises. With an action or a condition, give an effect.")
    fields = new.model_dump() | ({"record": record} if record else {})
    status = full_status(new) if rule.status == "enforced" else rule.status
    return rule.revised("Edited by the user.", status=status, **fields)


def imported(
    snapshot: Snapshot, pack: Iterable[StoredRule], name: str, enforce: bool
) -> tuple[Imported, list[StoredRule]]:
    """What an import does, and revisions for the kept rules that two packs now share."""
    result, shared = Imported([], [], []), []
    known, taken = by_identity(snapshot.rules.values()), set(snapshot.rules)
    reason = f"Imported from {name}."
    for rule in by_identity(pack).values():
        wanted = enforce and rule.status == "enforced"
        old = known.get(identity(rule))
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
        if owners and name not in owners and old.status != "retired":
            shared.append(old.revised(reason, packs=packs))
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
