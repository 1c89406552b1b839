"""The `actor` node: propose the next action."""

import re
from collections.abc import Collection, Mapping, Sequence
from random import Random

from mpr.environments.tools import FINISH
from mpr.errors import ContextOverflow, InputError, ModelError
from mpr.memory.rules.guard import Guard
from mpr.models.asking import ask
from mpr.models.chat import Chat
from mpr.models.faults import NoToolCalling
from mpr.models.replies import Reading, read_action
from mpr.nodes.context import Context
from mpr.nodes.position import Position
from mpr.nodes.state import AgentState, Update
from mpr.nodes.transcript import actor_prompt, answered, render, said
from mpr.records import Call, Message, Try
from mpr.syntax import tool_action

WORD_WEIGHT = 4.0
REPEAT_WEIGHT = 0.25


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


def is_forced(guard: Guard, guarding: bool) -> bool:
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


def read_call(call: Call, written: Reading, tools: Collection[str]) -> Reading:
    """A reply from a model that was given tools. Of several calls, the first is this step's."""
    text = call["reply"].rpartition("</think>")[2].strip()
    if made := call.get("tool_calls"):
        return Reading(tool_action(made[0]["name"], made[0]["args"]), text)
    # Some models write their call out, and one with broken arguments arrives as the last line.
    for line in (written.action or "", text.rpartition("\n")[2]):
        name, _, rest = line.partition(" ")
        if rest.startswith("{") and name in tools:
            return Reading(line, written.thought)
    # Neither is an answer, and to finish on one would end the task for a slip.
    if "Action:" in text or "<tool_call>" in text:
        return written
    return Reading(tool_action(FINISH, {"answer": text}) if text else None, "")
