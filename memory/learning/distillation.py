"""Distillation: turn a grounded reflection, or a loss and a win, into a few edits of the memory."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from mpr.conversations.episodes import conversation_of
from mpr.errors import InputError
from mpr.memory.learning.calls.distil import distil as distil_calls
from mpr.memory.learning.calls.distil import with_twin
from mpr.memory.learning.particulars import numbered_kinds, too_particular
from mpr.memory.learning.reflection import Background, describe, render, within_context
from mpr.memory.rules.game_facts import Trail, goal_of
from mpr.memory.rules.power import in_order
from mpr.memory.rules.vocabulary import ACTION_FACTS, FACTS, Vocabulary, check_rule
from mpr.memory.store.snapshot import Snapshot
from mpr.models.chat import Chat, ask
from mpr.models.replies import read_json
from mpr.models.spec import MODEL_FREE
from mpr.records import Call, Edit, Episode, Json, Lesson, Message
from mpr.rule import Rule, StoredRule
from mpr.text import one_line


@dataclass(frozen=True)
class Distiller:
    chat: Chat
    snapshot: Snapshot
    vocabulary: Vocabulary

    def distil(self, episode: Episode, background: Background) -> Lesson:
        """The episode's lesson with edits. An ungrounded reflection yields none."""
        lesson = episode["lesson"]
        assert lesson is not None
        if lesson["ungrounded"]:
            return lesson
        if conversation := conversation_of(episode):
            return distil_calls(self.chat, conversation, lesson, self.snapshot)
        return self._with_edits(lesson, episode, background, None)

    def compare(self, loss: Episode, win: Episode, background: Background) -> Lesson:
        """The win's lesson: what it did that an earlier attempt at its task did not."""
        earlier = loss["lesson"]
        sound = earlier if earlier and not earlier["ungrounded"] else None
        lesson = comparison(loss)
        given = lesson | {
            "reflection": sound["reflection"] if sound else "",
            "blamed": sound["blamed"] if sound else None,
        }
        edited = self._with_edits(given, loss, background, win)
        return edited | {"reflection": lesson["reflection"], "blamed": None}

    def _with_edits(
        self, lesson: Lesson, episode: Episode, background: Background, win: Episode | None
    ) -> Lesson:
        calls = list(lesson["calls"])

        def draft(steps: int) -> tuple[list[Edit], list[str]]:
            prompt = self._prompt(episode, lesson, background, steps, win)
            edits, problems = self._ask(prompt, calls, episode)
            if not problems:
                return edits, problems
            prompt.append(Message(role="assistant", content=calls[-1]["reply"][:8000]))
            prompt.append(Message(role="user", content=render("repair", problems=problems)))
            repaired, problems = self._ask(prompt, calls, episode)
            return repaired or edits, problems

        edits, problems = within_context(draft)
        edits = [with_twin(self.chat, self.snapshot, edit, calls) for edit in edits]
        return {**lesson, "edits": edits, "problems": problems, "calls": calls}

    def _ask(
        self, prompt: list[Message], calls: list[Call], episode: Episode
    ) -> tuple[list[Edit], list[str]]:
        schema = edits_schema(self.vocabulary)
        calls.append(ask(self.chat, "distiller", list(prompt), calls, schema=schema))
        kinds, strict = numbered_kinds([Trail.of(episode)]), episode["settings"]["gate"]
        return read_edits(read_json(calls[-1]["reply"]), self.vocabulary, strict, kinds)

    def _prompt(
        self,
        episode: Episode,
        lesson: Lesson,
        background: Background,
        steps: int,
        win: Episode | None,
    ) -> list[Message]:
        rules = [_line(rule) for rule in self._related(episode, lesson, steps)]
        case = {"episode": describe(episode, background, steps), "rules": rules}
        case |= {"goals": background.get("goals", []), "reflection": lesson["reflection"]}
        case["win"] = describe(win, Background(), steps) if win else ""
        step = lesson["blamed"] or len(episode["steps"])
        sample = _sample(episode, step, self.vocabulary)
        system = self._instructions(episode, compared=win is not None)
        user = render("distiller_case", step=step, sample=sample, **case)
        return [Message(role="system", content=system), Message(role="user", content=user)]

    def _instructions(self, episode: Episode, compared: bool) -> str:
        facts = FACTS | {
            f"state.{key}": text for key, text in (self.vocabulary.state or {}).items()
        }
        facts |= {f"action.{key}": text for key, text in ACTION_FACTS.items()}
        forms = {name: forms[0] for name, forms in episode["start"].get("syntax", {}).items()}
        roles = self.vocabulary.actions or {}
        calls = {name: " ".join(f"{{{role}}}" for role in roles[name]) for name in roles}
        return render(
            "distiller",
            compared=compared,
            facts=facts,
            actions=calls | forms,
            listed="actions" in episode["start"],
            blind=episode["actor"] in MODEL_FREE,
            max_steps=episode["settings"]["max_steps"],
            max_edits=MAX_EDITS,
            local=self.chat.local,
        )

    def _related(self, episode: Episode, lesson: Lesson, limit: int) -> list[StoredRule]:
        """Rules that acted in the episode, the nearest in meaning, then the other executable."""
        rules = self.snapshot.rules
        acted = [rules[id_] for step in episode["steps"] for id_ in step["fired"] if id_ in rules]
        about = lesson["reflection"] or goal_of(episode["start"])
        near = [rule for rule, _ in self.snapshot.similar(about, 5)]
        others = [rule for rule in self.snapshot.executable if not rule.from_miner]
        unique = {rule.id: rule for rule in (*acted, *near, *others)}
        return in_order(list(unique.values())[: 8 if self.chat.local else limit])


