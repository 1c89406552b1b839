"""What is decided between rounds: mining, then a trial of all that waits for one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from mpr.memory.learning.gate import Gate
from mpr.memory.learning.outcomes import promote
from mpr.memory.learning.trial import Contender, OutOfTrials, Play, contend, defend, lead
from mpr.memory.rules.facts import Trail
from mpr.rule import Rule, StoredRule


@dataclass(frozen=True)
class Study:
    gate: Gate
    """For mined rules. Its ledger takes every decision."""
    tasks: Sequence[str]
    play: Play
    review: bool = False

    @property
    def plans(self) -> Sequence[Trail]:
        return [win for win in self.gate.wins if isinstance(win, Trail)]

    def admit(self, mined: Sequence[StoredRule]) -> list[StoredRule]:
        """Pass mined rules through the gate. A known one keeps its record, at its new priority."""
        admitted = []
        for rule in mined:
            known = self.gate.ledger.rules.get(rule.id)
            if known is None or known.status == "retired":
                plain = Rule.model_validate(rule.model_dump(include=set(Rule.model_fields)))
                known = replace(self.gate, source=rule.source).admit(plain)
            elif known.from_miner and known.source != rule.source and not known.approved:
                reason = f"The miner now has it as {rule.source}."
                known = self.gate.ledger.revise(known, "revised", reason, source=rule.source)
            if known is not None and known.active and known.from_miner:
                admitted.append(known.model_copy(update={"priority": rule.priority}))
        return list({rule.id: rule for rule in admitted}.values())

    def try_rules(self, mined: Sequence[StoredRule] | None) -> None:
        """Play the enforced rules against them plus the advisory ones. A new list of mined rules
        stands in for the old one, since its order only makes sense as a whole."""
        learned = [
            rule for rule in self.gate.ledger.executable if rule.active and not rule.constraint
        ]
        holders = [rule for rule in learned if rule.status == "enforced"]
        replaced = {rule.replaces for rule in learned}
        proposal = [
            rule
            for rule in learned
            if (rule.status == "enforced" if rule.approved else rule.id not in replaced)
            and (mined is None or not rule.from_miner or rule.approved)
        ]
        proposal += [rule for rule in mined or () if not rule.approved]
        if not proposal:
            return
        with suppress(OutOfTrials):
            challenger = contend(proposal, self.tasks, self.play, self.plans)
            holder = defend(holders, challenger, self.play)
            # Mined anew from more plans, a list takes over unless it is clearly worse.
            margin = -1 if mined is not None and holders else 1
            adopted = -lead(holder.results, challenger.results) >= margin
            self._settle(holder, challenger, adopted, remined=mined is not None)

    def _settle(
        self, holder: Contender, challenger: Contender, adopted: bool, remined: bool
    ) -> None:
        ledger, actor = self.gate.ledger, self.gate.actor
        winner = challenger if adopted else holder
        episodes = tuple(result.episode for result in challenger.results.values())[:20]
        score = (
            f"Trial with {actor}: {challenger.wins} of {len(self.tasks)} tasks won with the "
            f"proposed set, {holder.wins} of {len(holder.results)} with the set before it."
        )
        for result in winner.results.values():
            ledger.commit.evidence += result.evidence.items()
        for rule in winner.rules if adopted else ():
            self._uphold(rule, winner, score)
        kept = {rule.id for rule in winner.rules}
        for rule in ledger.executable:
            if rule.approved or rule.id in kept:
                continue
            changes = {"episodes": episodes, "actor": actor}
            if rule.id in challenger.dropped and (adopted or rule.status != "enforced"):
                reason = challenger.dropped[rule.id]
                ledger.revise(rule, "retired", reason, status="retired", **changes)
            elif rule.from_miner and remined:
                reason = f"The set that was kept does without it. {score}"
                ledger.revise(rule, "retired", reason, status="retired", **changes)
            elif rule.status == "enforced":
                reason = f"Its revision stood in for it. {score}"
                ledger.revise(rule, "demoted", reason, status="advisory", **changes)

    def _uphold(self, rule: StoredRule, winner: Contender, score: str) -> None:
        ledger = self.gate.ledger
        if rule.approved or ledger.rules[rule.id].status == "retired":
            return
        if ledger.rules[rule.id].priority != rule.priority:
            ledger.revise(rule, "revised", f"Reordered. {score}", priority=rule.priority)
        wins = [r.episode for r in winner.results.values() if r.won and rule.id in r.evidence]
        if wins and (rule.status != "enforced" or rule.actor != self.gate.actor):
            reason = f"{score} It fired in {len(wins)} of those wins."
            promote(ledger, rule, reason, wins, self.gate.actor, self.review)
