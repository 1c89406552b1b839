"""Removes repeated work from TextWorld and Fast Downward. Runs only inside a worker."""

import re
import struct
import tempfile
from copy import copy
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import fast_downward
from fast_downward import interface
from textworld.envs.pddl import textgen
from textworld.envs.pddl.logic import GameLogic
from textworld.logic import Rule

GOAL_MARK = "MPR_GOAL"
# Plain words only, which the grammar passes on as they are.
_GOAL = re.compile(r'(?<="Your task is to: )\w+(?: \w+)*(?=\.?")')


def install() -> None:
    """Parse each template and query once, and copy no deeper than anything is changed."""
    parse = lru_cache(maxsize=2048)(textgen._parse_and_convert)
    textgen._parse_and_convert = lambda text, rule_name, trace=False: _shallow(
        parse(text, rule_name=rule_name)
    )
    textgen.deepcopy = _shallow
    textgen.check_flag = lambda name: False
    Rule.parse_conjunctive_query = lru_cache(maxsize=512)(Rule.parse_conjunctive_query)


def _shallow(value: Any) -> Any:
    if isinstance(value, dict):
        return value.copy()
    if isinstance(value, list):
        return [_shallow(item) for item in value]
    if isinstance(value, textgen.Symbol):
        twin = object.__new__(type(value))
        twin.__dict__.update(value.__dict__)
        return twin
    return value


def shared_logic(grammar: str) -> tuple[Any, str]:
    """Games' grammars differ only in their goal. So one is parsed with `GOAL_MARK` in its place,
    and this returns a copy of it, and the words that the mark stands for."""
    goals = _GOAL.findall(grammar)
    if len(goals) != 1 or GOAL_MARK in grammar:
        return copy(_parsed(grammar)), GOAL_MARK
    return copy(_parsed(_GOAL.sub(GOAL_MARK, grammar))), goals[0]


@lru_cache(maxsize=4)
def _parsed(grammar: str) -> Any:
    return GameLogic(domain="", grammar=grammar)


def forget_facts() -> None:
    """TextWorld interns every fact for ever. Facts compare by value, so the table may go."""
    import_module("mementos.core")._memento_cache.clear()


def load_library() -> Any:
    """A private copy of Fast Downward, which holds one game in its global variables."""
    original = interface.DOWNWARD_LIB_PATH
    with tempfile.NamedTemporaryFile() as file:
        file.write(_loadable_part(original))
        file.flush()
        interface.DOWNWARD_LIB_PATH = file.name
        try:
            return fast_downward.load_lib()
        finally:
            interface.DOWNWARD_LIB_PATH = original


@lru_cache(maxsize=1)
def _loadable_part(path: str) -> bytes:
    """All but 1 MB of the library's 34 is debugging data, which the loader never reads."""
    data = Path(path).read_bytes()
    if not data.startswith(b"\x7fELF\x02\x01"):  # 64-bit, little-endian
        return data
    (table,) = struct.unpack_from("<Q", data, 32)
    size, count = struct.unpack_from("<HH", data, 54)
    segments = (struct.unpack_from("<8xQ16xQ", data, table + i * size) for i in range(count))
    return data[: max(offset + length for offset, length in segments)]
