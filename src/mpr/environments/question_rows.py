"""Reading a question file, in CSV or JSON Lines, as people and spreadsheets save it."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpr.errors import InputError
from mpr.rule import digest
from mpr.text import one_line, read_user_file

MAX_BYTES, MAX_QUESTIONS, MAX_CHARS = 20_000_000, 50_000, 20_000
HEADER_LINES = 50
COLUMNS = ("question", "answer", "id", "group", "split")

Row = tuple[int, dict[str, Any]]
"""A line number, and the values there by column."""


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    answers: tuple[str, ...]
    group: str
    split: str


def read_questions(path: Path) -> list[Question]:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a spreadsheet. Save it as CSV (UTF-8).")
    text = read_user_file(path, MAX_BYTES, "question file").lstrip("\ufeff")
    # The fence around a file that was pasted from a chat.
    text = re.sub(r"\A```\w*$|^```\n?\Z", "", text, flags=re.MULTILINE)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip()[:1] == "{"
    questions: dict[str, tuple[int, Question]] = {}
    for line, values in (_json_rows if is_json else _csv_rows)(text, path):
        question = _question(values, f"{path}, line {line}")
        if question.id in questions:
            what = "id" if _text(values.get("id")) else "question"
            raise InputError(
                f"{path}, line {line}: the same {what} as on line {questions[question.id][0]}. "
                "Remove one, or give each its own id."
            )
        questions[question.id] = (line, question)
        if len(questions) > MAX_QUESTIONS:
            raise InputError(f"{path} has over {MAX_QUESTIONS:,} questions. Split it.")
    if not questions:
        raise InputError(f"{path} holds no question. Add rows with a question and an answer.")
    unsplit = [line for line, question in questions.values() if not question.split]
    if 0 < len(unsplit) < len(questions):
        raise InputError(f"{path}, line {unsplit[0]}: no split, though others have one. Add it.")
    return [question for _, question in questions.values()]


def _question(values: dict[str, Any], where: str) -> Question:
    for name, value in values.items():
        parts = value if name == "answer" and isinstance(value, list) else [value]
        if any(isinstance(part, list | dict) for part in parts):
            raise InputError(f"{where}: `{name}` must be text or a number.")
    text, given = _text(values.get("question")), values.get("answer")
    answers = tuple(filter(None, map(_text, given if isinstance(given, list) else [given])))
    if not text or not answers:
        missing = "answer" if text else "question"
        raise InputError(f"{where} has no `{missing}`. Fill it in, or remove the line.")
    if len(text) > MAX_CHARS:
        raise InputError(f"{where}: the question is over {MAX_CHARS:,} characters. Shorten it.")
    # An id made from the question stays the same when rows are added or sorted.
    id_ = _text(values.get("id")) or f"q-{digest(text)[:12]}"
    group, split = (_keyword(_text(values.get(name))) for name in ("group", "split"))
    return Question(id_, text, answers, group, split)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    text = "" if value is None else str(value)
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def _keyword(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower().strip(" .")


def _columns(names: Iterable[str], where: str) -> list[str]:
    tidy = [_keyword(name).removesuffix("s") for name in names]
    if twice := [name for name in COLUMNS if tidy.count(name) > 1]:
        raise InputError(f"{where}: `{twice[0]}` is there twice. Remove one.")
    return tidy


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            # Numbers stay as they were written: 2.50 is not 2.5 to an exact match.
            value = json.loads(line.strip(), parse_float=str, parse_int=str)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise InputError(
                f"{where} is not one JSON object: {one_line(line, 40)} Write each question on "
                'a line of its own, as {"question": "...", "answer": "..."}.'
            )
        pairs = zip(_columns(value, where), value.values(), strict=True)
        yield number, {name: each for name, each in pairs if name in COLUMNS}


def _csv_rows(text: str, path: Path) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    skipped, delimiter, header = _find_header(lines, path)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line} has more cells than the header. "
                    f"Put double quotes around text that holds {delimiter!r}."
                )
            values = dict(zip(header, cells, strict=False))
            repeats_header = all(values.get(n, "").strip().lower() == n for n in COLUMNS[:2])
            if any(cell.strip() for cell in cells) and not repeats_header:
                yield line, values
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Close each quoted cell right before the next "
            f"{delimiter!r}, and double any quote inside it."
        ) from error


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The header's line and delimiter. Whatever stands above it is a title."""
    for number, line in enumerate(lines[:HEADER_LINES], 1):
        for delimiter in dict.fromkeys(re.findall("[,;\t|]", line[:MAX_CHARS])):
            cells = next(csv.reader([line[:MAX_CHARS]], delimiter=delimiter, skipinitialspace=True))
            header = _columns(cells, f"{path}, line {number}")
            if {"question", "answer"} <= set(header):
                while not header[-1]:
                    header.pop()
                return number, delimiter, header
    raise InputError(
        f"{path} has no header row with the columns `question` and `answer`. Add one, or rename "
        "yours. Commas, semicolons, tabs or bars may separate them."
    )
