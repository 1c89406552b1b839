"""A finished turn as an episode, the form that the gate and the debugger read."""

import time
from collections.abc import Mapping, Sequence

from mpr.conversations.model import REPLY, Event, Tool
from mpr.conversations.redaction import MAX_TEXT
from mpr.live.state import Turn
from mpr.memory.learning.signals import signals_of
from mpr.memory.rules.calls import CallGuard
from mpr.memory.rules.power import ON_REAL_TOOLS
from mpr.memory.rules.scene import Scene
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Episode, Recall, Rejection, Seen, Step, Try
from mpr.rule import shown
from mpr.syntax import tool_action
from mpr.verdicts import Verdict

ENVIRONMENT = "middleware"
_SETTINGS = ON_REAL_TOOLS.as_json()


def shadows(scenes: Mapping[int, Scene], guard: CallGuard) -> dict[int, list[str]]:
    """By an event's number: the rules that would have blocked it, counted on the real values."""
    return {
        number: [block.rejection()["rule"] or "" for block in guard.shadow(scene)]
        for number, scene in scenes.items()
    }


def episode_of(
    run_id: str,
    turn: Turn,
    tools: Mapping[str, Tool],
    shadow: Mapping[int, list[str]],
    snapshot: Snapshot | None,
) -> Episode:
    """Not judged yet. The turn's events are redacted already."""
    steps = _steps(turn, shadow)
    rules = snapshot.rules if snapshot else {}
    used = {id_ for step in steps for id_ in step["fired"] + step["shadow"] if id_ in rules}
    own = turn["events"][turn["own"] :]
    request = next((e["text"] for e in own if e["type"] == "said" and e["by"] == "user"), "")
    roles = {name: list(tool["parameters"].get("properties", ())) for name, tool in tools.items()}
    return Episode(
        id=run_id,
        kind="attempt",
        task=run_id,
        attempt=1,
        actor=turn["actor"],
        environment=ENVIRONMENT,
        settings=_SETTINGS,
        memory=snapshot.rules_version if snapshot else None,
        start=Seen(text=request, task=request, tools=roles),
        steps=steps,
        unfinished=[],
        rules={id_: shown(rules[id_]) for id_ in sorted(used)} | turn["rules"],
        outcome="unjudged",
        stop="not judged yet",
        fatal=False,
        signals=[],
        lesson=None,
        seconds=round(time.time() - turn["began"], 3),
    )


def judged(episode: Episode, verdict: Verdict) -> Episode:
    result = episode.copy()
    result["outcome"] = "won" if verdict.passed else "lost"
    result["stop"] = verdict.comment or result["outcome"]
    result["lesson"] = None
    at_reply = ("no_effect", len(episode["steps"]))
    result["signals"] = [s for s in signals_of(result) if (s["kind"], s["step"]) != at_reply]
    return result


def _steps(turn: Turn, shadow: Mapping[int, list[str]]) -> list[Step]:
    """A call that did not run is a try of the next step that was taken."""
    steps: list[Step] = []
    tries: list[Try] = []
    recalls = list(turn["recalls"])
    thought = ""

    def add(number: int, action: str, result: Seen) -> None:
        due = [recall for at, recall in recalls if at <= number]
        del recalls[: len(due)]
        fired = [each["rejection"]["rule"] for each in tries if each["rejection"]]
        steps.append(
            Step(
                recall=_merged(due),
                tries=list(tries),
                action=action,
                by="actor",
                choices=None,
                allowed=None,
                fired=[id_ for id_ in dict.fromkeys(fired) if id_],
                yielded=[],
                shadow=shadow.get(number, []),
                result=result,
            )
        )
        tries.clear()

    for number, event in enumerate(turn["events"][turn["own"] :], turn["own"]):
        if event["type"] == "said":
            thought = event["text"] if event["by"] == "agent" else ""
        elif event["status"] != "postponed":
            action, rejection = tool_action(event["name"], event["args"]), _rejection(event)
            tries.append(Try(action=action, thought=thought, calls=[], rejection=rejection))
            thought = ""
            if rejection is None:
                text = (event["result"] or "")[:MAX_TEXT]
                add(number, action, Seen(text=text, no_effect=event["status"] != "ok"))
    tries.append(Try(action=REPLY, thought="", calls=[], rejection=None))
    add(len(turn["events"]), REPLY, Seen(text=thought, no_effect=True))
    return steps


def _rejection(call: Event) -> Rejection | None:
    if call["type"] == "said" or call["status"] in ("ok", "failed"):
        return None
    reason = call["result"] or "It never ran."
    return call.get("rejection", Rejection(layer="environment", rule=None, reason=reason, facts={}))


def _merged(recalls: Sequence[Recall]) -> Recall | None:
    injected = [hit for recall in recalls for hit in recall["injected"]]
    return {**recalls[-1], "injected": injected} if recalls else None
