"""One namespace's rules, ready to check calls with. They are sorted again only when they change."""

from collections.abc import Mapping

from mpr.conversations.model import Tool
from mpr.errors import InputError
from mpr.live.reporting import log
from mpr.memory.rules.calls import CallGuard
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.memory.store.snapshot import Snapshot
from mpr.rule import StoredRule


class Rulebook:
    def __init__(self, snapshot: Snapshot, challenge: bool) -> None:
        self.guard = CallGuard(snapshot.executable, challenge)
        self._asked = snapshot.asked
        self._checked: set[frozenset[str]] = set()
        self._reported: set[str] = set()

    def has_asked(self, tool: str) -> bool:
        """Whether a rule for this tool asks a person, or once did."""
        return bool(self._asked & {None, tool})

    def misfits(self, tools: Mapping[str, Tool]) -> list[tuple[StoredRule, str]]:
        """The rules that name a tool or an argument which these tools lack, each with the fault."""
        vocabulary, found = Vocabulary.of_tools(tools), []
        for rule in self.guard.rules if tools else ():
            try:
                check_rule(rule, vocabulary)
            except InputError as error:
                found.append((rule, str(error)))
        return found

    def warn_of_misfits(self, tools: Mapping[str, Tool]) -> None:
        """Only a warning: agents with other tools may share the memory."""
        if (names := frozenset(tools)) in self._checked:
            return
        self._checked.add(names)
        for rule, fault in self.misfits(tools):
            if rule.id not in self._reported:
                self._reported.add(rule.id)
                log.warning("The rule %s does not fit this agent's tools. %s", rule.id, fault)
