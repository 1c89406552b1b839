"""What a training run has seen so far, in the form that the gate and the miner need."""

from collections import Counter, deque
from dataclasses import dataclass, field

from mpr.memory.mining.habits import Habits
from mpr.memory.mining.miner import names_in
from mpr.memory.rules.game_facts import Trail, goal_of
from mpr.records import Episode, Json, Seen
from mpr.rule import StoredRule

MAX_PLANS = 400
RECENT = 20
LOSSES_TO_EXPLORE = 5


@dataclass
class Experience:
    plans: list[Trail] = field(default_factory=list)
    habits: Habits = field(default_factory=Habits)
    recent: deque[Trail] = field(default_factory=lambda: deque(maxlen=RECENT))
    """The latest attempts, whole: they show the detours that plans leave out."""
    goals: dict[str, str] = field(default_factory=dict)
    """Task id -> its goal in words."""
    start: Seen | None = None
    """Any episode's first observation, for the environment's vocabulary."""
    examined: set[str] = field(default_factory=set)
    """Wins that have been made into a plan."""
    draft: list[StoredRule] = field(default_factory=list)
    """The latest mined list. Retries play it, whether or not the memory has it yet."""
    outcomes: Counter[str] = field(default_factory=Counter)
    trials: set[str] = field(default_factory=set)

    def note(self, episode: Episode) -> None:
        self.goals[episode["task"]] = goal_of(episode["start"])
        self.start = self.start or episode["start"]
        self.recent.append(Trail.of(episode))
        self.outcomes[episode["outcome"]] += 1
        self.habits.note(self.recent[-1])

    @property
    def floundering(self) -> bool:
        """Whether the actor has shown that it loses most tasks as things are."""
        return self.outcomes["lost"] >= max(LOSSES_TO_EXPLORE, 2 * self.outcomes["won"])

    def wants(self, task: str) -> bool:
        """One plan a task: a second costs as many replays, and seldom differs."""
        return len(self.plans) < MAX_PLANS and all(plan.task != task for plan in self.plans)

    def add_plan(self, plan: Json) -> Trail:
        trail = Trail.walk(plan["episode"], plan["task"], plan["start"], plan["moves"])
        self.plans.append(trail)
        self.examined.add(trail.episode)
        return trail

    def examples(self, limit: int) -> list[tuple[str, list[str]]]:
        """Plans as goals and actions: one for each combination of action names, longest first."""
        kinds = {(frozenset(names_in([p])), len(p.moments) // 4): p for p in reversed(self.plans)}
        plans = sorted(kinds.values(), key=lambda plan: -len(names_in([plan])))[:limit]
        return [(p.moments[0].situation.task, [m.action for m in p.moments]) for p in plans]