def comparison(loss: Episode) -> Lesson:
    """The lesson of the win that followed this loss, as yet with no edits."""
    return Lesson(
        reflection=f"This win was compared with the loss {loss['id']}.",
        blamed=None,
        against=loss["id"],
        ungrounded=None,
        edits=[],
        problems=[],
        calls=[],
    )


def _sample(episode: Episode, step: int, vocabulary: Vocabulary) -> str:
    """The values of the facts at one step: one example says more than their descriptions."""
    moments = Trail.of(episode).moments
    if not 1 <= step <= len(moments):
        return ""
    moment = moments[step - 1]
    facts = dict(moment.situation.facts)
    if known := vocabulary.state:  # A rule that read any other key would be refused.
        facts["state"] = {key: value for key, value in facts["state"].items() if key in known}
    brief = {name: facts[name] for name in ("words", "last", "offered", "state") if facts[name]}
    return json.dumps({"action": moment.situation.about(moment.action)} | brief, ensure_ascii=False)


def _line(rule: StoredRule) -> str:
    fields = rule.model_dump(include={"text", "effect", "action", "when", "priority"})
    standing = f"{rule.status}: {rule.reason}" if rule.status != "enforced" else rule.status
    return json.dumps({"id": rule.id, **fields, "standing": standing}, ensure_ascii=False)


MAX_EDITS = 20


def read_edits(
    reply: Json | None,
    vocabulary: Vocabulary,
    strict: bool = True,
    kinds: Collection[str] = (),
) -> tuple[list[Edit], list[str]]:
    """The usable edits, and what is wrong with the others, in words that allow a repair.

    Unless `strict`, a rule whose condition is broken is kept as advice. `kinds` are those of
    the game's numbered things.
    """
    items = reply.get("edits") if reply else None
    if not isinstance(items, list):
        return [], ['The reply is not a JSON object with a list named "edits".']
    edits, problems = [], []
    for number, item in enumerate(items[:MAX_EDITS], 1):
        try:
            edit = _edit(item, vocabulary, strict)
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
    # Tools are not listed for a choice, so there a `prefer` can only advise.
    if not rule.executable or (rule.effect == "prefer" and vocabulary.tools is not None):
        return Rule(text=rule.text)
    try:
        check_rule(rule, vocabulary)
    except InputError:
        if strict:
            raise
        return Rule(text=rule.text)
    return rule
