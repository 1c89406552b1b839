"""A game's PDDL as Fast Downward grounds it, kept on disk by content. Runs only inside a worker.

It does without TextWorld, so that a worker that only translates starts at once.
"""

import gc
import hashlib
import json
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import fast_downward

from mpr.config import cache_dir
from mpr.environments.alfworld.games import GameFile
from mpr.files import write_whole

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


def translate(game: GameFile) -> Translation:
    path = _path(game)
    with suppress(OSError, ValueError, TypeError, zlib.error):  # Missing or damaged: make it again.
        return Translation(**json.loads(zlib.decompress(path.read_bytes())))
    translation = _translate(game)
    with suppress(OSError):  # A cache that cannot be written only costs time.
        write_whole(path, zlib.compress(json.dumps(vars(translation)).encode(), 1), parents=True)
    return translation


def prepare(game: GameFile) -> None:
    """Leave the translation on disk. A fault is reported later, by the worker that plays."""
    with suppress(Exception, SystemExit):
        if not _path(game).exists():
            translate(game)


def _path(game: GameFile) -> Path:
    content = json.dumps([_FORMAT, _versions(), game.domain, game.problem]).encode()
    return cache_dir() / "translations" / f"{hashlib.sha256(content).hexdigest()}.json.zz"


@cache
def _versions() -> list[str]:
    return [version("textworld"), version("fast-downward-textworld")]


def _translate(game: GameFile) -> Translation:
    """Of TextWorld's two translations, only this one is needed: the other serves the planner."""
    gc.disable()  # The translator makes many objects, and collecting them as it goes is slow.
    try:
        task, sas = fast_downward.pddl2sas(game.domain, game.problem)
    finally:
        gc.enable()
    # The other entries are costs, distances and each object's equality with itself.
    atoms = (each for each in task.init if getattr(each, "predicate", "=") != "=")
    types: dict[str, list[str]] = {}
    for kind in task.types:
        types.setdefault(kind.name, list(kind.supertype_names))
    return Translation(
        sas=sas,
        types=types,
        objects={each.name: each.type_name for each in task.objects},
        parameters={
            action.name: [(each.name.strip("?"), each.type_name) for each in action.parameters]
            for action in task.actions
        },
        facts=[list(fact) for fact in sorted({(atom.predicate, *atom.args) for atom in atoms})],
    )
