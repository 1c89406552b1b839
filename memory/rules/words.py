"""Texts as words."""

import re


def words_of(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.lower()))


def mentions(task: str, kind: str) -> bool:
    wanted = " ".join(words_of(kind))
    return bool(wanted) and f" {wanted} " in f" {' '.join(words_of(task))} "
