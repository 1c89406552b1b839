"""Reading a distiller's reply as edits."""

from collections.abc import Collection, Sequence
from typing import Any

from pydantic import ValidationError

from mpr.errors import InputError
from mpr.memory.learning.particulars import too_particular
from mpr.memory.rules.cel import Unknown
from mpr.memory.rules.conditions import outcome
from mpr.memory.rules.scene import Scene
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.records import Edit, Json
from mpr.rule import Rule
from mpr.text import one_line

MAX_EDITS = 20


def read_edits(
    reply: Json | None,
    vocabulary: Vocabulary,
    strict: bool = True,
    scenes: Sequence[Scene] = (),
    kinds: Collection[str] = (),
) -> tuple[list[Edit], list[str]]:
    """The usable edits, and what is wrong with the others, in words that allow a repair.

    Unless `strict`, a rule whose condition is broken is kept as advice. `scenes` are calls that
    the rules must be able to run on, and `kinds` are those of a game's numbered things.
    """
    items = reply.get("edits") if reply else None
    if not isinstance(items, list):
        return [], ['The reply is not a JSON object with a list named "edits".']
    edits, problems = [], []
    for number, item in enumerate(items[:MAX_EDITS], 1):
        try:
            edit = _edit(item, vocabulary, strict, scenes)
            if strict and edit["rule"] and (why := too_particular(Rule(**edit["rule"]), kinds)):
                raise InputError(why)
            edits.append(edit)
        except InputError as error:
            problems.append(one_line(f"Edit {number}: {error}", 600))
    return edits, problems


def edits_schema(vocabulary: Vocabulary) -> Json:
    """For a model too small to keep to the format unless its decoding is constrained."""
    fields = {
        "op": {"const": "add"},
        "text": {"type": "string", "minLength": 15, "maxLength": 140},
        "effect": {"enum": ["advise", "forbid", *["prefer"] * (vocabulary.tools is None)]},
        "action": {"enum": [*(vocabulary.actions or ()), None]},
        "when": {"type": ["string", "null"], "maxLength": 80},
    }
    edit = {"type": "object", "properties": fields, "required": list(fields)}
    edits = {"type": "array", "items": edit, "maxItems": 1}
    return {"type": "object", "properties": {"edits": edits}, "required": ["edits"]}


def _edit(item: Any, vocabulary: Vocabulary, strict: bool, scenes: Sequence[Scene]) -> Edit:
    if not isinstance(item, dict):
        raise InputError("It is not a JSON object.")
    op, id_ = item.get("op", "add"), item.get("id")
    if op not in ("add", "revise", "retire"):
        raise InputError("`op` must be add, revise or retire.")
    if op != "add" and not isinstance(id_, str):
        raise InputError(f"`{op}` needs the `id` of an existing rule.")
    rule = None if op == "retire" else _rule(item, vocabulary, strict, scenes).model_dump()
    return Edit(op=op, id=None if op == "add" else one_line(str(id_), 40), rule=rule)


def _rule(item: Json, vocabulary: Vocabulary, strict: bool, scenes: Sequence[Scene]) -> Rule:
    try:
        given = {name: item[name] for name in Rule.model_fields if item.get(name) is not None}
        rule = Rule.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"`{first['loc'][0]}`: {first['msg']}.") from error
    # Tools are not listed for a choice, so there a `prefer` can only advise.
    if not rule.executable or (rule.effect == "prefer" and vocabulary.tools is not None):
        return Rule(text=rule.text)
    try:
        check_rule(rule, vocabulary)
        _check_runs(rule, scenes)
    except InputError:
        if strict:
            raise
        return Rule(text=rule.text)
    return rule


def _check_runs(rule: Rule, scenes: Sequence[Scene]) -> None:
    """A record that was never looked up is a finding. A field that no record has is a mistake."""
    results = [outcome(rule, scene) for scene in scenes if rule.action in (None, scene.name)]
    unknown = [each for each in results if isinstance(each, Unknown)]
    unread = any((each.missing or "").split(".")[:-1] == ["action", "about"] for each in unknown)
    if unknown and len(unknown) == len(results) and not unread:
        raise InputError(f"It cannot be evaluated on this conversation. {unknown[0].reason}")
