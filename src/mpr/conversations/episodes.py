"""Episodes whose actions are tool calls, read as conversations."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from mpr.conversations.model import REPLY, Conversation, Event, Said, Tool, ToolCall
from mpr.records import Episode, Seen, Try
from mpr.syntax import Action, syntax_of


def conversation_of(episode: Episode) -> Conversation | None:
    """None for a game."""
    start = episode["start"]
    if "tools" not in start or "actions" in start or start.get("syntax"):
        return None
    opening = opening_of(start)
    conversation = Conversation(
        id=episode["id"],
        task=episode["task"],
        actor=episode["actor"],
        events=[*opening, *_events(episode)],
        tools={name: _by_names(roles) for name, roles in start["tools"].items()}
        | start.get("schemas", {}),
        judged_from=len(opening) - 1,
    )
    if episode["outcome"] in ("won", "lost"):
        conversation["passed"] = episode["outcome"] == "won"
        conversation["comment"] = "" if episode["stop"] == episode["outcome"] else episode["stop"]
    return conversation


def read_recorded(
    place: str | Path, conversations: str | Path | None = None
) -> Iterable[Conversation] | None:
    """The conversations in something of ours: recorded turns, as `locate` finds them, or a run
    whose actions are tool calls. None if it is neither."""
    from mpr.conversations.store import locate
    from mpr.runs.folder import HEADER, Run

    if (found := locate(place, conversations)) is not None:
        store, namespace, run_id = found
        if namespace is not None and run_id is not None:
            return [store.get(namespace, run_id)]
        return store.conversations(namespace)
    if not (Path(place) / HEADER).is_file():
        return None
    attempts = (each for each in Run(place).episodes() if each["kind"] == "attempt")
    return filter(None, map(conversation_of, attempts))


def opening_of(start: Seen) -> list[Event]:
    """What comes before an episode's first step. It ends with the request."""
    events: list[Event] = []
    if system := start.get("system"):
        events.append(Said(type="said", by="system", text=system))
    for text in start.get("earlier", ()):
        call = call_of(syntax_of({}).parse(text), start.get("tools", {}))
        events.append({**call, "status": "ok"})
    return [*events, Said(type="said", by="user", text=start.get("task") or start["text"])]


def call_of(
    action: Action, tools: Mapping[str, Sequence[str]], result: Seen | None = None
) -> ToolCall:
    """An environment's action is text, with its arguments sorted. The tool's order comes back."""
    order = [name for name in tools.get(action.name, ()) if name in action.args]
    args = {name: action.args[name] for name in (*order, *action.args)}
    call = ToolCall(
        type="call", id="", name=action.name, args=args, status="unanswered", result=None
    )
    if result is not None:
        call["status"] = "failed" if result.get("no_effect") else "ok"
        call["result"] = result["text"]
    return call


def _events(episode: Episode) -> Iterator[Event]:
    tools, seen, parse = episode["start"]["tools"], episode["start"], syntax_of({}).parse

    def timed(call: ToolCall, id: str) -> ToolCall:
        call["id"] = id
        return call | {"time": seen["time"]} if "time" in seen else call

    def tried(tries: Sequence[Try], step: int) -> Iterator[Event]:
        for number, each in enumerate(tries, 1):
            if each["thought"]:
                yield Said(type="said", by="agent", text=each["thought"])
            if each["action"] and (rejection := each["rejection"]):
                call = timed(call_of(parse(each["action"]), tools), f"step-{step}-try-{number}")
                yield {**call, "status": "refused", "rejection": rejection}

    for number, step in enumerate(episode["steps"], 1):
        yield from tried(step["tries"], number)
        if step["action"] == REPLY:
            yield Said(type="said", by="agent", text=step["result"]["text"])
        else:
            ran = parse(step["result"].get("received", step["action"]))
            yield timed(call_of(ran, tools, step["result"]), f"step-{number}")
        seen = step["result"]
    yield from tried(episode["unfinished"], len(episode["steps"]) + 1)


def _by_names(roles: Sequence[str]) -> Tool:
    properties: dict[str, object] = {role: {} for role in roles}
    return Tool(description="", parameters={"type": "object", "properties": properties})
