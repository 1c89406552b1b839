"""Whether a logged conversation passed: by its own mark, by a feedback score, or by a CSV file."""

import csv
import io
import math
import operator
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from mpr.conversations.readers.files import Unreadable
from mpr.errors import InputError
from mpr.text import one_line, read_user_file

MAX_CSV = 50_000_000
_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "pass", "passed", "success", "correct"), True),
    **dict.fromkeys(("false", "no", "n", "fail", "failed", "failure", "incorrect"), False),
}
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_COLUMNS = {
    **dict.fromkeys(("id", "conversation", "conversation_id", "trace_id", "run_id"), "id"),
    **dict.fromkeys(("passed", "verdict"), "passed"),
    **dict.fromkeys(("comment", "comments"), "comment"),
}


def passed_of(value: Any) -> bool | None:
    """None where no verdict was given."""
    word = _tidy(str(value))
    if value is None or value != value or not word:
        return None
    if word in _WORDS:
        return _WORDS[word]
    if re.fullmatch(r"[01]([.,]0{1,2})?", word):
        return word[0] == "1"
    raise Unreadable(
        f"{one_line(str(value), 40)!r} is not a verdict.",
        "Write true or false, or leave it empty.",
    )


class ScoreTest:
    """A feedback score's name, with the comparison that says which numbers pass if it needs one."""

    def __init__(self, text: str) -> None:
        name, *self._test = (part.strip() for part in re.split("(>=|<=|>|<)", text, maxsplit=1))
        self.name = name
        if not name or (self._test and _number(self._test[1]) is None):
            raise InputError(
                f"The score {one_line(text, 60)!r} is not understood. Give its name, or its name "
                "and the numbers that pass, as in 'helpfulness>=0.7'."
            )

    def passed(self, given: list[Any]) -> bool | None:
        values = [v for each in given for v in (each if isinstance(each, list) else [each])]
        values = [value for value in values if value not in (None, "") and value == value]
        if not values:
            return None
        numbers = [number for value in values if (number := _number(value)) is not None]
        if self._test and len(numbers) == len(values):
            return bool(_COMPARISONS[self._test[0]](fmean(numbers), float(self._test[1])))
        try:
            verdicts = {passed_of(value) for value in values}
        except Unreadable:
            verdicts = set()
        if self._test or len(verdicts) != 1:
            shown = one_line(", ".join(map(str, values)), 40)
            raise Unreadable(
                f"The score {self.name!r} is {shown}, which is neither a pass nor a failure.",
                f"Say which numbers pass, as in '{self.name}>=0.5', or give a CSV of verdicts.",
            )
        return verdicts.pop()


class Row(NamedTuple):
    line: int
    passed: bool | None
    comment: str
    by: Literal["person", "model"]
    blamed: str
    """The id of the call that a failure is blamed on."""


def read_verdicts(path: Path) -> dict[str, Row]:
    """By id, with the rows whose verdict is empty. The file is small and a person's own, so any
    fault in it stops the reading."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook. Save the verdicts as CSV (UTF-8).")
    rows: dict[str, Row] = {}
    for line, cells in _rows(read_user_file(path, MAX_CSV, "verdict file"), path):
        where, id_ = f"{path}, line {line}", cells.get("id", "")
        try:
            row = _row(line, cells)
        except Unreadable as error:
            raise InputError(f"{where}: {error}") from error
        if not id_:
            raise InputError(f"{where} has no id. Fill it in, or remove the line.")
        first = rows.setdefault(id_, row)
        if _weight(row) > _weight(first):
            rows[id_] = row
        elif _weight(row) == _weight(first) and first.passed != row.passed:
            raise InputError(f"{where} contradicts line {first.line}. Remove one of them.")
    if not rows:
        raise InputError(f"{path} holds no verdict. Add rows with an id, and true or false.")
    return rows


def _row(line: int, cells: dict[str, str]) -> Row:
    """`mpr judge` repeats its verdict in `model_verdict`, so a row that differs was corrected."""
    passed = passed_of(cells.get("passed"))
    by_model = _tidy(cells.get("judged_by", "")) == "model"
    if "model_verdict" in cells:
        by_model = passed_of(cells["model_verdict"]) is passed
    comment, undone = cells.get("comment", ""), cells.get("undone", "")
    if undone and not passed:
        comment = f"{comment} Left undone: {undone}".strip()
    blamed = "" if passed else cells.get("blamed", "")
    return Row(line, passed, comment, "model" if by_model else "person", blamed)


def _weight(row: Row) -> tuple[bool, bool]:
    return row.passed is not None, row.by == "person"


def _rows(text: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    lines = io.StringIO(text).readlines()
    top, delimiter, header = _header(lines, path)
    reader = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = top + 1
    try:
        for row in reader:
            # A quote before a sign keeps a spreadsheet from taking the cell for a formula.
            cells = [re.sub(r"^'(?=[=+@-])", "", cell.strip()) for cell in row]
            if any(cells[len(header) :]):
                raise csv.Error("more cells than the header has")
            if any(cells) and _names(cells)[: len(header)] != header:
                yield line, dict(zip(header, cells, strict=False))
            line = top + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Put double quotes around a cell that holds "
            f"{delimiter!r}, and double any quote inside it."
        ) from error


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """A title may stand above it."""
    for number, line in enumerate(lines[:50], 1):
        for delimiter in ",;\t|":
            names = _names(
                next(csv.reader([line[:9999]], delimiter=delimiter, skipinitialspace=True))
            )
            if names.count("id") == names.count("passed") == 1:
                return number, delimiter, names
    raise InputError(
        f"{path} needs a header row with one column named `id` and one named `passed`. Add it, "
        "or rename your columns."
    )


def _names(cells: list[str]) -> list[str]:
    tidy = (_tidy(cell).replace(" ", "_") for cell in cells)
    return [_COLUMNS.get(name, name) for name in tidy]


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lstrip("\ufeff").lower()


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (ValueError, TypeError, OverflowError):
        return None
    return number if math.isfinite(number) else None
