"""A file of questions and answers as an `Environment`: CSV, JSON or JSON Lines as people and
programs save them, and the shapes in which SQuAD, HotpotQA and GSM8K are published."""

import csv
import io
import json
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any, Literal

from mpr.environment import Observation, Task
from mpr.errors import InputError
from mpr.rule import digest
from mpr.text import one_line, read_user_file

MAX_BYTES, MAX_QUESTIONS, MAX_CHARS, MAX_CONTEXT = 100_000_000, 150_000, 20_000, 200_000
HEADER_LINES = 50
COLUMNS = ("question", "answer", "id", "group", "split", "context")
UNREADABLE = {
    (".xlsx", ".xls", ".ods", ".numbers"): "a spreadsheet. Save it as CSV (UTF-8)",
    (".parquet", ".arrow"): "a binary table. Save it as JSON Lines, such as with Dataset.to_json",
    (".zip", ".gz", ".bz2", ".xz", ".zst"): "an archive. Unpack it",
}


Scorer = Callable[[str, str], bool]
Scoring = Literal["exact", "words", "number"]

UNANSWERABLE = "unanswerable"

_FINAL = re.compile(r"####\s*(-?\d[\d,]*(\.\d+)?)\Z")
_NUMBER = re.compile(r"((?<![\w)])-\$?)?(\d+(,\d{3}(?!\d))*(\.\d+)?|\.\d+)")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def exact_match(answer: str, expected: str) -> bool:
    """Equal but for letter case and spacing."""
    return _plain(answer) == _plain(expected)


def same_words(answer: str, expected: str) -> bool:
    """The exact match of SQuAD and HotpotQA, which also ignores punctuation and articles."""
    return _words(answer) == _words(expected)


def same_number(answer: str, expected: str) -> bool:
    """The answer's last number is the one after `####` in a worked solution."""
    final = _FINAL.search(expected)
    numbers = list(_NUMBER.finditer(answer.replace("\u2212", "-")))
    if not (final and numbers):
        return False
    return Decimal(re.sub("[$,]", "", numbers[-1][0])) == Decimal(final[1].replace(",", ""))


SCORERS: dict[Scoring, Scorer] = {"exact": exact_match, "words": same_words, "number": same_number}


def squad_rows(articles: list[Any], where: str) -> Iterator[Any]:
    """SQuAD's own files nest questions in paragraphs, and paragraphs in articles."""
    try:
        for article in articles:
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    yield {"context": paragraph["context"], **question}
    except (KeyError, TypeError):
        raise InputError(
            f"{where}: each entry of `data` needs `paragraphs`, each with a `context` and `qas`, "
            "as in SQuAD. Or save a plain list of questions."
        ) from None


def answers_in(row: dict[str, Any]) -> tuple[list[Any], Scoring]:
    """A row's right answers, and the scoring that its shape calls for."""
    given = row.get("answer")
    if row.get("is_impossible") is True:
        return [UNANSWERABLE], "words"
    match given:
        case {"text": list(texts)}:
            return texts or [UNANSWERABLE], "words"
        case [{"text": _}, *_]:
            return [each.get("text") if isinstance(each, dict) else each for each in given], "words"
        case str() if _FINAL.search(given.strip()):
            return [given], "number"
    is_hotpot = "supporting_fact" in row or _articles(row.get("context"))
    return given if isinstance(given, list) else [given], "words" if is_hotpot else "exact"


def context_in(row: dict[str, Any]) -> str:
    context = row.get("context") or ""
    if articles := _articles(context):
        return "\n\n".join(f"{title}: {' '.join(map(str.strip, body))}" for title, body in articles)
    if isinstance(context, list) and all(isinstance(each, str) for each in context):
        return "\n\n".join(context)
    return context if isinstance(context, str) else json.dumps(context, ensure_ascii=False)


def _articles(context: Any) -> list[tuple[str, list[str]]]:
    """HotpotQA's titles and sentences: pairs in its own files, and two lists on Hugging Face."""
    match context:
        case {"title": list(titles), "sentences": list(bodies)} if len(titles) == len(bodies):
            context = list(zip(titles, bodies, strict=True))
    articles = []
    for pair in context if isinstance(context, list) else []:
        match pair:
            case [str(title), list(body)] if all(isinstance(each, str) for each in body):
                articles.append((title, body))
            case _:
                return []
    return articles


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _words(text: str) -> list[str]:
    bare = unicodedata.normalize("NFC", text).lower().translate(_NO_PUNCTUATION)
    return re.sub(r"\b(?:the|an?)\b", " ", bare).split()


Row = tuple[str, dict[str, Any]]
"""A place, such as `line 3`, and the values there by column."""


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    answers: tuple[str, ...]
    group: str
    split: str
    context: str
    scoring: Scoring


