"""A game's command syntax, read from its own grammar and domain.

Commands are told apart by their shape and never by their words, so renamed games read alike.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from mpr.environments.alfworld.games import GameFile

Kind = Literal["go", "take", "put", "treat", "use", "other"]

PUT_FORMS = (
    "move {object} to {place}",
    "put {object} in/on {place}",
    "put {object} in {place}",
    "put {object} on {place}",
)
_TEMPLATE = re.compile(r'\baction\s+([\w-]+)\s*\{\s*template\s*::\s*"([^"]*)"')
_SLOT = re.compile(r"\[?\{(\w+)[^{}]*\}\]?")
_EMPTY = re.compile(r'"list_empty"\s*:\s*\[\s*\{\s*"rhs"\s*:\s*"([^"]*)"')


@dataclass(frozen=True)
class Commands:
    forms: dict[str, list[str]]
    kinds: dict[str, Kind]
    empty: str
    """What the game says in place of an empty list."""


@dataclass(frozen=True)
class _Command:
    template: str
    slots: list[str]
    types: list[str]
    effect: str

    @property
    def relates(self) -> bool:
        """Its effect makes or breaks a relation between its two arguments."""
        return len(self.slots) == 2 and f" ?{self.slots[0]} ?{self.slots[1]})" in self.effect


def read_commands(game: GameFile) -> Commands:
    """Raises ValueError for a game that is not ALFWorld's kind."""
    forms, kinds = _read(game.domain, tuple(_TEMPLATE.findall(game.grammar)))
    empty = _EMPTY.search(game.grammar)
    return Commands(forms, kinds, empty[1] if empty else "nothing")


@lru_cache(maxsize=8)
def _read(
    domain: str, templates: tuple[tuple[str, str], ...]
) -> tuple[dict[str, list[str]], dict[str, Kind]]:
    bodies = _action_bodies(domain)
    commands = [
        _command(template, bodies[name.lower()])
        for name, template in templates
        if name.lower() in bodies and template.strip()
    ]
    place = next((command.types[1] for command in commands if command.relates), None)
    if place is None:
        raise ValueError("its grammar and domain have no command that moves an object")
    forms: dict[str, list[str]] = {}
    kinds: dict[str, Kind] = {}
    for command in commands:
        kind, form = _kind(command, place), _form(command, place)
        name = "put" if kind == "put" else form.split()[0]
        known = forms.setdefault(name, [])
        either = re.sub(r"\{\w+\}", "{thing}", form)
        if len(command.slots) == 1 and known and re.sub(r"\{\w+\}", "{thing}", known[0]) == either:
            known[0], kinds[name] = either, "other"  # One wording serves objects and places.
        else:
            known.append(form)
            kinds.setdefault(name, kind)
    if "put" in forms:
        forms["put"] = list(dict.fromkeys([*forms["put"], *PUT_FORMS]))
    return forms, kinds


def _action_bodies(domain: str) -> dict[str, str]:
    text = " ".join(re.sub(r";.*", "", domain).lower().split())
    text = text.replace("( ", "(").replace(" )", ")")
    return dict(re.findall(r"\(:action (\S+) (.*?)(?=\(:action |$)", text))


def _command(template: str, body: str) -> _Command:
    slots = [slot.lower() for slot in _SLOT.findall(template)]
    types = dict(re.findall(r"\?(\w+) - ([\w-]+)", body.partition(":precondition")[0]))
    effect = body.partition(":effect")[2]
    return _Command(template, slots, [types.get(slot, "") for slot in slots], effect)


def _kind(command: _Command, place: str) -> Kind:
    if command.relates:
        removes = rf"\(not \(\S+ \?{command.slots[0]} \?{command.slots[1]}\)"
        return "take" if re.search(removes, command.effect) else "put"
    if len(command.slots) == 2:
        return "treat"
    if command.types == [place]:
        moves = re.search(r"\(not \(\S+ \?\w+ \?\w+\)", command.effect)
        return "go" if moves else "other"
    return "use" if command.slots else "other"


def _form(command: _Command, place: str) -> str:
    things = iter(("object", "tool"))
    roles = iter("place" if kind == place else next(things, "thing") for kind in command.types)
    return _SLOT.sub(lambda _: f"{{{next(roles)}}}", command.template)
