"""One step: what the agent saw, what it recalled, what it proposed and what the guard did."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from mpr.debugger.lines import (
    Line,
    Section,
    Tone,
    count,
    filled,
    folded,
    line,
    logic,
    section,
    spent,
    stand_in,
)
from mpr.errors import InputError
from mpr.memory.rules.facts import Situation
from mpr.records import Call, Json, Message, Recall, Shown, Step, Try, add_usage
from mpr.rule import Rule

MAX_LISTED = 40
LAYERS = {
    "reply": "no action could be read from the reply",
    "environment": "the environment does not offer it",
    "constraint": "a user's constraint",
    "rule": "a learned rule",
}
CHOSEN_BY = {
    "forced": "the guard left no other action, so the actor was not asked",
    "fallback": "the fallback, after every proposal was rejected",
    "user": "you",
}


@dataclass(frozen=True)
class StepView:
    situation: Situation
    rules: Mapping[str, Shown]
    """Worded as they were then."""
    recall: Recall | None
    tries: Sequence[Try]
    step: Step | None = None
    """None until an action is executed."""
    routine: Collection[str] = ()
    """Rules that fire so often in this episode that one more firing is no news."""
    cause: str | None = None
    """The rule that an experiment blames for the loss."""

    def sections(self) -> list[Section]:
        return filled(
            section("Saw", self._saw()),
            section("Did", self._did()),
            section("Result", self._result()),
            section("Guard", self._guard()),
            section("Recall", self._recall()),
        )

    def rule_lines(self, label: str, id_: str, tone: Tone = "", note: str = "") -> Iterator[Line]:
        rule = self.rules.get(id_)
        yield line(label, f"{note}{id_}  {rule['text'] if rule else ''}", tone, id_)

    def explained(self, label: str, id_: str, tone: Tone, note: str = "") -> Iterator[Line]:
        """A rule that matched here, with one action that it matched and the values it read."""
        yield from self._stated(label, id_, tone)
        if found := self._witness(id_):
            yield line("", f"matched: {found[0]}", "dim")
            yield from fact_lines(found[1])
        if note:
            yield line("", note, "dim")

    def blocker(self, action: str) -> str | None:
        """The rule that took an offered action out of the choice, if one did."""
        allowed = self.step and self.step["allowed"]
        if self.step is None or allowed is None or action in allowed:
            return None
        from mpr.memory.rules.conditions import applies

        # They are recorded in the order in which they acted, and a `prefer` acts last.
        for id_ in self.step["fired"]:
            if shown := self.rules.get(id_):
                with suppress(InputError):
                    prefers = shown["effect"] == "prefer"
                    if prefers or applies(_runnable(shown), self.situation, action):
                        return id_
        return None

    def _stated(self, label: str, id_: str, tone: Tone) -> Iterator[Line]:
        yield from self.rule_lines(label, id_, tone)
        if rule := self.rules.get(id_):
            yield line("", logic(rule["effect"], rule["action"], rule["when"]), "code")

    def _saw(self) -> Iterator[Line]:
        seen = self.situation.seen
        yield line("observation", seen["text"].strip())
        if known := {key: value for key, value in seen.get("state", {}).items() if value}:
            yield line("state", ", ".join(_pairs(known)), "dim")

    def _did(self) -> Iterator[Line]:
        step = self.step
        for each in self.tries:
            if each["thought"]:
                yield line("thought", each["thought"])
            if each["rejection"]:
                yield line("proposed", f"{each['action'] or '(no action)'}  (rejected)", "bad")
            elif not step or each["action"] != step["action"]:
                yield line("proposed", each["action"] or "(no action)", "strong")
        if step:
            yield line("executed", step["action"], "strong")
            if step["by"] in CHOSEN_BY:
                yield line("chosen by", CHOSEN_BY[step["by"]], "dim")
        if calls := [call for each in self.tries for call in each["calls"]]:
            yield line("model", _cost(calls), "dim")

    def _result(self) -> Iterator[Line]:
        if self.step is None:
            return
        result = self.step["result"]
        yield line("observation", result["text"].strip())
        if had_no_effect(self.step):
            yield line("", "The action had no effect.", "warn")
        if result.get("won"):
            yield line("", "The task is won.", "good")

    def _guard(self) -> Iterator[Line]:
        told: set[str] = set()
        for each in self.tries:
            if rejection := each["rejection"]:
                layer = rejection["layer"]
                yield line("rejected", each["action"] or "(no action)", "bad")
                yield line("layer", f"{layer}: {LAYERS.get(layer, rejection['reason'])}")
                if rejection["rule"] in self.rules:
                    told.add(str(rejection["rule"]))
                    yield from self._stated("rule", str(rejection["rule"]), "")
                elif rejection["rule"]:
                    yield line("rule", f"{rejection['rule']}  {rejection['reason']}")
                yield from fact_lines(rejection["facts"])
        step, offered = self.step, self.situation.offered
        if step:
            yield from self._acting(step, told)
        if step and step["allowed"] is not None:
            left = f"{len(step['allowed'])} of {len(offered or ())}"
            yield line("allowed", f"{left}: {listing(step['allowed'])}", "dim")
        elif offered is not None:
            yield line("offered", f"{len(offered)}: {listing(offered)}", "dim")

    def _acting(self, step: Step, told: set[str]) -> Iterator[Line]:
        # A `prefer` acts last and says the most about the choice, so it is shown first.
        fired = [id_ for id_ in reversed(step["fired"]) if id_ not in told]
        routine = [id_ for id_ in fired if id_ in self.routine]
        for id_ in sorted(fired, key=lambda id_: (id_ != self.cause, id_ in routine)):
            lines = self.explained("fired", id_, "warn")
            yield from folded(lines) if id_ in routine else lines
        if routine:
            names = dict.fromkeys(self.rules[id_]["action"] or "any action" for id_ in routine)
            about = f"{count(len(routine), 'routine rule')} fired, on {', '.join(names)}"
            yield stand_in("folded", about)
        for id_ in step["yielded"]:
            note = "Your choice came first." if step["by"] == "user" else "It left no action."
            yield from self.explained("overridden", id_, "warn", note)
        for id_ in step["shadow"]:
            yield from self.explained("advised", id_, "", "Enforced, it would have blocked this.")

    def _recall(self) -> Iterator[Line]:
        if self.recall is None:
            return
        yield line("query", self.recall["query"], "dim")
        for hit in self.recall["injected"]:
            yield from self.rule_lines("injected", hit["id"], "good", f"{hit['score']:.2f}  ")
        if not self.recall["injected"]:
            yield line("injected", "nothing new", "dim")
        for hit in self.recall["missed"]:
            yield from self.rule_lines("near miss", hit["id"], "dim", f"{hit['score']:.2f}  ")

    def _witness(self, id_: str) -> tuple[str, Json] | None:
        """Narrowing records no facts, but they follow from the recorded observations."""
        shown = self.rules.get(id_)
        if shown is None or shown["when"] is None:
            return None
        # CEL takes a third of the time to open a run, if it is imported up front.
        from mpr.memory.rules.cel import condition
        from mpr.memory.rules.conditions import applies, matching

        rule, situation = _runnable(shown), self.situation
        taken = [self.step["action"]] if self.step else []
        try:
            matches = [action for action in taken if applies(rule, situation, action)]
            for action in matches or matching(rule, situation):
                return action, condition(shown["when"]).values(situation.candidate(action).facts)
        except InputError:
            pass  # Another release may have accepted a condition that this one does not.
        return None


def had_no_effect(step: Step) -> bool:
    """The middleware marks a turn's closing reply so, but that is no trouble."""
    return step["result"].get("no_effect", False) and step["action"] != "(reply)"


