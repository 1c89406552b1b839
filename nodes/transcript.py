"""The actor's prompt, as a function of the episode so far.

It only ever grows at its end, so a server can reuse its work on all that came before.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from mpr.environment import Traits
from mpr.memory.recall.retrieval import rule_lines
from mpr.models.asking import Prompts
from mpr.nodes.state import AgentState, settings_of
from mpr.records import Message, NativeCall, Recall, Seen, Shown, ShownPlan, Try
from mpr.syntax import syntax_of
from mpr.text import quoted, untagged

MAX_LISTED = 80
REMINDERS = (40, 30, 20, 10, 5, 2, 1)
"""The actor is told when this many steps are left. A model cannot count its own."""
_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
"""A server refuses a history in which a call has any other name."""

render = Prompts(__file__)


@dataclass(frozen=True)
class _Turn:
    seen: Seen
    recall: Recall | None
    tries: Sequence[Try]
    allowed: Sequence[str] | None
    executed: str | None


def actor_prompt(
    state: AgentState,
    traits: Traits,
    allowed: Sequence[str] | None,
    list_actions: bool,
    native: bool = False,
) -> list[Message]:
    """`allowed` is what the guard leaves now. `native`: the model is given the tools to call."""
    start = state["start"]
    forms = tuple(forms[0] for forms in start.get("syntax", {}).values())
    settings = settings_of(state)
    budget = settings.max_steps if settings.show_budget and "tools" not in start else 0
    system = render(
        "actor",
        budget=budget,
        instructions=traits.instructions,
        examples=traits.examples,
        forms=forms,
    )
    if native:
        system = render("actor_with_tools", instructions=start.get("system"))
    messages = [Message(role="system", content=system)]
    turns, dropped = list(_turns(state, allowed)), state["dropped"]
    listed: Sequence[str] = ()
    for index, turn in enumerate(turns):
        if 0 < index <= dropped:
            continue
        recalls = [turn.recall]
        parts = [f"Observation: {untagged(turn.seen['text'])}"]
        if index == 0:
            parts = _opening(start, state["lessons"], state.get("plans", []))
        elif dropped and index == dropped + 1:
            parts.insert(0, f"({dropped} steps are left out here to save space.)")
            recalls = [each.recall for each in turns[1 : index + 1]]
        if index and budget - index in REMINDERS:
            parts.append(f"Steps left: {budget - index}")
        parts += _rules(recalls, state["rules"])
        if list_actions and turn.allowed is not None and len(turn.allowed) > 1:
            parts.append(_changes(listed, turn.allowed))
            listed = turn.allowed
        messages.append(Message(role="user", content="\n".join(parts)))
        messages += _exchange(turn, native)
    return answered(messages) if native else messages


def said(thought: str, action: str | None, native: bool = False) -> Message:
    """A reply in its normal form, whatever the model wrapped around it."""
    if (
        native
        and action
        and (call := syntax_of({}).parse(action)).known
        and _NAME.fullmatch(call.name)
    ):
        made = NativeCall(id="", name=call.name, args=dict(call.args))
        return Message(role="assistant", content=thought, tool_calls=[made])
    lines = [f"Thought: {thought}"] if thought else []
    lines += [f"Action: {action}"] if action else []
    return Message(role="assistant", content="\n".join(lines) or "(no reply)")


def answered(messages: list[Message]) -> list[Message]:
    """Number the tool calls, and make what follows each one its result."""
    paired = list(messages)
    for index, message in enumerate(messages[:-1]):
        if calls := message.get("tool_calls"):
            id_ = f"call{index:05}"  # Some servers take only nine letters and digits.
            paired[index] = message | {"tool_calls": [calls[0] | {"id": id_}]}
            paired[index + 1] = messages[index + 1] | {"role": "tool", "tool_call_id": id_}
    return paired


def _turns(state: AgentState, allowed: Sequence[str] | None) -> Iterator[_Turn]:
    seen = state["start"]
    for step in state["steps"]:
        left = seen.get("actions") if step["allowed"] is None else step["allowed"]
        yield _Turn(seen, step["recall"], step["tries"], left, step["action"])
        seen = step["result"]
    yield _Turn(seen, state["recall"], state["tries"], allowed, None)


def _opening(start: Seen, lessons: Sequence[str], plans: Sequence[ShownPlan]) -> list[str]:
    parts = [untagged(start["text"])]
    if start.get("task", "") not in start["text"]:
        parts.append(f"Task: {untagged(start['task'])}")
    if plans:
        parts += ["Plans that won other tasks, without the search. Things may be elsewhere here:"]
        parts += [
            f"- {quoted(p['goal'], 300)} => {quoted('; '.join(p['actions']), 900)}" for p in plans
        ]
    if lessons:
        parts += ["Your notes from earlier attempts at this task:"]
        parts += [f"- {quoted(lesson)}" for lesson in lessons]
    return parts


def _rules(recalls: Sequence[Recall | None], rules: Mapping[str, Shown]) -> list[str]:
    lines = rule_lines(recalls, rules)
    return ["<rules>", *lines, "</rules>"] if lines else []


def _exchange(turn: _Turn, native: bool) -> Iterator[Message]:
    thought = ""
    for each in turn.tries:
        rejection = each["rejection"]
        if rejection is None:
            thought = each["thought"] if each["action"] == turn.executed else ""
            continue
        yield said(each["thought"], each["action"], native)
        text = f"Not executed. {quoted(rejection['reason'])}"
        if rejection["layer"] != "reply" and turn.allowed:
            text += f"\nAllowed actions: {_listing(turn.allowed)}"
        yield Message(role="user", content=text)
    if turn.executed is not None:
        yield said(thought, turn.executed, native)


def _changes(before: Sequence[str], now: Sequence[str]) -> str:
    """The whole list or its change, whichever is shorter: most of it repeats at every step."""
    whole = f"Allowed actions: {_listing(now)}"
    if not before or max(len(before), len(now)) > MAX_LISTED:
        return whole
    added = [action for action in now if action not in before]
    removed = [action for action in before if action not in now]
    change = "Allowed actions: as before"
    change += f", without: {_listing(removed)}" if removed else ""
    change += f". Also: {_listing(added)}" if added else ""
    return min(whole, change, key=len)


def _listing(actions: Sequence[str]) -> str:
    more = f"; and {len(actions) - MAX_LISTED} more" if len(actions) > MAX_LISTED else ""
    return quoted("; ".join(actions[:MAX_LISTED])) + more
