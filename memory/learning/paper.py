"""The paper's update of the memory: reflect on a failed trajectory, and add rules in words.

Nothing of ours is in it: no hints, no check of the reflection, no conditions and no other edits.
"""

from mpr.memory.learning.distillation import MAX_EDITS
from mpr.memory.learning.reflection import (
    SENTENCE,
    Background,
    describe,
    read_reflection,
    render,
    within_context,
)
from mpr.memory.store.snapshot import Snapshot
from mpr.models.chat import Chat, ask
from mpr.models.replies import read_json
from mpr.records import Call, Edit, Episode, Json, Lesson, Message, Role
from mpr.rule import MAX_TEXT, Rule
from mpr.text import one_line

RULES_SHOWN = 20


def reflect(chat: Chat, episode: Episode) -> Lesson:
    schema = _object(cause=SENTENCE, lesson=SENTENCE)
    call = within_context(lambda steps: _ask(chat, "reflector", _account(episode, steps), schema))
    reflection, _ = read_reflection(call["reply"])
    return Lesson(
        reflection=reflection, blamed=None, ungrounded=None, edits=[], problems=[], calls=[call]
    )


def distil(chat: Chat, snapshot: Snapshot, episode: Episode) -> Lesson:
    lesson = episode["lesson"]
    assert lesson is not None
    near = [rule.text for rule, _ in snapshot.search(lesson["reflection"], RULES_SHOWN)]
    schema = _object(edits={"type": "array", "items": _object(text=SENTENCE), "maxItems": 1})

    def attempt(steps: int) -> Call:
        case = render(
            "distiller_case",
            episode=_account(episode, steps),
            reflection=lesson["reflection"],
            rules=near[:steps],
            win=None,
            goals=(),
            sample=None,
        )
        return _ask(chat, "distiller", case, schema)

    call = within_context(attempt)
    edits, problems = _read(read_json(call["reply"]))
    return {**lesson, "edits": edits, "problems": problems, "calls": [*lesson["calls"], call]}


def _read(reply: Json | None) -> tuple[list[Edit], list[str]]:
    items = reply.get("edits") if reply else None
    if not isinstance(items, list):
        return [], ['The reply is not a JSON object with a list named "edits".']
    edits, problems = [], []
    for number, item in enumerate(items[:MAX_EDITS], 1):
        text = item.get("text") if isinstance(item, dict) else item
        if isinstance(text, str) and text.strip():
            rule = Rule(text=one_line(text, MAX_TEXT))
            edits.append(Edit(op="add", id=None, rule=rule.model_dump()))
        else:
            problems.append(f"Edit {number}: It has no `text`.")
    return edits, problems


def _account(episode: Episode, steps: int) -> str:
    return describe(episode, Background(), steps, plain=True)


def _ask(chat: Chat, role: Role, case: str, schema: Json) -> Call:
    system = render(f"paper_{role}", local=chat.local)
    prompt = [Message(role="system", content=system), Message(role="user", content=case)]
    return ask(chat, role, prompt, [], schema=schema)


def _object(**fields: Json) -> Json:
    return {"type": "object", "properties": fields, "required": list(fields)}
