"""Copy ALFWorld games with objects, places and the clean/heat/cool verbs as nonsense words.

A word always gets the same stand-in, so rules carry from game to game but prior knowledge does
not. Folder names stay, since the agent never sees them.
"""

import argparse
import hashlib
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

from mpr.environments.alfworld import games
from mpr.errors import InputError

TREATMENTS = frozenset({"clean", "heat", "cool", "hot", "cold"})
_TYPE = re.compile(r"\b([A-Z][A-Za-z]*)Type\b")
_ID = re.compile(r"\b([A-Z][A-Za-z]*)(_bar_\w+)")
_GOAL = re.compile(r'(?<=Your task is to: )[^"]*')


def nonsense(word: str) -> str:
    digest = hashlib.sha256(word.lower().encode()).digest()
    alphabets = ["bdfgklmnprstvz", "aeiou"] * 3 + ["bdfgklmnprstvz"]
    return "".join(letters[digest[i] % len(letters)] for i, letters in enumerate(alphabets))


def vocabulary(game: games.GameFile) -> frozenset[str]:
    """The words that change in this game."""
    kinds = _TYPE.findall(game.problem) + [_shown(*found) for found in _ID.findall(game.problem)]
    return TREATMENTS | {kind.lower() for kind in kinds}


def rename_text(text: str, words: frozenset[str]) -> str:
    return re.sub(r"\b[a-z]+\b", lambda w: nonsense(w[0]) if w[0] in words else w[0], text)


def rename_game(game: games.GameFile) -> games.GameFile:
    grammar = _GOAL.sub(lambda goal: rename_text(goal[0], vocabulary(game)), game.grammar)
    return replace(
        game,
        domain=_rename_pddl(game.domain),
        problem=_rename_pddl(game.problem),
        grammar=rename_text(grammar, TREATMENTS),
    )


def _shown(kind: str, rest: str) -> str:
    """The engine shows `Sink_bar_..._bar_SinkBasin` as a sinkbasin."""
    return f"{kind}basin" if "basin" in rest.lower() else kind


def _rename_pddl(text: str) -> str:
    text = _ID.sub(lambda m: nonsense(_shown(m[1], m[2])) + re.sub("(?i)basin", "", m[2]), text)
    return _TYPE.sub(lambda m: f"{nonsense(m[1])}Type", text)


def rename_games(source: Path, target: Path) -> int:
    root, splits = games.root_and_splits(source)
    target = target.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists. Name a new or empty folder.")
    tasks = [task for split in splits for task in games.playable_tasks(root / split)]
    for task in tasks:
        game = rename_game(games.read_game(root / task.id / games.GAME_FILE))
        path = target / games.RELEASE / task.id / games.GAME_FILE
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(game.as_json()))
    return len(tasks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    try:
        print(rename_games(arguments.source, arguments.target), "games written")
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
