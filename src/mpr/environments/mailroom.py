"""A tiny game that needs no extra: Studio's default where ALFWorld is not installed."""

from mpr.environment import Observation

TOWNS = ("Bergen", "Cork", "Ghent", "Lyon", "Porto", "Turin")
SYNTAX = {name: [name + " {town}"] for name in ("stamp", "post")}


class Mailroom:
    """Post the letter for one town. Nobody says that it needs a stamp."""

    name = "mailroom"
    replay_safe = True

    def tasks(self) -> list[str]:
        return list(TOWNS)

    def open(self, task: str) -> "_Desk":
        return _Desk(task)


class _Desk:
    def __init__(self, town: str) -> None:
        self._town = town
        self._unstamped = sorted([town, TOWNS[TOWNS.index(town) - 1]])
        self._posts = [f"post {each}" for each in self._unstamped]

    def reset(self) -> Observation:
        text = f"Post the letter for {self._town}."
        return Observation(text=text, actions=self._offered(), syntax=SYNTAX)

    def step(self, action: str) -> Observation:
        if action not in self._offered():
            return Observation(text="Nothing happens.", actions=self._offered(), no_effect=True)
        name, town = action.split()
        if name == "stamp":
            self._unstamped.remove(town)
            return Observation(text="It has a stamp now.", actions=self._offered(), progress=True)
        if town in self._unstamped:
            return Observation(text="The letter comes back for lack of a stamp.", done=True)
        return Observation(text=f"It reaches {town}.", won=town == self._town, done=True)

    def _offered(self) -> list[str]:
        return self._posts + [f"stamp {town}" for town in self._unstamped]
