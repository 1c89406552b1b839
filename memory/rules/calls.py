"""Which rules hold a call to a real tool, or a reply."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from mpr.conversations.model import REPLY, Event, Tool, ToolCall
from mpr.errors import InputError
from mpr.memory.rules.call_facts import CallFacts, reply_call
from mpr.memory.rules.conditions import STOPPING, Block, blocks, concerns, reads
from mpr.memory.rules.power import ON_REAL_TOOLS, policy_for
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.rule import StoredRule

__all__ = ["CallRules", "Hold", "reply_call"]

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

    @property
    def rule_ids(self) -> list[str]:
        return [block.rule_id for block in self.blocks if block.rule_id]


class CallRules:
    """With `challenge`, the rules that no person has approved hold a call once.

    `events` are all that came before the call, and `partial` says that some earlier ones are lost.
    With `tools`, a rule that reads an argument which the tool cannot have holds the call.
    """

    def __init__(self, rules: Iterable[StoredRule], challenge: bool = False) -> None:
        stopping = [rule for rule in rules if rule.effect in STOPPING]
        policy = policy_for(stopping, ON_REAL_TOOLS, actor="")
        self._forbids = [*policy.constraints, *policy.enforced]
        self._asks, self._advisory, self._challenge = policy.asks, policy.shadow, challenge
        self.rules = [*self._forbids, *self._asks, *self._advisory]
        self._acting = self.rules if challenge else [*self._forbids, *self._asks]

    def hold(
        self,
        call: ToolCall,
        events: Sequence[Event],
        may_challenge: bool = True,
        tools: Mapping[str, Tool] | None = None,
        partial: bool = False,
    ) -> Hold | None:
        """A person is asked last, so never about a call that the model would have taken back."""
        facts = CallFacts.of(call, events, tools, partial)
        if forbidden := list(_blocks(self._forbids, facts)):
            return Hold("forbid", forbidden)
        lessons = list(_blocks(self._advisory, facts)) if self._challenge and may_challenge else []
        if lessons and not _was_challenged(facts):
            return Hold("challenge", lessons)
        asks = list(_blocks(self._asks, facts))
        return Hold("ask", asks) if asks else None

    def shadow(
        self,
        call: ToolCall,
        events: Sequence[Event],
        tools: Mapping[str, Tool] | None = None,
        partial: bool = False,
    ) -> list[str]:
        """The ids of the rules that only advise, and would have held the call."""
        facts = CallFacts.of(call, events, tools, partial)
        return [rule.id for rule in self._advisory if blocks(rule, facts)]

    def reads_past(self, tool: str | None = None) -> bool:
        """Whether another call could change what the rules say of a call to this tool, or any."""
        rules = (rule for rule in self._acting if tool is None or concerns(rule, tool))
        return any(map(_depends_on_order, rules))

    def running_now(self, names: Sequence[str]) -> int | None:
        """How many of one message's calls may start, or None if their order does not matter.

        They run at once, and none sees the others. So a call under a rule that reads the past
        runs only alone: the batch is cut before it or, if it comes first, after it.
        """
        first = next((i for i, name in enumerate(names) if self.reads_past(name)), None)
        return None if first is None else max(first, 1)

    def may_hold_reply(
        self, events: Sequence[Event] | None = None, tools: Mapping[str, Tool] | None = None
    ) -> bool:
        """False only if no reply could be held after these events, whatever its text."""
        rules = [rule for rule in self._acting if concerns(rule, REPLY)]
        if events is None or not rules:
            return bool(rules)
        any_reply: ToolCall = {**reply_call(""), "cut_args": ["text"]}
        return any(_blocks(rules, CallFacts.of(any_reply, events, tools)))

    def misfits(self, tools: Mapping[str, Tool]) -> list[tuple[StoredRule, str]]:
        """The rules that name a tool or an argument which these tools lack, each with the fault."""
        vocabulary, found = Vocabulary.of_tools(tools), []
        for rule in self.rules if tools else ():
            try:
                check_rule(rule, vocabulary)
            except InputError as error:
                found.append((rule, str(error)))
        return found


def _blocks(rules: Iterable[StoredRule], facts: CallFacts) -> Iterator[Block]:
    return (block for rule in rules if (block := blocks(rule, facts)))


def _was_challenged(facts: CallFacts) -> bool:
    """The very same call, since it last worked. A reply is seldom worded alike twice, so any reply
    since the user last spoke will do."""
    for entry in reversed(facts.past):
        event = entry.event
        if facts.name == REPLY and entry.by == "user":
            break
        if event["type"] == "call" and (event["status"] == "challenged" or entry.worked):
            same = facts.name == REPLY or event["args"] == facts.call["args"]
            if same and event["name"] == facts.name:
                return not entry.worked
    return False


def _depends_on_order(rule: StoredRule) -> bool:
    return any(not _TIMELESS & {path[:1], path[:2]} for path in reads(rule))
