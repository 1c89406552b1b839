"""One step of a game: what the agent saw, recalled and proposed, and what the guard did."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mpr.debugger.views import (
    Line,
    Section,
    Tone,
    count,
    fact_lines,
    filled,
    folded,
    line,
    logic,
    pairs,
    section,
    sections_text,
    stand_in,
)
from mpr.errors import InputError
from mpr.memory.rules.game_facts import Situation
from mpr.records import Call, Json, Message, Recall, Shown, Step, Try, Usage, add_usage, prompts_of
from mpr.rule import Rule, shown
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.runs.live import Pause, UserChoice

MAX_LISTED = 40
KEYS = "Enter runs it. Or type another action, p for the prompt, c to play on, q to stop."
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
            if worded := self.rules.get(id_):
                with suppress(InputError):
                    prefers = worded["effect"] == "prefer"
                    if prefers or applies(_runnable(worded), self.situation, action):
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
            yield line("state", ", ".join(pairs(known)), "dim")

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
        if result.get("no_effect"):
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
        # A `prefer` acts last and says the most about the choice, so it is worded first.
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
        worded = self.rules.get(id_)
        if worded is None or worded["when"] is None:
            return None
        # CEL takes a third of the time to open a run, if it is imported up front.
        from mpr.memory.rules.cel import condition
        from mpr.memory.rules.conditions import applies, matching

        rule, situation = _runnable(worded), self.situation
        taken = [self.step["action"]] if self.step else []
        try:
            matches = [action for action in taken if applies(rule, situation, action)]
            for action in matches or matching(rule, situation):
                return action, condition(worded["when"]).values(situation.candidate(action).facts)
        except InputError:
            pass  # Another release may have accepted a condition that this one does not.
        return None


def exchange(call: Call, prompt: Sequence[Message]) -> Section:
    """The exact prompt of a call, and its raw reply."""
    lines = [line(message["role"], message["content"]) for message in prompt]
    if "partial" in call:
        lines.append(line("cut short", call["partial"], "warn"))
    return section(
        f"{call['role'].capitalize()}: {call['model']}",
        [*lines, line("raw reply", call["reply"], "strong"), line("model", _cost([call]), "dim")],
    )


def listing(actions: Sequence[str]) -> str:
    more = f" · and {len(actions) - MAX_LISTED} more" if len(actions) > MAX_LISTED else ""
    return " · ".join(actions[:MAX_LISTED]) + more


def _runnable(worded: Shown) -> Rule:
    return Rule.model_construct(text="", action=worded["action"], when=worded["when"])


def _cost(calls: Sequence[Call]) -> str:
    usage = add_usage(*(call["usage"] for call in calls))
    if not usage["calls"] and all(call["cached"] for call in calls):
        return f"{count(len(calls), 'call')}, answered earlier at no new cost"
    return f"{spent(usage)}, {sum(call['seconds'] for call in calls):.2f} s"


def spent(usage: Usage) -> str:
    read, written, cost = usage["input_tokens"], usage["output_tokens"], usage["cost"]
    known = read is not None and written is not None
    tokens = f"{read:,} tokens in, {written:,} out" if known else "tokens unknown"
    price = "cost unknown" if cost is None else f"cost {cost:.4f}"
    return f"{count(usage['calls'], 'call')}, {tokens}, {price}"


def converse(
    pause: "Pause", say: Callable[[str], None], read: Callable[[str], str]
) -> "UserChoice":
    """`mpr live`: show the step in hand, and ask what to do."""
    from mpr.runs.live import UserChoice

    state = pause.state
    say(f"\n== Step {len(state['steps']) + 1}: {one_line(pause.position.situation.task, 200)}")
    say("\n".join([*sections_text(_sections(pause)), KEYS]))
    while True:
        try:
            typed = read(f"{one_line(state['proposal'] or '')} > ").strip()
        except (EOFError, KeyboardInterrupt):
            return UserChoice("quit")
        if typed in ("", "c", "q"):
            return UserChoice("finish" if typed == "c" else "quit" if typed else "step")
        if typed == "p":
            say("\n".join(sections_text(_prompts(pause))) or "No model was called at this step.")
            continue
        action = pause.position.situation.syntax.parse(typed).text
        if (refusal := pause.refusal(action)) is None:
            return UserChoice(action=action)
        say(f"{refusal} {KEYS}")


def _sections(pause: "Pause") -> list[Section]:
    state, position = pause.state, pause.position
    rules = {id_: shown(rule) for id_, rule in position.rules.items()} | state["rules"]
    view = StepView(position.situation, rules, state["recall"], state["tries"])
    return [*view.sections(), *filled(section("Rules", _rules(pause, view)))]


def _rules(pause: "Pause", view: StepView) -> Iterator[Line]:
    guard = pause.position.guard
    for id_ in guard.fired:
        yield from view.explained("fired", id_, "warn")
    for id_ in guard.yielded:
        yield from view.explained("overridden", id_, "warn")
    for id_ in guard.shadowed(pause.state["proposal"] or ""):
        yield from view.explained("advised", id_, "")
    if guard.fired and guard.allowed is not None:
        yield line("allowed", listing(guard.allowed))


def _prompts(pause: "Pause") -> list[Section]:
    past = [each for step in pause.state["steps"] for each in step["tries"]]
    earlier = [call for each in past for call in each["calls"]]
    calls = [call for each in pause.state["tries"] for call in each["calls"]]
    return list(map(exchange, calls, prompts_of(earlier + calls)[len(earlier) :]))
