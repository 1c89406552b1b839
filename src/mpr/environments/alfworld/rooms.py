"""Furnished rooms for practice games, from the alfworld package's floor plans. Worker only."""

import json
from dataclasses import dataclass, field
from importlib.resources import files
from random import Random

from alfworld.gen import constants

FITS: dict[str, set[str]] = constants.VAL_RECEPTACLE_OBJECTS
ABLE: dict[str, set[str]] = constants.VAL_ACTION_OBJECTS


@dataclass(frozen=True)
class Place:
    id: str
    kind: str
    spot: str

    @property
    def openable(self) -> bool:
        return self.kind in constants.OPENABLE_CLASS_SET


@dataclass(frozen=True)
class Thing:
    id: str
    kind: str
    place: Place


@dataclass
class Room:
    places: list[Place]
    things: list[Thing] = field(default_factory=list)

    def add(self, kind: str, place: Place, rng: Random) -> Thing:
        # The engine numbers things in the order of their ids, which must not give the goal away.
        thing = Thing(f"{kind}_bar_{rng.randrange(1000):03}_bar_{len(self.things)}", kind, place)
        self.things.append(thing)
        return thing

    def homes(self, kind: str) -> list[Place]:
        return [place for place in self.places if kind in FITS[place.kind]]

    def problem(self, goal: str) -> str:
        spots = sorted({place.spot for place in self.places})
        place_kinds = sorted(set(FITS) - constants.MOVABLE_RECEPTACLES_SET)
        thing_kinds = sorted(constants.OBJECTS_SET - set(place_kinds))
        objects = [
            "agent1 - agent",
            *(f"{kind}Type - rtype" for kind in place_kinds),
            *(f"{kind}Type - otype" for kind in thing_kinds),
            *(f"{spot} - location" for spot in ["loc_bar_start", *spots]),
            *(f"{place.id} - receptacle" for place in self.places),
            *(f"{thing.id} - object" for thing in self.things),
        ]
        facts = [f"({fact})" for fact in self._facts()]
        sections = ["(:objects", *objects, ")", "(:init", *facts, ")", f"(:goal {goal})"]
        return "\n".join(["(define (problem practice)", "(:domain alfred)", *sections, ")"])

    def _facts(self) -> list[str]:
        facts = ["atLocation agent1 loc_bar_start"]
        kinds = {thing.kind for thing in self.things}
        for kind in sorted({place.kind for place in self.places}):
            facts += [f"canContain {kind}Type {each}Type" for each in sorted(FITS[kind] & kinds)]
        for place in self.places:
            facts.append(f"receptacleType {place.id} {place.kind}Type")
            facts.append(f"receptacleAtLocation {place.id} {place.spot}")
            if place.openable:
                facts.append(f"openable {place.id}")
        for thing in self.things:
            facts.append(f"objectType {thing.id} {thing.kind}Type")
            facts.append(f"inReceptacle {thing.id} {thing.place.id}")
            facts.append(f"objectAtLocation {thing.id} {thing.place.spot}")
            facts += [f"{able.lower()} {thing.id}" for able in ABLE if thing.kind in ABLE[able]]
            if thing.kind not in ABLE["Toggleable"]:
                facts.append(f"pickupable {thing.id}")
            if thing.kind in constants.MOVABLE_RECEPTACLES_SET:
                facts.append(f"isReceptacleObject {thing.id}")
        return facts


def floor_plan(split: str, rng: Random) -> tuple[list[Place], list[str]]:
    """A plan's places and its kinds of object. Training and test games share no plan."""
    numbers = constants.TRAIN_SCENE_NUMBERS if split == "train" else constants.TEST_SCENE_NUMBERS
    layouts, name = files("alfworld") / "gen" / "layouts", f"FloorPlan{rng.choice(numbers)}"
    poses = json.loads((layouts / f"{name}-openable.json").read_text())
    kinds = json.loads((layouts / f"{name}-objects.json").read_text())
    places = [_place(key, pose) for key, pose in sorted(poses.items())]
    usable = [place for place in places if place.kind in FITS]
    return usable, sorted(set(kinds) & constants.OBJECTS_SET)


def _place(key: str, pose: list[float]) -> Place:
    kind = key.partition("|")[0] + ("Basin" if key.endswith("Basin") else "")
    return Place(_mangle(key), kind, _mangle("|".join(["loc", *map(str, pose)])))


def _mangle(key: str) -> str:
    """An id as ALFWorld writes it in PDDL."""
    marks = {"|": "_bar_", "-": "_minus_", "+": "_plus_", ".": "_dot_", ",": "_comma_"}
    return "".join(marks.get(character, character) for character in key)
