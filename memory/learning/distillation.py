"""Distillation: turn a grounded reflection, or a loss and a win, into a few edits of the memory."""

import json
from dataclasses import dataclass

from mpr.conversations.episodes import conversation_of
from mpr.memory.learning.backtest import CallTrail
from mpr.memory.learning.edits import MAX_EDITS, edits_schema, read_edits
from mpr.memory.learning.gate import CLOSE, opposed
from mpr.memory.learning.particulars import numbered_kinds
from mpr.memory.learning.reflection import within_context
from mpr.memory.learning.trajectory import Background, describe, render
from mpr.memory.learning.transcripts import sample_facts, steps_of
from mpr.memory.rules.facts import Trail, goal_of
from mpr.memory.rules.power import in_order
from mpr.memory.rules.vocabulary import ACTION_FACTS, CALL_FACTS, FACTS, Vocabulary
from mpr.memory.rules.words import words_of
from mpr.memory.store.snapshot import Snapshot
from mpr.models.asking import ask
from mpr.models.chat import Chat
from mpr.models.lexical import CHOOSERS
from mpr.models.replies import read_json
from mpr.records import Call, Edit, Episode, Json, Lesson, Message
from mpr.rule import StoredRule


@dataclass(frozen=True)
class Distiller:
    chat: Chat
    snapshot: Snapshot
    vocabulary: Vocabulary
    instructions: str | None = None
    """They replace our guidance. The facts and the format of a reply are still explained."""

    def distil(self, episode: Episode, background: Background) -> Lesson:
        """The episode's lesson with edits. An ungrounded reflection yields none."""
        lesson = episode["lesson"]
        assert lesson is not None
        if lesson["ungrounded"]:
            return lesson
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
            if conversation_of(episode) and problems:
                # No retry will bring this lesson back, so its words are kept as advice.
                replies = (read_json(call["reply"]) for call in (calls[-1], calls[-2]))
                readings = (self._read(reply, episode, strict=False)[0] for reply in replies)
                return next(filter(None, readings), []), problems
            return repaired or edits, problems

        edits, problems = within_context(draft)
        edits = [self._matched(edit, calls) for edit in edits]
        return {**lesson, "edits": edits, "problems": problems, "calls": calls}

    def _ask(
        self, prompt: list[Message], calls: list[Call], episode: Episode
    ) -> tuple[list[Edit], list[str]]:
        schema = edits_schema(self.vocabulary)
        calls.append(ask(self.chat, "distiller", list(prompt), calls, schema=schema))
        return self._read(read_json(calls[-1]["reply"]), episode, episode["settings"]["gate"])

    def _read(
        self, reply: Json | None, episode: Episode, strict: bool
    ) -> tuple[list[Edit], list[str]]:
        conversation = conversation_of(episode)
        scenes = CallTrail.of(conversation).scenes if conversation else ()
        kinds = () if conversation else numbered_kinds([Trail.of(episode)])
        return read_edits(reply, self.vocabulary, strict, scenes, kinds)

    def _matched(self, edit: Edit, calls: list[Call]) -> Edit:
        """New advice that is close to old advice is shown beside it: are they the same?"""
        rule = edit["rule"]
        if edit["op"] != "add" or rule is None or rule["effect"] != "advise":
            return edit
        for old, score in self.snapshot.similar(rule["text"], 10):
            if score < CLOSE or words_of(old.text) == words_of(rule["text"]):
                break
            if old.status != "retired" and not opposed(old.text, rule["text"]):
                question = Message(role="user", content=render("same", a=old.text, b=rule["text"]))
                choices = ["yes", "no"] if self.chat.local else None
                calls.append(ask(self.chat, "distiller", [question], calls, choices=choices))
                answer = words_of(calls[-1]["reply"].rpartition("</think>")[2])
                return {**edit, "id": old.id if answer[:1] == ("yes",) else None}
        return edit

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
        if conversation := conversation_of(episode):
            step = lesson.get("cited") or len(steps_of(conversation))
            sample = sample_facts(conversation, step)
            system = render(
                "distiller_calls",
                facts=CALL_FACTS,
                max_edits=MAX_EDITS,
                local=self.chat.local,
                own=self.instructions,
            )
        else:
            step = lesson["blamed"] or len(episode["steps"])
            sample = _sample(episode, step, self.vocabulary)
            system = self._for_a_game(episode, compared=win is not None)
        user = render("distiller_case", step=step, sample=sample, **case)
        return [Message(role="system", content=system), Message(role="user", content=user)]

    def _for_a_game(self, episode: Episode, compared: bool) -> str:
        facts = FACTS | {
            f"state.{key}": text for key, text in (self.vocabulary.state or {}).items()
        }
        facts |= {f"action.{key}": text for key, text in ACTION_FACTS.items()}
        forms = {name: forms[0] for name, forms in episode["start"].get("syntax", {}).items()}
        roles = self.vocabulary.actions or {}
        calls = {name: " ".join(f"{{{role}}}" for role in roles[name]) for name in roles}
        return render(
            "distiller",
            own=self.instructions,
            compared=compared,
            facts=facts,
            actions=calls | forms,
            listed="actions" in episode["start"],
            blind=episode["actor"] in CHOOSERS,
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
