"""What was wrong in a log, and where."""

from pathlib import Path
from typing import NamedTuple

from mpr.errors import InputError
from mpr.text import printable

MAX_PROBLEMS = 100


class Problem(NamedTuple):
    file: Path | None
    """None for conversations that were given in Python. Then `line` counts them from 1."""
    line: int | None
    what: str
    fix: str

    def __str__(self) -> str:
        if self.file is None:
            where = f"Conversation {self.line}: " if self.line else ""
        else:
            where = f"{self.file}, line {self.line}: " if self.line else f"{self.file}: "
        return printable(f"{where}{self.what} {self.fix}".strip())


class Unreadable(InputError):
    """Something in a log cannot be read. Whoever catches it knows the file and the line."""

    def __init__(self, what: str, fix: str = "") -> None:
        super().__init__(f"{what} {fix}".strip())
        self.what, self.fix = what, fix


class Tally:
    """Of one pass over the logs."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.problem_count = self.count = self.skipped = 0

    def report(self, problem: Problem) -> None:
        self.problem_count += 1
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(problem)

    def skip(self, file: Path | None, line: int | None, error: Exception) -> None:
        self.skipped += 1
        self.report(problem_of(file, line, error))


def problem_of(file: Path | None, line: int | None, error: Exception) -> Problem:
    if isinstance(error, RecursionError):
        return Problem(file, line, "This is nested too deeply.", "Flatten it, or remove it.")
    if isinstance(error, Unreadable):
        return Problem(file, line, error.what, error.fix)
    return Problem(file, line, str(error), "")
