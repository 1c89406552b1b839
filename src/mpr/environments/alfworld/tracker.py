"""What a player can tell from the text and its own effective actions. No hidden fact gets here."""

import re
from typing import Any

from mpr.environments.alfworld.commands import Commands
from mpr.syntax import Action, kind_of

STATE_FACTS = {
    "holding": "The kind of object in hand, such as 'pen', or '' with empty hands.",
    "holding_id": "The very object in hand, such as 'pen 1', or ''.",
    "at": "The kind of place last gone to, such as 'shelf', or '' at the start.",
    "at_id": "The very place last gone to, such as 'shelf 2', or ''.",
    "treated": "Names of the '... with ...' actions done so far to the object in hand (a list).",
}
_THING = re.compile(r"[\w-]+ \d+\b")


class Tracker:
    def __init__(self, commands: Commands, opening: str) -> None:
        self._commands = commands
        self._places = set(_THING.findall(opening))
        self._holding = self._at = ""
        self._done: dict[str, list[str]] = {}
        self._contents: dict[str, list[str]] = {}

    def state(self) -> dict[str, Any]:
        done = self._done.get(self._holding, [])
        return {
            "holding": kind_of(self._holding),
            "holding_id": self._holding,
            "at": kind_of(self._at),
            "at_id": self._at,
            "treated": [name for name in done if self._commands.kinds[name] == "treat"],
        }

    def follow(self, action: Action, text: str) -> tuple[bool, dict[str, list[str]]]:
        """Note an action that took effect. Returns whether it was progress, and its sightings."""
        kind = self._commands.kinds.get(action.name, "other")
        thing = action.args.get("object", "")
        place = action.args.get("place") or action.args.get("thing", "")
        contents = None
        if kind == "take":
            self._holding = thing
            if place in self._contents:
                contents = [other for other in self._contents[place] if other != thing]
        elif kind == "put":
            self._holding = ""
            contents = list(dict.fromkeys([*self._contents.get(place, []), thing]))
        elif kind == "go":
            self._at = place
        if not thing and place in self._places:
            contents = self._listed(place, text)
        if contents is not None:
            self._contents[place] = contents
        progress = bool(thing) and action.name not in self._done.setdefault(thing, [])
        if progress:
            self._done[thing].append(action.name)
        return progress, {} if contents is None else {place: list(contents)}

    def _listed(self, place: str, text: str) -> list[str] | None:
        """What follows the last mention of a place. None where no list does, as when it is shut."""
        rest = re.split(rf"\b{re.escape(place)}\b", text)[-1]
        things = _THING.findall(rest)
        return things if things or self._commands.empty in rest else None
