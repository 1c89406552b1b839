"""The `actor` node: propose the next action.

Its prompt is a function of the episode so far. It only ever grows at its end, so a server can
reuse its work on all that came before.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random

from mpr.environment import Traits
from mpr.environments.tools import FINISH
from mpr.errors import ContextOverflow, InputError, ModelError
from mpr.memory.recall.retrieval import rule_lines
from mpr.memory.rules.action_filter import ActionFilter
from mpr.models.chat import Chat, Prompts, ask
from mpr.models.faults import NoToolCalling
from mpr.models.replies import ActionReading, call_as_text, read_action
from mpr.nodes.context import Context, Position
from mpr.nodes.state import AgentState, Update, settings_of
from mpr.records import Call, Message, NativeCall, Recall, Seen, Shown, ShownPlan, Try
from mpr.syntax import syntax_of, tool_action
from mpr.text import quoted, untagged

WORD_WEIGHT = 4.0
REPEAT_WEIGHT = 0.25
MAX_LISTED = 80
REMINDERS = (40, 30, 20, 10, 5, 2, 1)
"""The actor is told when this many steps are left. A model cannot count its own."""
_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
"""A server refuses a history in which a call has any other name."""


def actor(state: AgentState, context: Context) -> Update:
    position, job = context.position(state), state.get("job") or {}
    if "action" in job and not state["tries"] and len(state["steps"]) == len(job["steps"]):
        return {"proposal": job["action"], "verdict": None}
    if is_forced(position.guard, position.settings.guard):
        return {"proposal": next(iter(position.guard.allowed or ()), None), "verdict": None}

    place = (state["task"], state["attempt"], len(state["steps"]), len(state["tries"]))
    random = Random(repr((position.settings.seed, *place)))
    dropped = state["dropped"]
    if isinstance(context.actor, str):
        proposal = _choose(context.actor, position, random)
    else:
        proposal, dropped = _ask_within_context(
            context.actor, state, context, random.getrandbits(31)
        )
    return {
        "proposal": proposal["action"],
        "tries": [*state["tries"], proposal],
        "verdict": None,
        "dropped": dropped,
    }


def is_forced(guard: ActionFilter, guarding: bool) -> bool:
    return guarding and guard.allowed is not None and len(guard.allowed) <= 1


def _choose(name: str, position: Position, random: Random) -> Try:
    situation, allowed = position.situation, position.guard.allowed
    if allowed is None:
        raise InputError(
            f"The {name} actor chooses among offered actions, and this environment lists none. "
            "Name a language model as the actor."
        )
    action = None
    if allowed and name == "lexical":
        action = lexical(allowed, situation.facts["words"], situation.repeats, random)
    elif allowed:
        action = random.choice(allowed)
    return Try(action=action, thought="", calls=[], rejection=None)


def lexical(
    actions: Sequence[str], words: Collection[str], repeats: Mapping[str, int], random: Random
) -> str:
    """Sample by the words that an action shares with the task, and by its novelty."""
    # Short words are mostly articles and prepositions, which say nothing about the task.
    wanted = {word for word in words if len(word) > 2}
    weights = [
        WORD_WEIGHT ** len(wanted.intersection(re.findall(r"\w+", action.lower())))
        * REPEAT_WEIGHT ** min(repeats.get(action, 0), 20)
        for action in actions
    ]
    return random.choices(actions, weights)[0]


def _ask_within_context(
    chat: Chat, state: AgentState, context: Context, seed: int
) -> tuple[Try, int]:
    """On an overflow, leave out the older half of the steps that are still in the prompt."""
    while True:
        try:
            return _ask(chat, state, context, seed), state["dropped"]
        except NoToolCalling:
            continue  # The model knows it now, so the next prompt describes the tools.
        except ContextOverflow as error:
            droppable = len(state["steps"]) - 1 - state["dropped"]
            if droppable <= 0:
                fix = "Even one step does not fit. Give the model a longer context."
                raise ModelError(f"{error} {fix}", final=True) from error
            state = {**state, "dropped": state["dropped"] + (droppable + 1) // 2}


def _ask(chat: Chat, state: AgentState, context: Context, seed: int) -> Try:
    position = context.position(state)
    settings, allowed = position.settings, position.guard.allowed
    # The local model is too small to form commands unaided; others get no help unless asked.
    by_default = chat.local and settings.guard
    listing = by_default if settings.show_actions is None else settings.show_actions
    constrain = by_default if settings.constrain is None else settings.constrain
    choices = [said("", action)["content"] for action in allowed or ()] if constrain else None
    tries = [each for step in state["steps"] for each in step["tries"]] + state["tries"]
    earlier = [call for each in tries for call in each["calls"]]
    calls: list[Call] = []
    schemas = state["start"].get("schemas", {}) if chat.calls_tools else {}
    tools = [
        {"type": "function", "function": {"name": name, **each}} for name, each in schemas.items()
    ]

    def propose(prompt: list[Message]) -> Try:
        options = {"choices": choices or None, "temperature": settings.temperature, "seed": seed}
        calls.append(ask(chat, "actor", prompt, earlier + calls, tools=tools, **options))
        offered = position.situation.offered if settings.guard else None
        reading = read_action(calls[-1]["reply"], position.situation.syntax, offered)
        if tools:
            reading = read_call(calls[-1], reading, schemas)
        return Try(action=reading.action, thought=reading.thought, calls=calls, rejection=None)

    prompt = actor_prompt(state, context.traits, allowed, listing, bool(tools))
    draft = propose(prompt)
    if not settings.critique or draft["action"] is None:
        return draft
    review = Message(role="user", content=render("critique", native=bool(tools)))
    revised = propose(
        answered([*prompt, said(draft["thought"], draft["action"], bool(tools)), review])
    )
    return revised if revised["action"] else draft


def read_call(call: Call, written: ActionReading, tools: Collection[str]) -> ActionReading:
    """A reply from a model that was given tools. Of several calls, the first is this step's."""
    text = call["reply"].rpartition("</think>")[2].strip()
    if made := call.get("tool_calls"):
        return ActionReading(tool_action(made[0]["name"], made[0]["args"]), text)
    # Some models write their call out, and one with broken arguments arrives as the last line.
    for line in (written.action or "", text.rpartition("\n")[2]):
        name, _, rest = line.partition(" ")
        if rest.startswith("{") and name in tools:
            return ActionReading(line, written.thought)
    # Neither is an answer, and to finish on one would end the task for a slip.
    if "Action:" in text:
        return written
    if call_as_text(text, tools):
        return ActionReading(None, "")
    return ActionReading(tool_action(FINISH, {"answer": text}) if text else None, "")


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
