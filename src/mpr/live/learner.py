"""Recording a turn, and turning a verdict on it into evidence and rules."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mpr.conversations.store import Conversations
from mpr.errors import InputError, MprError
from mpr.live.episodes import ENVIRONMENT, Verdict, judged
from mpr.memory.learning.distillation import Distiller
from mpr.memory.learning.ledger import Commit
from mpr.memory.learning.outcomes import evidence_of, judge
from mpr.memory.learning.reflection import Background, reflect
from mpr.memory.rules.facts import Vocabulary
from mpr.memory.store.memory import RuleMemory
from mpr.models.chat import Chat
from mpr.records import Decision, Episode
from mpr.runs.folder import Run
from mpr.runs.journal import RunJournal, new_header

FEEDBACK_WAIT = 600
"""Seconds to wait for other feedback on the same run, which may be asking a model."""

log = logging.getLogger("mpr.middleware")


@contextmanager
def logged(what: str) -> Iterator[None]:
    """For work whose failure must not fail the host's run."""
    try:
        yield
    except Exception as error:
        ours = isinstance(error, MprError)
        log.warning("Could not %s: %s", what, error if ours else repr(error), exc_info=not ours)


@dataclass(frozen=True)
class Learner:
    """For one namespace. All that it is given is redacted already."""

    chat: Chat | None
    memory: RuleMemory
    conversations: Conversations

    def record(self, path: Path, episode: Episode, verdict: Verdict | None) -> None:
        """The turn is saved first, so that feedback can still use it if learning fails."""
        identity = {"label": self.memory.namespace, "actor": episode["actor"], "run": episode["id"]}
        header = new_header(ENVIRONMENT, identity, memory_version=episode["memory"])
        episode = judged(episode, verdict) if verdict else episode
        rules = self.memory.snapshot().rules
        used = [rules[id_].model_dump(mode="json") for id_ in episode["rules"] if id_ in rules]
        with RunJournal(path, header) as journal:
            journal.append({"type": "rules", "version": episode["memory"], "revisions": used})
            journal.add_episode(episode)
            with logged(f"learn from the run {episode['id']}"):
                episode = self._with_lesson(episode)
                if episode["lesson"]:
                    journal.add_episode(episode)
            with logged(f"update the memory after the run {episode['id']}"):
                self._commit(journal, episode, late=False)
            journal.append({"type": "end", "stop": ""})

    def feedback(self, path: Path, verdict: Verdict) -> list[Decision]:
        with RunJournal(path, Run(path).header, wait=FEEDBACK_WAIT) as journal:
            episode, before = journal.episode(path.name), journal.commit(path.name)
            if before and before["late"]:
                if (episode["outcome"] == "won") != verdict[0]:
                    raise InputError(
                        f"The run {path.name} already has the opposite feedback. To undo what it "
                        "taught, use `mpr rules retire`."
                    )
                return Commit.from_json(before).decisions
            episode = self._with_lesson(judged(episode, verdict))
            # This fails if the namespace was purged meanwhile, so no rule outlives the purge.
            journal.add_episode(episode)
            decisions = self._commit(journal, episode, late=True)
            journal.append({"type": "end", "stop": ""})
            return decisions

    def _with_lesson(self, episode: Episode) -> Episode:
        if episode["outcome"] != "lost" or self.chat is None or self.memory.frozen:
            return episode
        episode = {**episode, "lesson": reflect(self.chat, episode, Background())}
        distiller = Distiller(self.chat, self.memory.snapshot(), Vocabulary.of(episode["start"]))
        return {**episode, "lesson": distiller.distil(episode, Background())}

    def _commit(self, journal: RunJournal, episode: Episode, late: bool) -> list[Decision]:
        commit = Commit() if self.memory.frozen else self._changes(episode)
        commit.evidence = [(id_, e.model_copy(update={"late": late})) for id_, e in commit.evidence]
        if (commit.revisions or commit.evidence) and journal.path.exists():
            self.memory.write(commit.revisions, commit.evidence)
        if episode["outcome"] == "won":
            self.conversations.note_win(journal.path)
        journal.add_commit(episode["id"], commit.as_json() | {"late": late})
        return commit.decisions

    def _changes(self, episode: Episode) -> Commit:
        snapshot = self.memory.snapshot()
        if episode["outcome"] == "unjudged":
            # With no outcome, that a rule was recalled says nothing. That it blocked does.
            acted = [(id_, e) for id_, e in evidence_of(episode) if e.fired or e.shadow]
            return Commit(evidence=[pair for pair in acted if pair[0] in snapshot.rules])
        wins = self.conversations.wins(self.memory.namespace) if episode["lesson"] else []
        return judge(episode, snapshot, wins, replay_safe=False)
