"""What the actor has been seen to do and to find, in wins and losses alike."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from mpr.memory.rules.game_facts import Facts, Moment, Trail
from mpr.syntax import kind_of


class Look(NamedTuple):
    """The first sight of one place in one task."""

    kind: str
    steps: int
    """The actions on that place that it took to see what is there."""
    found: frozenset[str]


def _sets() -> defaultdict[str, set[str]]:
    return defaultdict(set)


@dataclass
class Habits:
    tried: defaultdict[str, set[str]] = field(default_factory=_sets)
    """Action name -> the tasks in which it was taken."""
    offered: dict[str, defaultdict[str, set[str]]] = field(default_factory=dict)
    """Action name -> role -> the kinds that were on offer in it."""
    breadth: Counter[str] = field(default_factory=Counter)
    """The most actions of each name that were on offer at once."""
    met: defaultdict[str, set[str]] = field(default_factory=_sets)
    """Task -> the kinds that its actions were offered on."""
    lasting: set[str] = field(default_factory=set)
    """Names of actions that have made progress, or ended an episode as a loss."""
    enabling: set[str] = field(default_factory=set)
    """Names of actions that have changed what is on offer."""
    needs: dict[str, set[str]] = field(default_factory=dict)
    """Action name -> the names that had been done whenever it came on offer."""
    named: defaultdict[str, set[str]] = field(default_factory=_sets)
    """Action name -> the roles in which it was offered on something that the task names."""
    quoted: set[str] = field(default_factory=set)
    """Names of actions that were offered on something that the task quotes."""
    uses: Counter[str] = field(default_factory=Counter)
    reveals: Counter[str] = field(default_factory=Counter)
    """Uses that first showed what is at a place, or first offered an action on some thing."""
    place_role: dict[str, str] = field(default_factory=dict)
    """Action name -> the role of the place that it showed."""
    looks: dict[tuple[str, str], Look] = field(default_factory=dict)
    """By task and place."""

    @property
    def revealing(self) -> set[str]:
        return {name for name, count in self.reveals.items() if count >= self.uses[name] / 4}

    @property
    def searching(self) -> set[str]:
        """Names of actions that only reveal things."""
        return self.revealing - self.lasting

    def note(self, trail: Trail) -> None:
        listed, things, before = set[str](), set[str](), ""
        for moment in trail.moments:
            situation, result = moment.situation, moment.result
            self.breadth |= Counter({key: len(each) for key, each in situation.by_name.items()})
            known = len(things)
            for about in map(situation.about, sorted(set(situation.offered or ()) - listed)):
                self._note_offer(trail.task, about, set(situation.facts["done"]))
                things.update(map(str, about["args"].values()))
            listed.update(situation.offered or ())
            if before and len(things) > known:
                self.reveals[before] += 1

            name = before = situation.syntax.parse(moment.action).name
            self.tried[name].add(trail.task)
            self.uses[name] += 1
            if result.get("progress") or (result.get("done") and not result.get("won")):
                self.lasting.add(name)
            if result.get("actions") != situation.offered:
                self.enabling.add(name)
            if result.get("sightings", {}).keys() - situation.sightings.keys():
                self.reveals[name] += 1
                before = ""  # It is counted now, whatever it has put on offer.
                self._note_sights(trail.task, moment)

    def _note_offer(self, task: str, about: Facts, done: set[str]) -> None:
        self.needs[about["name"]] = self.needs.get(about["name"], done) & done
        roles = self.offered.setdefault(about["name"], _sets())
        for role, kind in about["kinds"].items():
            roles[role].add(kind)
        self.met[task].update(about["kinds"].values())
        self.named[about["name"]].update(about["named"])
        if about["quoted"]:
            self.quoted.add(about["name"])

    def _note_sights(self, task: str, moment: Moment) -> None:
        known, sightings = moment.situation.sightings, moment.result["sightings"]
        about = moment.situation.about(moment.action)
        for role, value in about["args"].items():
            place = str(value)
            if place in sightings and place not in known and not moment.result.get("progress"):
                self.place_role[about["name"]] = role
                steps = len({about["name"], *about["handled"]})
                found = frozenset(map(kind_of, sightings[place]))
                self.looks.setdefault((task, place), Look(kind_of(place), steps, found))
