"""A file of questions and answers, as an `Environment`."""

import unicodedata
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path

from mpr.environment import Observation, Task
from mpr.environments.question_rows import Question, read_questions
from mpr.errors import InputError
from mpr.rule import digest
from mpr.text import one_line

Scorer = Callable[[str, str], bool]


def exact_match(answer: str, expected: str) -> bool:
    """Equal but for letter case and spacing."""
    return _plain(answer) == _plain(expected)


class QuestionFile:
    """Each row is a task of one step, whose action is the answer.

    `score(answer, expected)` says whether it is right. The agent and the learner are told only
    that. `split` keeps the rows that have this value in their `split` column.
    """

    name = "questions"
    replay_safe = True
    instructions = "Answer the question. Your action is the answer alone, with no other words."

    def __init__(
        self, path: str | Path, score: Scorer = exact_match, *, split: str | None = None
    ) -> None:
        path = Path(path).expanduser()
        rows = read_questions(path)
        self._score = score
        self._questions = {row.id: row for row in rows if not split or row.split == split.lower()}
        if not self._questions:
            known = one_line(", ".join(sorted({row.split for row in rows})), 200)
            fix = f"Name one of: {known}." if known else "Add a `split` column, or name no split."
            raise InputError(f"{path} has no row in the split {split!r}. {fix}")
        # The label is part of a run's identity, so a run does not resume on changed answers.
        version = digest(sorted(map(astuple, self._questions.values())))[:6]
        self.label = " ".join(filter(None, [one_line(path.stem), split, f"({version})"]))

    def tasks(self) -> list[Task]:
        return [Task(id=each.id, group=each.group) for each in self._questions.values()]

    def open(self, task: str) -> "_Session":
        if task not in self._questions:
            raise InputError(f"There is no question with the id {one_line(task, 80)!r}.")
        return _Session(self._questions[task], self._score)


@dataclass(frozen=True)
class _Session:
    question: Question
    score: Scorer

    def reset(self) -> Observation:
        return Observation(text=self.question.text)

    def step(self, action: str) -> Observation:
        verdicts = [self.score(action, expected) for expected in self.question.answers]
        if any(verdict not in (True, False) for verdict in verdicts):
            raise InputError("`score` must return True or False. Compare a grade to a threshold.")
        won = any(verdicts)
        return Observation(text=f"That is {'right' if won else 'wrong'}.", won=won, done=True)


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
