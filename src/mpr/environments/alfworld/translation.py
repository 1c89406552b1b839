"""A game's PDDL as Fast Downward grounds it, kept on disk by content. Runs only inside a worker."""

import gc
import hashlib
import json
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any
from unittest.mock import patch

import fast_downward
from textworld.envs.pddl.logic import PddlState

from mpr.cache import cache_dir, write_whole
from mpr.environments.alfworld.games import GameFile

_FORMAT = 1


@dataclass(frozen=True)
class Translation:
    sas: str
    types: dict[str, list[str]]
    """Each type with its parents."""
    objects: dict[str, str]
    """Each object with its type."""
    parameters: dict[str, list[tuple[str, str]]]
    """Each action with the names and types of its parameters."""
    facts: list[list[str]]
    """The facts at the start, each a predicate and its arguments."""


def translate(game: GameFile, logic: Any, library: Any) -> Translation:
    content = json.dumps([_FORMAT, _versions(), game.domain, game.problem]).encode()
    path = cache_dir() / "translations" / f"{hashlib.sha256(content).hexdigest()}.json.zz"
    with suppress(OSError, ValueError, TypeError, zlib.error):  # Missing or damaged: make it again.
        return Translation(**json.loads(zlib.decompress(path.read_bytes())))
    translation = _translate(game, logic, library)
    with suppress(OSError):  # A cache that cannot be written only costs time.
        write_whole(path, zlib.compress(json.dumps(vars(translation)).encode(), 1))
    return translation


@cache
def _versions() -> list[str]:
    return [version("textworld"), version("fast-downward-textworld")]


def _translate(game: GameFile, logic: Any, library: Any) -> Translation:
    stock = fast_downward.pddl2sas

    def once(domain: str, problem: str, verbose: bool, optimize: bool = False) -> Any:
        """The optimised translation serves only the planner, which is never run."""
        return (None, "") if optimize else stock(domain, problem)

    gc.disable()  # The translator makes many objects, and collecting them as it goes is slow.
    try:
        with patch.object(fast_downward, "pddl2sas", once):
            state = PddlState(library, game.problem, logic)
    finally:
        gc.enable()
    return Translation(
        sas=state.sas,
        types={kind.name: list(kind.parents) for kind in logic.types},
        objects=state.name2type,
        parameters={
            name: [(each.name.strip("?"), each.type_name) for each in action.parameters]
            for name, action in state._actions.items()
        },
        facts=sorted([fact.name, *fact.names] for fact in state.facts),
    )
