"""Writing a finished turn to disk, redacted, with the evidence that it gives."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from mpr.conversations.model import Tool
from mpr.conversations.recorded import FORMAT, Listing, RecordedTurn
from mpr.conversations.redaction import Redactor
from mpr.conversations.store import Conversations, thread_key
from mpr.live.episodes import ENVIRONMENT, episode_of, judged
from mpr.live.state import State, Turn
from mpr.live.threads import Threads
from mpr.live.turn import as_shown, own_calls
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Episode
from mpr.runs.journal import RunJournal, new_header, write_run
from mpr.verdicts import Verdict


@dataclass(frozen=True)
class Ending:
    """How a turn ended, and what the host calls it."""

    verdict: Verdict | None = None
    stop: str | None = None
    """Why it broke off, if it did."""
    run_id: str | None = None
    thread_id: str | None = None


@dataclass(frozen=True)
class Recorder:
    conversations: Conversations
    threads: Threads
    redactor: Redactor

    def record(
        self,
        state: State,
        turn: Turn,
        ending: Ending,
        shadow: dict[int, list[str]],
        snapshot: Snapshot | None,
        path: Path | None = None,
    ) -> tuple[Path, Episode]:
        """`path` is an earlier record of this same turn, which is replaced."""
        previous, known = self.threads.already_recorded(state, turn)
        shown = as_shown(turn)
        events = [*shown[:known], *map(self.redactor.event, shown[known:])]
        verdict = ending.verdict and ending.verdict._replace(
            comment=self.redactor.text(ending.verdict.comment)
        )
        again = path is not None
        path = path or self.conversations.claim(turn["namespace"], ending.run_id)
        tools: dict[str, Tool] = state.get("mpr_tools") or {}
        episode = episode_of(path.name, turn | {"events": events}, tools, shadow, snapshot)
        episode["stop"] = ending.stop or episode["stop"]
        episode = judged(episode, verdict) if verdict else episode
        self._write_run(path, turn["namespace"], episode, snapshot, again)

        thread = state.get("mpr_thread") or {}
        own = RecordedTurn(
            format=FORMAT,
            previous=previous,
            gap=thread.get("gap", False),
            events=events[known:],
            own=turn["own"] - known,
        )
        changed = not thread or self.threads.digest_of(tools) != thread["tools"]
        self.conversations.save(path, own | {"tools": tools} if changed else own)
        listing = Listing(
            id=path.name,
            time=datetime.now(UTC).isoformat(),
            actor=turn["actor"],
            request=episode["start"]["text"][:300],
            previous=previous,
            thread=ending.thread_id and thread_key(ending.thread_id),
            tools=sorted({call["name"] for call in own_calls(turn)}),
            rules=list(episode["rules"]),
        )
        self.conversations.add_to_index(path, {**listing, **(verdict._asdict() if verdict else {})})
        return path, episode

    def _write_run(
        self, path: Path, namespace: str, episode: Episode, snapshot: Snapshot | None, again: bool
    ) -> None:
        identity = {"label": namespace, "actor": episode["actor"], "run": episode["id"]}
        header = new_header(ENVIRONMENT, identity, memory_version=episode["memory"])
        ids = episode["rules"]
        used = [snapshot.as_json(id_) for id_ in ids if id_ in snapshot.rules] if snapshot else []
        # A service does not read the evidence of other turns, so its counts say nothing.
        used = [{k: v for k, v in rule.items() if k not in ("wins", "losses")} for rule in used]
        known = {"type": "rules", "version": episode["memory"], "revisions": used}
        if not again:
            write_run(path, header, known, episode)
            return
        with RunJournal(path, header) as journal:
            journal.append(known)
            journal.add_episode(episode)
            journal.append({"type": "end", "stop": ""})
