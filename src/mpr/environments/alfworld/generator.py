"""Writes a practice game in a room from the alfworld package's floor plans, and proves on the
engine that it can be won. Runs only inside a worker.

The proof is thrown away: the file holds what an official game file holds, and no walkthrough.
"""

import json
from dataclasses import dataclass, field
from importlib.resources import files
from random import Random

from alfworld.gen import constants
from alfworld.gen.goal_library import gdict

from mpr.environments.alfworld.engine import Engine, Game, History
from mpr.environments.alfworld.games import GameFile, Practice

FITS: dict[str, set[str]] = constants.VAL_RECEPTACLE_OBJECTS
ABLE: dict[str, set[str]] = constants.VAL_ACTION_OBJECTS
# Size -> the most places, and the objects for each place.
_SIZES = {"small": (5, 1.0), "medium": (12, 1.5), "full": (60, 2.0)}
_LAMP_STANDS = ("Desk", "DiningTable", "Dresser", "SideTable")
_ATTEMPTS = 500


@dataclass(frozen=True)
class Receptacle:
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
    place: Receptacle


@dataclass
class Room:
    places: list[Receptacle]
    things: list[Thing] = field(default_factory=list)

    def add(self, kind: str, place: Receptacle, rng: Random) -> Thing:
        # The engine numbers things in the order of their ids, which must not give the goal away.
        thing = Thing(f"{kind}_bar_{rng.randrange(1000):03}_bar_{len(self.things)}", kind, place)
        self.things.append(thing)
        return thing

    def homes(self, kind: str) -> list[Receptacle]:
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


def floor_plan(split: str, rng: Random) -> tuple[list[Receptacle], list[str]]:
    """A plan's places and its kinds of object. Training and test games share no plan."""
    numbers = constants.TRAIN_SCENE_NUMBERS if split == "train" else constants.TEST_SCENE_NUMBERS
    layouts, name = files("alfworld") / "gen" / "layouts", f"FloorPlan{rng.choice(numbers)}"
    poses = json.loads((layouts / f"{name}-openable.json").read_text())
    kinds = json.loads((layouts / f"{name}-objects.json").read_text())
    places = [_place(key, pose) for key, pose in sorted(poses.items())]
    usable = [place for place in places if place.kind in FITS]
    return usable, sorted(set(kinds) & constants.OBJECTS_SET)


def _place(key: str, pose: list[float]) -> Receptacle:
    kind = key.partition("|")[0] + ("Basin" if key.endswith("Basin") else "")
    return Receptacle(_mangle(key), kind, _mangle("|".join(["loc", *map(str, pose)])))


def _mangle(key: str) -> str:
    """An id as ALFWorld writes it in PDDL."""
    marks = {"|": "_bar_", "-": "_minus_", "+": "_plus_", ".": "_dot_", ",": "_comma_"}
    return "".join(marks.get(character, character) for character in key)


@dataclass(frozen=True)
class _Treatment:
    verb: str
    appliance: str
    result: str


_TREATMENTS = {
    "pick_clean_then_place_in_recep": _Treatment("clean", "SinkBasin", "isClean"),
    "pick_heat_then_place_in_recep": _Treatment("heat", "Microwave", "isHot"),
    "pick_cool_then_place_in_recep": _Treatment("cool", "Fridge", "isCool"),
}


@dataclass(frozen=True)
class _Draft:
    room: Room
    wanted: list[Thing]
    target: Receptacle
    treatment: _Treatment | None
    lamp: Thing | None


def generate(practice: Practice, engine: Engine) -> GameFile:
    rng = Random(practice.id)
    data = files("alfworld") / "data"
    for _ in range(_ATTEMPTS):
        if (draft := _draft(practice, rng)) is None:
            continue
        sentence = rng.choice(gdict[practice.task_type]["templates"]).format(
            obj=draft.wanted[0].kind,
            recep=draft.target.kind,
            toggle=draft.lamp.kind if draft.lamp else "",
        )
        file = GameFile(
            domain=(data / "alfred.pddl").read_text(),
            grammar=(data / "alfred.twl2").read_text().replace("UNKNOWN GOAL", sentence.lower()),
            problem=draft.room.problem(_goal(draft)),
        )
        if _proved(engine.try_out(file), _solution(draft)):
            return file
    raise RuntimeError(f"no solvable game for {practice.id} in {_ATTEMPTS} attempts")


