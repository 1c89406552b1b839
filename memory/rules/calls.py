"""What the rules say of a call to a real tool."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Literal

from mpr.memory.rules.conditions import STOPPING, Block, blocks, reads
from mpr.memory.rules.power import ON_REAL_TOOLS, policy_for
from mpr.memory.rules.scene import Scene
from mpr.rule import StoredRule

# The facts that no other call of the same message can change. `context` is not among them, since
# it may be a look-up in what those calls write to.
_TIMELESS: set[tuple[str, ...]] = {
    (name,) for name in ("task", "words", "said", "replies", "now", "state", "offered")
}
_TIMELESS |= {("action", field) for field in ("name", "text", "args", "kinds", "named")}


@dataclass(frozen=True)
class Hold:
    """Why a call may not simply run."""

    power: Literal["forbid", "challenge", "ask"]
    blocks: Sequence[Block]


class _ByTool:
    def __init__(self, rules: Iterable[StoredRule]) -> None:
        self.all = [rule for rule in rules if rule.effect in STOPPING]
        names = {rule.action for rule in self.all}
        self._named: dict[str | None, list[StoredRule]] = {name: [] for name in (*names, None)}
        for rule in self.all:
            for name in self._named if rule.action is None else [rule.action]:
                self._named[name].append(rule)

    def blocks(self, scene: Scene) -> Iterable[Block]:
        rules = self._named.get(scene.name, self._named[None])
        return filter(None, map(blocks, rules, repeat(scene)))


class CallGuard:
    """With `challenge`, the rules that no person has approved hold a call once."""

    def __init__(self, rules: Iterable[StoredRule], challenge: bool = False) -> None:
        policy = policy_for(rules, ON_REAL_TOOLS, actor="")
        self._forbids = _ByTool([*policy.constraints, *policy.enforced])
        self._asks = _ByTool(policy.asks)
        self._advisory = _ByTool(policy.shadow)
        self._challenge = challenge
        self.rules = [*self._forbids.all, *self._asks.all, *self._advisory.all]
        acting = self.rules if challenge else [*self._forbids.all, *self._asks.all]
        self._ordered = {rule.action for rule in acting if _depends_on_order(rule)}

    def hold(self, scene: Scene, may_challenge: bool = True) -> Hold | None:
        """A person is asked last, so never about a call that the model would have taken back."""
        if block := next(iter(self._forbids.blocks(scene)), None):
            return Hold("forbid", [block])
        lessons = self.shadow(scene) if self._challenge and may_challenge else []
        if lessons and not _is_made_again(scene):
            return Hold("challenge", lessons)
        asks = list(self._asks.blocks(scene))
        return Hold("ask", asks) if asks else None

    def shadow(self, scene: Scene) -> list[Block]:
        """What the rules that only advise would have done."""
        if scene.cleared_by is self:
            return []
        found = list(self._advisory.blocks(scene))
        scene.cleared_by = None if found else self
        return found

    def running_now(self, names: Sequence[str]) -> int | None:
        """How many of one message's calls may start, or None if their order does not matter.

        They run at once, and none sees the others. So a call under a rule that reads the past
        runs only alone: the batch is cut before it or, if it comes first, after it.
        """
        first = next((i for i, name in enumerate(names) if self._ordered & {None, name}), None)
        return None if first is None else max(first, 1)


def _is_made_again(scene: Scene) -> bool:
    for entry in reversed(scene.past):
        event = entry.event
        if event["type"] == "call" and (event["status"] == "challenged" or entry.worked):
            same = (event["name"], event["args"]) == (scene.name, scene.call["args"])
            if same:
                return not entry.worked
    return False


def _depends_on_order(rule: StoredRule) -> bool:
    return any(not _TIMELESS & {path[:1], path[:2]} for path in reads(rule))
