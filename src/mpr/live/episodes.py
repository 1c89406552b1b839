"""A finished turn as an episode, the form that the learner and the debugger read."""

import time
from collections.abc import Sequence

from mpr.live.checks import forbids, objection
from mpr.live.turn import Exchange, Turn
from mpr.memory.learning.signals import signals_of
from mpr.memory.rules.facts import Situation
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Episode, Recall, Seen, Step, Try
from mpr.rule import shown
from mpr.settings import Settings

ENVIRONMENT = "middleware"
REPLY = "(reply)"
"""The last step's action. No tool can have this name."""

Verdict = tuple[bool, str]
"""Whether a turn went well, and a comment."""


def episode_of(
    run_id: str, turn: Turn, exchanges: Sequence[Exchange], reply: str, snapshot: Snapshot
) -> Episode:
    """Not judged, and not redacted: would-be blocks are counted on the real arguments."""
    # Marked as without effect, so that back-tests never hold a rule against the reply.
    result = Seen(text=reply, no_effect=True)
    last = Exchange(id="", batch="", thought="", action=REPLY, result=result, rejection=None)
    steps = _steps(turn, [*exchanges, last], snapshot)
    used = {id_ for step in steps for id_ in step["fired"] + step["shadow"]} & snapshot.rules.keys()
    return Episode(
        id=run_id,
        kind="attempt",
        task=run_id,
        attempt=1,
        actor=turn["actor"],
        environment=ENVIRONMENT,
        settings=Settings(attempts=1, review=True).as_json(),
        memory=snapshot.version,
        start={**turn["start"], "tools": turn["tools"]},
        steps=steps,
        unfinished=[],
        rules={id_: shown(snapshot.rules[id_]) for id_ in sorted(used)} | turn["rules"],
        outcome="unjudged",
        stop="not judged yet",
        fatal=False,
        signals=[],
        lesson=None,
        seconds=round(time.time() - turn["began"], 3),
    )


def judged(episode: Episode, verdict: Verdict) -> Episode:
    passed, comment = verdict
    result = episode.copy()
    result["outcome"] = "won" if passed else "lost"
    result["stop"] = comment or result["outcome"]
    result["lesson"] = None
    at_reply = ("no_effect", len(episode["steps"]))
    result["signals"] = [s for s in signals_of(result) if (s["kind"], s["step"]) != at_reply]
    return result


def _steps(turn: Turn, exchanges: Sequence[Exchange], snapshot: Snapshot) -> list[Step]:
    """A refused call is a try of the next step that was taken."""
    advisory = forbids(snapshot, enforced=False)
    situation = Situation.at_start(turn["start"])
    steps: list[Step] = []
    tries: list[Try] = []
    for index, each in enumerate(exchanges):
        action, rejection = each["action"], each["rejection"]
        tries.append(Try(action=action, thought=each["thought"], calls=[], rejection=rejection))
        if rejection:
            continue
        recalls = [recall for at, recall in turn["recalls"] if index - len(tries) < at <= index]
        fired = [t["rejection"]["rule"] for t in tries if t["rejection"]]
        watching = [] if action == REPLY else advisory
        steps.append(
            Step(
                recall=_merged(recalls),
                tries=tries,
                action=action,
                by="actor",
                choices=None,
                allowed=None,
                fired=[id_ for id_ in dict.fromkeys(fired) if id_],
                yielded=[],
                shadow=[rule.id for rule in watching if objection([rule], situation, action)],
                result=each["result"],
            )
        )
        situation, tries = situation.after(action, each["result"]), []
    return steps


def _merged(recalls: Sequence[Recall]) -> Recall | None:
    injected = [hit for recall in recalls for hit in recall["injected"]]
    return {**recalls[-1], "injected": injected} if recalls else None
