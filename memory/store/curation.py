"""What a person's additions and imports change in a memory, as pure functions."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from pydantic import ValidationError

from mpr.errors import InputError
from mpr.rule import Rule, Status, StoredRule, digest, rule_id

_CEL_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|//.*|\w+|\S""")


@dataclass(frozen=True)
class Imported:
    """What an import did. `kept` were in the memory already and stay as they were."""

    added: list[StoredRule]
    enforced: list[StoredRule]
    kept: list[StoredRule]


def make_rule(**fields: object) -> Rule:
    """A rule from what a person typed."""
    try:
        return Rule.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"The rule's {first['loc'][0]} is not valid. {first['msg']}.") from None


def identity(rule: Rule) -> tuple[object, ...]:
    """Equal for exact duplicates: by what they do or, for advice, by what they say."""
    words = None if rule.executable else _plain(rule.text)
    return rule.effect, rule.action, tuple(_CEL_TOKEN.findall(rule.when or "")), words


def full_status(rule: Rule) -> Status:
    return "enforced" if rule.executable else "advisory"


def added(rules: Mapping[str, StoredRule], rule: Rule, enforce: bool) -> StoredRule:
    """The revision that makes `rule` the user's, or the current one if it already is."""
    status = full_status(rule) if enforce else "advisory"
    mine = {"source": "user", "approved": True, "status": status, "priority": rule.priority}
    old = _by_identity(rules.values()).get(identity(rule))
    if old is None:
        fields = rule.model_dump(include=set(Rule.model_fields)) | mine
        return StoredRule(id=_free_id(rule, rules), reason="Added by the user.", **fields)
    mine["text"] = old.text if _plain(old.text) == _plain(rule.text) else rule.text
    if all(getattr(old, name) == value for name, value in mine.items()):
        return old
    return old.revised("Added by the user.", **mine)


def imported(
    rules: Mapping[str, StoredRule], pack: Iterable[StoredRule], name: str, enforce: bool
) -> Imported:
    result = Imported([], [], [])
    known, taken = _by_identity(rules.values()), set(rules)
    reason = f"Imported from {name}."
    for rule in _by_identity(pack).values():
        wanted = enforce and rule.status == "enforced"
        old = known.get(identity(rule))
        if old is None:
            status = "advisory" if rule.status == "enforced" else rule.status
            changes = {
                "id": _free_id(rule, taken),
                "reason": reason,
                "status": full_status(rule) if wanted else status,
                "approved": wanted,
            }
            result.added.append(rule.model_copy(update=changes))
            taken.add(result.added[-1].id)
        elif wanted and not (old.approved and old.status in ("retired", full_status(old))):
            result.enforced.append(old.revised(reason, status=full_status(old), approved=True))
        else:
            result.kept.append(old)
    return result


def _by_identity(rules: Iterable[StoredRule]) -> dict[tuple[object, ...], StoredRule]:
    """Among duplicates, the one with the most say."""
    order = ("enforced", "advisory", "candidate", "retired")
    found: dict[tuple[object, ...], StoredRule] = {}
    for rule in sorted(rules, key=lambda rule: order.index(rule.status)):
        found.setdefault(identity(rule), rule)
    return found


def _free_id(rule: Rule, taken: Container[str]) -> str:
    """A rule keeps its id when revised, so this one's may by now belong to a different rule."""
    id = rule_id(rule)
    while id in taken:
        id = "r" + digest(id)[:8]
    return id


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