def exchange(call: Call, prompt: Sequence[Message]) -> Section:
    """The exact prompt of a call, and its raw reply."""
    lines = [line(message["role"], message["content"]) for message in prompt]
    return section(
        f"{call['role'].capitalize()}: {call['model']}",
        [*lines, line("raw reply", call["reply"], "strong"), line("model", _cost([call]), "dim")],
    )


def listing(actions: Sequence[str]) -> str:
    more = f" · and {len(actions) - MAX_LISTED} more" if len(actions) > MAX_LISTED else ""
    return " · ".join(actions[:MAX_LISTED]) + more


def _runnable(shown: Shown) -> Rule:
    return Rule.model_construct(text="", action=shown["action"], when=shown["when"])


def _cost(calls: Sequence[Call]) -> str:
    usage = add_usage(*(call["usage"] for call in calls))
    if not usage["calls"] and all(call["cached"] for call in calls):
        return f"{count(len(calls), 'call')}, answered earlier at no new cost"
    return f"{spent(usage)}, {sum(call['seconds'] for call in calls):.2f} s"


def _pairs(values: Json) -> Iterable[str]:
    return (f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


def fact_lines(facts: Json) -> Iterator[Line]:
    """A whole record is left out where the fields that were read from it are shown."""
    shown = {k: v for k, v in facts.items() if not any(o.startswith(f"{k}.") for o in facts)}
    for index, pair in enumerate(_pairs(shown)):
        yield line("" if index else "because", pair, "code")
