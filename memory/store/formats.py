"""How a write is stored, and which releases can read it."""

import json
from collections.abc import Iterable
from itertools import pairwise

from mpr.errors import InputError
from mpr.memory.rules.cel import tokens
from mpr.memory.store.snapshot import Batch
from mpr.rule import ANNOTATIONS, Evidence, Mark, Plan, StoredRule

FORMAT = 2

_NEW_FACTS = {"said", "replies", "now", "context"}
_NEW_MEMBERS = {"about", "sources", "result"}
_OLD_FUNCTIONS = {"has", "size", "contains", "startsWith", "endsWith", "matches", "int", "double",
                  "string", "exists", "exists_one", "all", "filter", "in"}  # fmt: skip


def format_for(rules: Iterable[StoredRule]) -> int:
    """The oldest format whose readers would enforce these rules as we do, and keep them whole."""
    return 2 if any(map(_needs_format_2, rules)) else 1


def check_format(found: object, location: str) -> int:
    if not isinstance(found, int):
        raise InputError(f"The memory {location} has no format version. Restore it from a copy.")
    if found > FORMAT:
        raise InputError(
            f"The memory {location} has format {found}, and this release reads up to {FORMAT}. "
            "Upgrade meta-policy-reflexion."
        )
    return found


def encode(batch: Batch) -> str:
    """Readers of format 1 refuse a rule with an unknown field, but skip a record's other keys."""
    dumps = [rule.model_dump(mode="json", exclude={"wins", "losses"}) for rule in batch.revisions]
    annotations = [{name: d.pop(name) for name in sorted(ANNOTATIONS & d.keys())} for d in dumps]
    record = {
        "format": format_for(batch.revisions),
        "revisions": dumps,
        "annotations": annotations,
        "evidence": [[id, each.model_dump()] for id, each in batch.evidence],
        "marks": [[id, each.model_dump()] for id, each in batch.marks],
    }
    if batch.plans:
        record["plans"] = [plan.model_dump() for plan in batch.plans]
    return json.dumps(record, separators=(",", ":"))


def decode(text: str | bytes, location: str, at: str = "") -> Batch | None:
    """None if the record is damaged."""
    try:
        record = json.loads(text)
        check_format(record.get("format", 1), location)
        rules = record["revisions"]
        annotated = zip(rules, record.get("annotations", [{}] * len(rules)), strict=True)
        return Batch(
            [StoredRule.model_validate(rule | more) for rule, more in annotated],
            [(id, Evidence.model_validate(each)) for id, each in record["evidence"]],
            [(id, Mark.model_validate(each)) for id, each in record.get("marks", ())],
            at,
            [Plan.model_validate(each) for each in record.get("plans", ())],
        )
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _needs_format_2(rule: StoredRule) -> bool:
    if rule.effect == "ask" or rule.blocks or rule.allows or rule.resets:
        return True
    if rule.source == "built-in":
        return True
    return any(
        name in (_NEW_MEMBERS if before == "." else _NEW_FACTS)
        or (name == "(" and before.isidentifier() and before not in _OLD_FUNCTIONS)
        for before, name in pairwise(["", *tokens(rule.when or "")])
    )