def read_questions(path: Path) -> list[Question]:
    for suffixes, problem in UNREADABLE.items():
        if path.suffix.lower() in suffixes:
            raise InputError(f"{path} is {problem}.")
    text = read_user_file(path, MAX_BYTES, "question file").lstrip("\ufeff")
    # The fence around a file that was pasted from a chat.
    text = re.sub(r"\A```\w*(?=\n)", "", text.removesuffix("\n").removesuffix("\n```"))
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r"[\s\[]*{", text)
    questions: dict[str, tuple[str, Question]] = {}
    shared = cache(_context)  # Many questions may share one long context.
    for place, values in (_json_rows if is_json else _csv_rows)(text, path):
        question = _question(values, f"{path}, {place}", shared)
        if question.id in questions:
            what = "question" if question.id.startswith("q-") else "id"
            raise InputError(
                f"{path}, {place}: the same {what} as on {questions[question.id][0]}. "
                "Remove one, or give each its own id."
            )
        questions[question.id] = (place, question)
        if len(questions) > MAX_QUESTIONS:
            raise InputError(f"{path} has over {MAX_QUESTIONS:,} questions. Split it.")
    if not questions:
        raise InputError(f"{path} holds no question. Add rows with a question and an answer.")
    unsplit = [place for place, question in questions.values() if not question.split]
    if 0 < len(unsplit) < len(questions):
        raise InputError(f"{path}, {unsplit[0]}: no split, though others have one. Add it.")
    return [question for _, question in questions.values()]


def _question(
    values: dict[str, Any], where: str, read_context: Callable[[str], tuple[str, str]]
) -> Question:
    given, scoring = answers_in(values)
    if scoring == "words":
        values = {"id": values.get("_id"), "group": values.get("type")} | values
    single = [(name, values.get(name)) for name in ("question", "id", "group", "split")]
    for name, value in [*single, *(("answer", each) for each in given)]:
        if isinstance(value, list | dict):
            raise InputError(f"{where}: `{name}` must be text or a number.")
    text, answers = _text(values.get("question")), tuple(filter(None, map(_text, given)))
    if not text:
        raise InputError(f"{where} has no `question`. Fill it in, or remove the row.")
    if not answers:
        hint = "A published test set has none: use its dev set." if scoring == "words" else ""
        raise InputError(f"{where} has no `answer`. {hint or 'Fill it in, or remove the row.'}")
    context, context_id = read_context(context_in(values))
    for name, part, limit in (("question", text, MAX_CHARS), ("context", context, MAX_CONTEXT)):
        if len(part) > limit:
            raise InputError(f"{where}: the {name} is over {limit:,} characters. Shorten it.")
    # An id made from the question stays the same when rows are added or sorted.
    id_ = _text(values.get("id")) or f"q-{digest(text + context_id)[:12]}"
    group, split = (_keyword(_text(values.get(name))) for name in ("group", "split"))
    return Question(id_, text, answers, group, split, context, scoring)


def _context(given: str) -> tuple[str, str]:
    text = _text(given)
    return text, text and digest(text)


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
    for place, value in _json_values(text, path):
        if not isinstance(value, dict):
            raise InputError(f'{path}, {place} is not {{"question": "...", "answer": "..."}}.')
        yield place, dict(zip(_columns(value, f"{path}, {place}"), value.values(), strict=True))


def _json_values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """The entries of one JSON document, or else each line."""
    whole = _parsed(text)
    match whole:
        case {"data": list(rows)} if "question" not in whole:
            nested = any(isinstance(row, dict) and "paragraphs" in row for row in rows)
            whole = list(squad_rows(rows, str(path))) if nested else rows
        case json.JSONDecodeError() if re.match(r'\s*(\[|{\s*"(data|version)")', text):
            if whole.msg != "Extra data":
                raise InputError(f"{path} is not valid JSON, or is cut short: {whole}. Mend it.")
    if isinstance(whole, list):
        yield from ((f"entry {number}", value) for number, value in enumerate(whole, 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        if not isinstance(value := _parsed(line), dict):
            raise InputError(
                f"{path}, line {number} is not one JSON object: {one_line(line[:200], 40)} Write "
                'each question on a line of its own, as {"question": "...", "answer": "..."}.'
            )
        yield f"line {number}", value


def _parsed(text: str) -> Any:
    """The value, or the error."""
    try:
        # Numbers stay as they were written: 2.50 is not 2.5 to an exact match.
        return json.loads(text.strip(), parse_float=str, parse_int=str)
    except (ValueError, RecursionError) as error:
        return error


def _csv_rows(text: str, path: Path) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    skipped, delimiter, header = _find_header(lines, path)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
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
                yield f"line {line}", values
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

    def open(self, task: str) -> "_QuestionSession":
        if task not in self._questions:
            raise InputError(f"There is no question with the id {one_line(task, 80)!r}.")
        question = self._questions[task]
        return _QuestionSession(question, self._score or SCORERS[question.scoring])


@dataclass(frozen=True)
class _QuestionSession:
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
