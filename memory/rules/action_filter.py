"""Which of a game's actions may run: those on offer, less what the rules take away."""

from collections.abc import Sequence

from mpr.memory.rules.conditions import Block, blocks, matching
from mpr.memory.rules.game_facts import Situation
from mpr.memory.rules.power import Policy
from mpr.records import Rejection
from mpr.rule import StoredRule


class ActionFilter:
    """A policy applied to one situation."""

    def __init__(self, policy: Policy, situation: Situation) -> None:
        self.policy = policy
        self.situation = situation
        # An episode has no person to ask, so an `ask` rule refuses.
        self._unyielding = [*policy.constraints, *policy.asks]
        self.fired: list[str] = []
        self.yielded: list[str] = []
        self.preferred: StoredRule | None = None
        self._removed_by: dict[str, tuple[StoredRule, str]] = {}
        self.allowed = None if situation.offered is None else self._narrow(situation.offered)

    def check(self, action: str) -> Rejection | None:
        """Why the action may not run, or None if it may."""
        offered = self.situation.offered
        if offered is not None and action not in offered:
            reason = "That action is not possible right now."
            return Rejection(layer="environment", rule=None, reason=reason, facts={})
        if rejection := self.check_constraints(action):
            return rejection
        if offered is None:
            return self._first_block(self.policy.enforced, action)
        if action not in self._removed_by:
            return None
        rule, witness = self._removed_by[action]
        return Block(rule, self.situation.candidate(witness), None).rejection()

    def check_constraints(self, action: str) -> Rejection | None:
        return self._first_block(self._unyielding, action)

    def shadowed(self, action: str) -> list[str]:
        """The advisory rules that would have blocked the action, had they been enforced."""
        candidate = self.situation.candidate(action)
        return [
            rule.id
            for rule in self.policy.shadow
            if blocks(rule, candidate) or self._prefers_another(rule, action)
        ]

    def _first_block(self, rules: Sequence[StoredRule], action: str) -> Rejection | None:
        candidate = self.situation.candidate(action)
        block = next(filter(None, (blocks(rule, candidate) for rule in rules)), None)
        return block.rejection() if block else None

    def _prefers_another(self, rule: StoredRule, action: str) -> bool:
        matches = matching(rule, self.situation) if rule.effect == "prefer" else []
        return bool(matches) and action not in matches

    def _narrow(self, offered: Sequence[str]) -> list[str]:
        left = dict.fromkeys(offered)
        for rule in self._unyielding:
            blocked = matching(rule, self.situation)
            self._remove(left, rule, [action for action in blocked if action in left])
        for rule in self.policy.enforced:
            matches = [action for action in matching(rule, self.situation) if action in left]
            if not matches:
                continue
            if rule.effect == "prefer":
                others = [action for action in left if action not in matches]
                self._remove(left, rule, others, witness=matches[0])
                self.preferred = rule
                break
            if len(matches) < len(left):
                self._remove(left, rule, matches)
            else:
                self.yielded.append(rule.id)
        return list(left)

    def _remove(
        self, left: dict[str, None], rule: StoredRule, actions: list[str], witness: str = ""
    ) -> None:
        """`witness` is the action that made a `prefer` true, whose facts explain the removal."""
        if actions:
            self.fired.append(rule.id)
        for action in actions:
            left.pop(action, None)
            self._removed_by[action] = (rule, witness or action)
