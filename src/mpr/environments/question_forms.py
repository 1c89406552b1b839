"""The shapes in which SQuAD, HotpotQA and GSM8K are published, and how each is scored."""

import json
import re
import string
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, Literal

from mpr.errors import InputError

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
