"""Reading a distiller's reply as edits."""

from typing import Any

from pydantic import ValidationError

from mpr.errors import InputError
from mpr.memory.rules.conditions import check_rule
from mpr.memory.rules.facts import Vocabulary
from mpr.records import Edit, Json
from mpr.rule import Rule
from mpr.text import one_line

MAX_EDITS = 20


def read_edits(
    reply: Json | None, vocabulary: Vocabulary, strict: bool = True
) -> tuple[list[Edit], list[str]]:
    """The usable edits, and what is wrong with the others, in words that allow a repair.

    Unless `strict`, a rule whose condition is broken is kept as advice.
    """
    items = reply.get("edits") if reply else None
    if not isinstance(items, list):
        return [], ['The reply is not a JSON object with a list named "edits".']
    edits, problems = [], []
    for number, item in enumerate(items[:MAX_EDITS], 1):
        try:
            edits.append(_edit(item, vocabulary, strict))
        except InputError as error:
            problems.append(one_line(f"Edit {number}: {error}", 600))
    return edits, problems


def edits_schema(vocabulary: Vocabulary) -> Json:
    """For a model too small to keep to the format unless its decoding is constrained."""
    fields = {
        "op": {"const": "add"},
        "text": {"type": "string", "minLength": 15, "maxLength": 140},
        "effect": {"enum": ["advise", "forbid", "prefer"]},
        "action": {"enum": [*(vocabulary.actions or ()), None]},
        "when": {"type": ["string", "null"], "maxLength": 80},
    }
    edit = {"type": "object", "properties": fields, "required": list(fields)}
    edits = {"type": "array", "items": edit, "maxItems": 1}
    return {"type": "object", "properties": {"edits": edits}, "required": ["edits"]}


def _edit(item: Any, vocabulary: Vocabulary, strict: bool) -> Edit:
    if not isinstance(item, dict):
        raise InputError("It is not a JSON object.")
    op, id_ = item.get("op", "add"), item.get("id")
    if op not in ("add", "revise", "retire"):
        raise InputError("`op` must be add, revise or retire.")
    if op != "add" and not isinstance(id_, str):
        raise InputError(f"`{op}` needs the `id` of an existing rule.")
    rule = None if op == "retire" else _rule(item, vocabulary, strict).model_dump()
    return Edit(op=op, id=None if op == "add" else one_line(str(id_), 40), rule=rule)


def _rule(item: Json, vocabulary: Vocabulary, strict: bool) -> Rule:
    try:
        given = {name: item[name] for name in Rule.model_fields if item.get(name) is not None}
        rule = Rule.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"`{first['loc'][0]}`: {first['msg']}.") from error
    if not rule.executable:
        return Rule(text=rule.text)
    try:
        check_rule(rule, vocabulary)
    except InputError:
        if strict:
            raise
        return Rule(text=rule.text)
    return rule
