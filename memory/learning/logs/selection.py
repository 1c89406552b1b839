"""Putting all that was proposed from a history before the gate, best first."""

from collections.abc import Sequence
from dataclasses import replace

from mpr.memory.learning.gate import Gate
from mpr.memory.learning.ledger import Ledger
from mpr.memory.learning.logs.groups import Group, rules_of
from mpr.memory.learning.merit import History, weight
from mpr.memory.rules.vocabulary import Vocabulary
from mpr.rule import Rule

MINED_FROM = 200
"""The miner charges a rule for its own search. The gate still takes it for one of this many."""


def select(
    ledger: Ledger,
    history: History,
    vocabulary: Vocabulary,
    groups: Sequence[Group],
    mined: Sequence[Rule],
) -> None:
    """A model's rules go first, since a rule with a reason is likelier to hold than a pattern."""
    gate = Gate(ledger, vocabulary, "model", "logs", "", (), history=history)
    first = [rule for group in groups for rule in rules_of(group, 0)]
    # Repairs are fitted to the verdicts, so only first drafts can show that the model knows better.
    if not history.bears_out(first, {id for group in groups for id in group["seen"]}):
        drafts = (rule for group in groups for draft in group["drafts"] for rule in draft)
        gate = replace(gate, tried=len({(rule["action"], rule["when"]) for rule in drafts}))

    def admit(gate: Gate, rule: Rule) -> None:
        caught = [history.trails[id] for id in sorted(history.stopped([rule]))]
        replace(gate, seen_in=[trail for trail in caught if not trail.passed]).admit(rule)

    def promise(rule: Rule) -> float:
        gain = history.gain(rule, ledger.stopping)
        return (weight(gain.failed_stopped, gain.failed_tasks) + 0.1) / (gain.passed_stopped + 0.5)

    waiting = [rule for group in groups for rule in rules_of(group)]
    while waiting:
        waiting.remove(best := max(waiting, key=promise))
        admit(gate, best)
    for rule in mined:
        admit(replace(gate, source="mined", tried=MINED_FROM), rule)
    for group in groups:
        failed = [history.trails[id] for id in group["seen"] if not history.trails[id].passed]
        for text in group["advice"]:
            replace(gate, seen_in=failed).admit(Rule(text=text))
        for problem in group["problems"]:
            ledger.note(None, "", "rejected", f"Not well-formed: {problem}")
