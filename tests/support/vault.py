"""A tiny, instant, replay-safe environment for tests: fetch a named gem from one of three rooms."""

from mpr import Observation
from mpr.environment import Task

ROOMS = ["room 1", "room 2", "room 3"]
GEMS = ["ruby", "opal", "jade"]
SYNTAX = {
    "enter": ["enter {place}"],
    "grab": ["grab {object}"],
    "leave": ["leave"],
    "jump": ["jump"],
    "wait": ["wait"],
}


class Vault:
    """Task `opal-1` is won by: enter room 3, grab opal 1, leave. Leaving without it loses."""

    name = "vault"
    replay_safe = True
    fallback = "wait"

    def __init__(self, layouts=3):
        self.layouts = layouts
        self.executed = []

    def tasks(self):
        return [Task(id=f"{gem}-{n}", group=gem) for n in range(self.layouts) for gem in GEMS]

    def open(self, task):
        return Visit(task, self.executed)


class Visit:
    def __init__(self, task, executed):
        self.gem, shift = task.split("-")
        self.rooms = {ROOMS[(i + int(shift)) % 3]: f"{gem} 1" for i, gem in enumerate(GEMS)}
        self.at = self.held = ""
        self.executed = executed

    def reset(self):
        goal = f"Fetch the {self.gem}, then go."
        return self.see(f"You face room 1, room 2 and room 3. {goal}", task=goal, syntax=SYNTAX)

    def step(self, action):
        self.executed.append(action)
        if action not in self.offered():
            return self.see("That does nothing.", no_effect=True)
        name, _, thing = action.partition(" ")
        if name == "enter":
            self.at = thing
            return self.see(f"In {thing} you see {self.rooms.get(thing, 'dust')}.")
        if name == "grab":
            self.held = self.rooms.pop(self.at).split()[0]
            return self.see(f"You grab {thing}.", progress=True)
        if name == "leave":
            return self.see("You leave.", done=True, won=self.held == self.gem)
        return self.see(f"You {name}.")

    def offered(self):
        grab = [f"grab {self.rooms[self.at]}"] if self.at in self.rooms and not self.held else []
        enter = [f"enter {room}" for room in ROOMS if room != self.at]
        return [*enter, *grab, "leave", "jump", "wait"]

    def see(self, text, **fields):
        return Observation(text=text, actions=self.offered(), state={"held": self.held}, **fields)