def _draft(practice: Practice, rng: Random) -> _Draft | None:
    """None where the floor plan that was drawn does not suit the task."""
    places, kinds = floor_plan(practice.split, rng)
    treatment = _TREATMENTS.get(practice.task_type)
    lamps = [kind for kind in kinds if kind in ABLE["Toggleable"]]
    lit = practice.task_type == "look_at_obj_in_light"
    appliances = [place for place in places if treatment and place.kind == treatment.appliance]
    if (treatment and not appliances) or (lit and not lamps):
        return None
    most, density = _SIZES[practice.size]
    room = Room(_some_places(places, appliances[:1], most, rng))
    kinds = [kind for kind in kinds if room.homes(kind) and kind not in lamps]
    target = rng.choice(room.places)
    if lit:
        choices = kinds if target.kind in _LAMP_STANDS else []
    else:
        choices = [kind for kind in kinds if kind in FITS[target.kind]]
    if treatment:
        choices = [kind for kind in choices if kind in ABLE[f"{treatment.verb.title()}able"]]
    if not choices or (treatment and target.kind == treatment.appliance):
        return None
    kind = rng.choice(choices)
    homes = [place for place in room.homes(kind) if lit or place.kind != target.kind]
    if not homes:
        return None
    needed = 2 if practice.task_type == "pick_two_obj_and_place" else 1
    copies = needed + rng.randrange(1 if practice.size == "small" else 3)
    wanted = [room.add(kind, _home(homes, rng), rng) for _ in range(copies)][:needed]
    lamp = room.add(rng.choice(lamps), target, rng) if lit else None
    if others := [other for other in kinds if other != kind]:
        for other in rng.choices(others, k=round(density * len(room.places))):
            room.add(other, _home(room.homes(other), rng), rng)
    return _Draft(room, wanted, target, treatment, lamp)


def _some_places(
    places: list[Receptacle], kept: list[Receptacle], most: int, rng: Random
) -> list[Receptacle]:
    """One place of each kind comes first, or a small kitchen would be all cabinets."""
    order = kept + [place for place in rng.sample(places, len(places)) if place not in kept]
    firsts = {place.kind: place for place in reversed(order)}
    return sorted(order, key=lambda place: firsts[place.kind] != place)[:most]


def _home(homes: list[Receptacle], rng: Random) -> Receptacle:
    """Most things lie in the open, as in the official games."""
    return rng.choices(homes, [1 if place.openable else 4 for place in homes])[0]


def _goal(draft: _Draft) -> str:
    kind = draft.wanted[0].kind
    if draft.lamp:
        return (
            "(and (exists (?t - object ?r - receptacle ?a - agent ?l - location) (and "
            f"(objectType ?t {draft.lamp.kind}Type) (isToggled ?t) (inReceptacle ?t ?r) "
            "(receptacleAtLocation ?r ?l) (atLocation ?a ?l))) "
            f"(exists (?o - object ?a - agent) (and (objectType ?o {kind}Type) (holds ?a ?o))))"
        )
    slots = [f"?o{i}" for i in range(len(draft.wanted))]
    parts = [f"(receptacleType ?r {draft.target.kind}Type)"]
    parts += [f"(objectType {slot} {kind}Type) (inReceptacle {slot} ?r)" for slot in slots]
    if draft.treatment:
        parts.append(f"({draft.treatment.result} ?o0)")
    if len(slots) == 2:
        parts.append("(not (= ?o0 ?o1))")
    return f"(and (exists (?r - receptacle {' '.join(slots)} - object) (and {' '.join(parts)})))"


def _solution(draft: _Draft) -> list[str]:
    """Commands with ids in braces. Those that turn out to be needless just have no effect."""

    def visit(place: Receptacle) -> list[str]:
        return [f"go to {{{place.id}}}", f"open {{{place.id}}}"]

    steps = []
    for thing in draft.wanted:
        steps += [*visit(thing.place), f"take {{{thing.id}}} from {{{thing.place.id}}}"]
        if treatment := draft.treatment:
            appliance = next(p for p in draft.room.places if p.kind == treatment.appliance)
            steps += [*visit(appliance), f"{treatment.verb} {{{thing.id}}} with {{{appliance.id}}}"]
        steps += visit(draft.target)
        if draft.lamp:
            steps.append(f"use {{{draft.lamp.id}}}")
        else:
            steps.append(f"move {{{thing.id}}} to {{{draft.target.id}}}")
    return steps


def _proved(game: Game, solution: list[str]) -> bool:
    history: History = ()
    if game.play(history, None)["won"]:
        return False
    for step in solution:
        command = step.lower().format(**game.names)
        if game.play(history, command)["effective"]:
            history += (command,)
    return bool(game.play(history, None)["won"])
