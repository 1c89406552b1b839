"""A file of questions and answers, as an `Environment`."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mpr.environment import Observation, Task
from mpr.environments.question_forms import SCORERS, UNANSWERABLE, Scorer
from mpr.environments.question_forms import exact_match as exact_match
from mpr.environments.question_rows import Question, read_questions
from mpr.errors import InputError
from mpr.rule import digest
from mpr.text import one_line


class QuestionFile:
    """Each row is a task of one step, whose action is the answer.

    `score(answer, expected)` says whether it is right; without it, the file's form decides. The
    agent and the learner are told only that. `split` keeps the rows that have this value in their
    `split` column.
    """

    name = "questions"
    replay_safe = True
    instructions = "Answer the question. Your action is the answer alone, with no other words."

    def __init__(
        self, path: str | Path, score: Scorer | None = None, *, split: str | None = None
    ) -> None:
        path = Path(path).expanduser()
        rows = read_questions(path)
        self._score = score
        self._questions = {row.id: row for row in rows if not split or row.split == split.lower()}
        if not self._questions:
            known = one_line(", ".join(sorted({row.split for row in rows})), 200)
            fix = f"Name one of: {known}." if known else "Add a `split` column, or name no split."
            raise InputError(f"{path} has no row in the split {split!r}. {fix}")
        # Said for the whole file, so that it gives no single question away.
        if any(row.scoring == "words" and row.answers == (UNANSWERABLE,) for row in rows):
            self.instructions += f" If the context does not hold the answer, say: {UNANSWERABLE}"
        # The label is part of a run's identity, so a run does not resume on changed answers.
        version = _version(list(self._questions.values()))
        self.label = " ".join(filter(None, [one_line(path.stem), split, f"({version})"]))

    def tasks(self) -> list[Task]:
        return [Task(id=each.id, group=each.group) for each in self._questions.values()]

    def open(self, task: str) -> "_Session":
        if task not in self._questions:
            raise InputError(f"There is no question with the id {one_line(task, 80)!r}.")
        question = self._questions[task]
        return _Session(question, self._score or SCORERS[question.scoring])


@dataclass(frozen=True)
class _Session:
    question: Question
    score: Scorer

    def reset(self) -> Observation:
        text, context = self.question.text, self.question.context
        if not context:
            return Observation(text=text)
        return Observation(text=f"Context:\n{context}\n\nQuestion: {text}", task=text)

    def step(self, action: str) -> Observation:
        verdicts = [self.score(action, expected) for expected in self.question.answers]
        if any(verdict not in (True, False) for verdict in verdicts):
            raise InputError("`score` must return True or False. Compare a grade to a threshold.")
        won = any(verdicts)
        return Observation(text=f"That is {'right' if won else 'wrong'}.", won=won, done=True)


def _version(rows: list[Question]) -> str:
    shared = cache(digest)  # Many questions may share one long context.

    def fields(row: Question) -> tuple[object, ...]:
        plain = (row.id, row.text, row.answers, row.group, row.split)
        is_plain = not row.context and row.scoring == "exact"
        return plain if is_plain else (*plain, shared(row.context), row.scoring)

    return digest(sorted(map(fields, rows)))[:6]
