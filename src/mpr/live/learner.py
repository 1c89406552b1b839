"""Turning a verdict on a recorded turn into evidence and rules."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from mpr.conversations.episodes import TurnEpisode
from mpr.conversations.store import Conversations
from mpr.errors import InputError
from mpr.live.episodes import judged
from mpr.memory.learning.backtest import CallTrail
from mpr.memory.learning.distillation import Distiller
from mpr.memory.learning.ledger import Commit, SavedCommit
from mpr.memory.learning.merit import History
from mpr.memory.learning.reflection import Background, reflect
from mpr.memory.learning.step import learn_from
from mpr.memory.rules.vocabulary import vocabulary_of
from mpr.memory.store.base import Live
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.models.chat import Chat
from mpr.records import Decision, Episode, Json, Lesson
from mpr.rule import Rule, digest
from mpr.runs.folder import Run
from mpr.runs.journal import RunJournal
from mpr.verdicts import Verdict

FEEDBACK_WAIT = 600
"""Seconds to wait for other feedback on the same run, which may be asking a model."""


@dataclass(frozen=True)
class Learner:
    """For one namespace. It reads only what was recorded, which is redacted already."""

    chat: Chat | None
    memory: RuleMemory
    conversations: Conversations
    reflector_prompt: str | None = None
    distiller_prompt: str | None = None

    @property
    def writes_rules(self) -> bool:
        return self.chat is not None and not self.memory.frozen

    def reflect(self, path: Path) -> Lesson:
        """Why a turn that was recorded as failed did fail."""
        return self._reflect(self._whole(Run(path).episode(path.name)))

    def distil(self, path: Path, lesson: Lesson) -> Lesson:
        return self._distil(self._whole(Run(path).episode(path.name)), lesson)

    def commit(self, path: Path, lesson: Lesson | None) -> list[Decision]:
        """Pass the evaluator's verdict, and the lesson if there is one, through the gate."""
        with _opened(path) as journal:
            episode = journal.episode(path.name)
            if lesson is not None:
                episode["lesson"] = lesson
                journal.add_episode(episode)
            return self._commit(self._whole(episode), _Log(journal, "evaluator"))

    def feedback(self, path: Path, verdict: Verdict, whole: bool) -> list[Decision]:
        """Each different comment is learned from once."""
        with _opened(path) as journal:
            log = _Log(journal, digest([verdict, whole])[:16], late=True)
            episode, before = journal.episode(path.name), journal.commit(path.name)
            if before and before["late"]:
                if (episode["outcome"] == "won") != verdict.passed:
                    raise InputError(
                        f"The run {path.name} already has the opposite feedback. To undo what it "
                        "taught, use `mpr rules retire`."
                    )
                # Release 0.1 did not mark which feedback a commit answered.
                says_more = whole or verdict.comment not in episode["stop"]
                if not says_more and "feedback" not in before:
                    return Commit.from_json(before).decisions
                if not says_more:
                    log = _Log(journal, before["feedback"], late=True)
                whole = whole or before.get("whole", False)
            if log.commit(path.name) is not None:
                return self._commit(self._whole(episode, whole), log)
            episode = judged(episode, verdict)
            case = self._whole(episode, whole)
            if not verdict.passed and self.writes_rules:
                episode["lesson"] = case["lesson"] = self._distil(case, self._reflect(case))
            # This fails if the namespace was purged meanwhile, so no rule outlives the purge.
            journal.add_episode(episode)
            self.conversations.add_to_index(path, {**verdict._asdict(), "whole": whole})
            return self._commit(case, _Log(journal, log.feedback, late=True, whole=whole))

    def _whole(self, episode: Episode, whole: bool = False) -> Episode:
        recorded = self.conversations.recorded(self.memory.namespace)
        conversation = recorded.conversation(episode["id"], whole)
        conversation["passed"] = episode["outcome"] == "won"
        if episode["stop"] != episode["outcome"]:
            conversation["comment"] = episode["stop"]
        return cast(TurnEpisode, {**episode, "conversation": conversation})

    def _reflect(self, case: Episode) -> Lesson:
        assert self.chat is not None
        return reflect(self.chat, case, Background(), self.reflector_prompt)

    def _distil(self, case: Episode, lesson: Lesson) -> Lesson:
        assert self.chat is not None
        snapshot, vocabulary = Live(self.memory).snapshot(), vocabulary_of(case)
        distiller = Distiller(self.chat, snapshot, vocabulary, self.distiller_prompt)
        return distiller.distil({**case, "lesson": lesson}, Background())

    def _commit(self, case: Episode, log: "_Log") -> list[Decision]:
        if self.memory.frozen:
            commit = Commit()
            log.add_commit(case["id"], commit.as_json())
        else:
            memory = Live(self.memory)
            snapshot = memory.snapshot()
            history = History(lambda: self._trails(case, snapshot), snapshot, growing=True)
            commit = learn_from(
                case, memory, (), replay_safe=False, log=log, late=log.late, history=history
            )
        log.journal.append({"type": "end", "stop": ""})
        return commit.decisions

    def _trails(self, case: Episode, snapshot: Snapshot) -> list[CallTrail]:
        """Every retained turn with a verdict. One that no rule could touch is only counted."""
        edits = case["lesson"]["edits"] if case["lesson"] else []
        rules = [Rule.model_validate(edit["rule"]) for edit in edits if edit["rule"]]
        tools = {rule.action for rule in (*rules, *snapshot.executable) if rule.executable}
        recorded = self.conversations.recorded(self.memory.namespace)
        rows = [row for row in recorded.standing() if "passed" in row and row["id"] != case["id"]]
        trails = {row["id"]: CallTrail(row["id"], row["id"], (), row["passed"]) for row in rows}
        touched = [row for row in rows if row.get("whole") or tools & {None, *row["tools"]}]
        for row in touched:
            del trails[row["id"]]
        whole = (each for each in recorded.conversations(touched) if not each["partial"])
        own = cast(TurnEpisode, case)["conversation"]
        return [*trails.values(), *map(CallTrail.of, whole), CallTrail.of(own)]


@dataclass(frozen=True)
class _Log:
    """A turn's commits, of which only the one for this feedback counts as known."""

    journal: RunJournal
    feedback: str
    late: bool = False
    whole: bool = False

    def commit(self, key: str) -> Json | None:
        events = reversed(self.journal.run.events)
        return next((event for event in events if event.get("feedback") == self.feedback), None)

    def add_commit(self, key: str, commit: SavedCommit) -> None:
        marks = {"late": self.late, "feedback": self.feedback, "whole": self.whole}
        self.journal.add_commit(key, {**commit, **marks})


def _opened(path: Path) -> RunJournal:
    return RunJournal(path, Run(path).header, wait=FEEDBACK_WAIT)
