"""What a model is told when a rule holds its call: the rule, the values behind it, all that is
missing, and what to do next. The sentences are short and literal, for the sake of small models."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

from mpr.conversations.model import REPLY, Conversation, Event, Tool, ToolCall
from mpr.conversations.redaction import Redactor
from mpr.memory.rules.call_facts import RUNNING, TOO_LONG, TOO_OLD
from mpr.memory.rules.calls import Hold
from mpr.memory.rules.cel import Cause, Node, Unknown, condition
from mpr.memory.rules.conditions import Block, reads
from mpr.memory.rules.lookups import Entry, comparable, name_parts, only_reads, stem
from mpr.records import Rejection
from mpr.text import quoted

MAX_RULES, MAX_VALUE = 8, 80
_ORDERS = ("<", "<=", ">", ">=")
_ARGUMENTS, _RECORDS = ("action.args.",), ("action.about.", "about(", "results.")
_TOOL_NAMES = ("done", "done[]", "history[].name", "action.handled", "action.handled[]", "last")


def rejection_of(
    hold: Hold, call: ToolCall, events: Sequence[Event], tools: Mapping[str, Tool] | None = None
) -> Rejection:
    """Its `reason` is for the model, and holds no secret and nothing of the host's `context`.
    Among `events`, mark as `cut` each result that the model was not shown whole."""
    rejection = hold.blocks[0].rejection()
    rejection["reason"] = _Refusal(call, events, tools or {}).of(hold)
    if len(hold.rule_ids) > 1:
        rejection["rules"] = hold.rule_ids
    return rejection


def reminder_of(
    hold: Hold | None, call: ToolCall, events: Sequence[Event], tools: Mapping[str, Tool]
) -> str:
    """For a call that was held earlier, and that `hold` would hold now. Empty if there is no news.

    It is a plain order: given a choice, a small model says that the call has been made.
    """
    refusal = _Refusal(call, events, tools)
    if hold is None:
        return quoted(f"Next {refusal.repeat()}.")
    reason = refusal.of(hold)
    # A call that was only put off gets its refusal, and the record of that, if it is made again.
    if hold.power == "ask" or (refusal.final and "rejection" not in call):
        return ""
    return "" if reason in (call["result"] or "") else reason


def step_of(
    hold: Hold | None, call: ToolCall, events: Sequence[Event], tools: Mapping[str, Tool]
) -> str:
    """The one call that would take a held call further. Empty if no call would."""
    refusal = _Refusal(call, events, tools)
    if hold is None:
        return quoted(refusal.repeat())
    refusal.of(hold)
    step = next(iter(refusal.steps), "") if hold.power == "forbid" and not refusal.final else ""
    return quoted(step) if step.startswith("call ") else ""


class _Refusal:
    def __init__(self, call: ToolCall, events: Sequence[Event], tools: Mapping[str, Tool]) -> None:
        self.call, self.events, self.tools = call, events, tools
        self.worked = [entry for entry in map(Entry, events) if entry.worked]
        self.hidden = any(entry.event.get("cut") for entry in self.worked)
        """The rules may have read more of some result than the model was shown."""
        self.sentences: list[str] = []
        self.steps: list[str] = []
        self.final = False
        """Whether some rule holds the call for a reason that no step would take away."""

    def of(self, hold: Hold) -> str:
        for block in hold.blocks[:MAX_RULES]:
            self._explain(block, hold.power)
        ending = self._next_steps(hold.power) if hold.power != "ask" else []
        return quoted(" ".join([*dict.fromkeys(self.sentences), *ending]))

    def repeat(self) -> str:
        """The call itself, as a step. Some of its arguments alone would pass for all of them."""
        name, args = self.call["name"], self.call["args"]
        shown = {key: self._shown(key, value) for key, value in args.items()}
        given = [f"{key} {value}" for key, value in shown.items() if value]
        if len(given) < len(args):
            given.append("the other arguments as before" if given else "the same arguments")
        return f"call {name} with {_listed(given)}" if given else f"call {name}"

    def _explain(self, block: Block, power: str) -> None:
        text, causes, before = block.rule.text, block.causes, len(self.steps)
        start = len(self.sentences)
        if block.awaits:
            self.steps.append(f"wait for the result of {_listed(block.awaits)}")
        else:
            self._unknowns(block, causes)
            # Until the look-up, nobody knows whether the rule applies. A small model that is shown
            # it all the same recites it to the user, and stops.
            if block.unknown is not None and self.steps[before:] and power == "forbid":
                return
            self._earlier_calls(block, causes)
        # A number that was worked out may give away what it was worked out from.
        private = bool(causes) and any(map(self._is_private, condition(block.rule.when).labels))
        values = [each for cause in causes for each in self._values(cause, private)]
        self.sentences[start:start] = [text if text[-1] in ".!?。" else f"{text}.", *values]
        self.final |= len(self.steps) == before

    def _next_steps(self, power: str) -> list[str]:
        """A step comes last where it can, since a small model acts on the last sentence."""
        is_reply, steps = self.call["name"] == REPLY, ", and ".join(dict.fromkeys(self.steps))
        first = [f"First {steps}."] if steps else []
        if is_reply and not self.final:
            return [f"{steps[0].upper()}{steps[1:]} now."]
        if is_reply:
            return [
                *first,
                "That answer was not sent, so write another.",
                "Say only what has really been done.",
            ]
        if not self.final or power == "challenge":
            return first
        ending = "Do not just try again. Do what the rule says, or tell the user why you cannot."
        return [*first, ending]

    # The values behind it

    def _values(self, cause: Cause, private: bool) -> Iterator[str]:
        test = cause.test
        if isinstance(cause.result, Unknown) or self.call["name"] == REPLY:
            return
        labels = [node.label for node in test.walk() if node.label]
        if self.hidden and any(label.startswith(_RECORDS) for label in labels):
            return
        private = private or self.hidden
        if test.op == "call" and test.value in _ORDERS:
            left, right = (cause.value_of(arg) for arg in test.args)
            sides = [self._side(arg, cause.value_of(arg), private) for arg in test.args]
            if sides[0] and sides[1]:
                if _field(test.args[0]) == _field(test.args[1]) and test.args[0].label:
                    sides = [
                        f"{_whose(a)} {side}" for a, side in zip(test.args, sides, strict=True)
                    ]
                relation = (
                    "more than" if left > right else "less than" if left < right else "equal to"
                )
                yield f"Here {sides[0]} is {relation} {sides[1]}."
                return
        # Where an argument must equal a record's field, that field is the right answer to a check.
        checks = any(label.startswith((*_ARGUMENTS, "said", "task")) for label in labels)
        if checks and not all(
            label.startswith("action.args") or label == "action" for label in labels
        ):
            return
        for node, value in cause.read():
            wanted = str(node.label).startswith(_ARGUMENTS if checks else _RECORDS)
            if wanted and (shown := self._shown(_field(node), value)):
                yield f"Here {_field(node)} is {shown}."

    def _side(self, node: Node, value: Any, private: bool) -> str | None:
        """One side of a comparison of amounts, if it may be shown."""
        shown = self._shown(_field(node), value) if type(value) in (int, float) else None
        if isinstance(value, timedelta):
            shown = f"{round(value / timedelta(hours=1), 1):g} hours"
        if not shown or node.op == "literal":
            return shown
        if node.op == "field" and (node.label or "").startswith((*_ARGUMENTS, *_RECORDS)):
            return f"{_field(node)} ({shown})"
        counted = node.args[0].label if (node.op, node.value) == ("call", "size") else None
        if private or (counted or "").startswith("action.sources"):
            return None
        if counted:
            return f"the number of {_field(node.args[0])} ({shown})"
        labels = [each.label for each in node.walk() if each.label]
        if isinstance(value, timedelta) and labels[:1] == ["now"] and labels[1:]:
            return f"the time since {labels[1].rpartition('.')[2]} ({shown})"
        names = {"+": "the total", "sum": "the total", "size": "the count"}
        return f"{names[node.value]} ({shown})" if node.value in names else shown

    def _shown(self, name: str, value: Any) -> str | None:
        """A short, simple value that is no secret."""
        if type(value) not in (str, int, float, bool) or len(str(value)) > MAX_VALUE:
            return None
        if self._redactor.value(value, name) != value:
            return None
        return f"{value:.12g}" if type(value) is float else json.dumps(value, ensure_ascii=False)

    def _is_private(self, label: str) -> bool:
        name = label.rpartition(".")[2]
        return label.startswith("context") or self._redactor.value("any", name) != "any"

    @cached_property
    def _redactor(self) -> Redactor:
        """It only tells which values would be masked, so any key will do."""
        whole = Conversation(id="", events=[*self.events, self.call], tools=dict(self.tools))
        return Redactor(key=b"-").knowing(whole)

    # What is missing

    def _unknowns(self, block: Block, causes: Sequence[Cause]) -> None:
        doubts = [cause.result for cause in causes if not self._missing(cause)]
        if block.unknown is not None and not any(isinstance(c.result, Unknown) for c in causes):
            doubts.append(block.unknown)
        for doubt in doubts:
            if isinstance(doubt, Unknown):
                self._doubt(doubt)

    def _missing(self, cause: Cause) -> bool:
        """Add what the test lacks, and how to get it. False if nothing is plainly lacking."""
        before = len(self.sentences) + len(self.steps)
        # A test that something is there, and which holds the call, is not asking for it.
        lacks = isinstance(cause.result, Unknown) or not cause.sense
        for node, value in cause.read():
            path = str(node.label).split(".")
            if isinstance(value, Unknown) and value.missing and lacks:
                self._absent(node, value.missing.split("."), cause)
            elif path[:2] == ["action", "sources"] and type(value) is list and not value:
                self.sentences.append(f"This `{path[2]}` is in no message and no result.")
                self.steps.append(f"get the true `{path[2]}` from the user or from a tool")
        return len(self.sentences) + len(self.steps) > before

    def _absent(self, node: Node, missing: list[str], cause: Cause) -> None:
        links = [each for each in node.walk() if (each.op, each.label) == ("about", missing[0])]
        if links:
            base = links[-1]
            key, value, rest = base.value, cause.value_of(base.args[1]), missing[1:]
        elif missing[:2] == ["action", "about"] and missing[2] in self.call["args"]:
            key, value, rest = missing[2], self.call["args"][missing[2]], missing[3:]
        else:
            if missing[0] == "results" and len(missing) == 2:
                self.steps.append(self._call_to(missing[1], self.call["args"]))
            return
        if value is None:
            self.sentences.append(f"No `{key}` was given.")
            return
        what = f"the `{rest[-1]}` of" if rest else "a record with"
        self.sentences.append(f"No result so far shows {what} this `{key}`.")
        suppliers = self._suppliers(key, _field(node))
        known = self.call["args"] if self.hidden else {**self.call["args"], key: value}
        tried = {entry.call["name"] for entry in self._given(value) if entry.call}
        if untried := [name for name in suppliers if name not in tried]:
            self.steps.append(self._call_to(untried[0], known, key))
        elif not suppliers:
            self.steps.append(f"look up this `{key}`")

    def _given(self, value: Any) -> list[Entry]:
        return [entry for entry in self.worked if comparable(value) in entry.arguments.values()]

    def _suppliers(self, key: str, field: str) -> list[str]:
        """The tools that may give a record by this key, best first. A small model does as it is
        told, so a tool is named only if it plainly changes nothing."""
        ours, found = stem(key), []
        for name, tool in self.tools.items():
            if name == self.call["name"]:
                continue
            if not (only_reads(name) or only_reads(tool["description"].partition(" ")[0])):
                continue
            takes = [stem(each) for each in tool["parameters"].get("properties", ())]
            named = bool(ours) and any(word.startswith(ours) for word in name_parts(name))
            gives = f'"{field}"' in json.dumps([tool.get("returns"), tool.get("example")])
            if ours in takes or (named and (not takes or "" in takes)) or gives:
                found.append((not gives, not named, len(name_parts(name)), len(takes), name))
        return [each[-1] for each in sorted(found)]

    def _earlier_calls(self, block: Block, causes: Sequence[Cause]) -> None:
        """The agent is not sent to make a false claim true, nor to choose among ways to change
        something. There it is only told what has not happened."""
        wanted = [(cause.decisive, list(self._tools_wanted(cause, block))) for cause in causes]
        any_one = [tool for decisive, tools in wanted if decisive for tool in tools]
        is_claim = self.call["name"] == REPLY and ("action", "args", "text") in reads(block.rule)
        for tools in filter(
            None, [any_one, *(tools for decisive, tools in wanted if not decisive)]
        ):
            choices = list(dict.fromkeys(tools))
            if is_claim or (len(choices) > 1 and not any(map(only_reads, choices))):
                self.sentences.append(f"No call to {' or '.join(choices)} has worked.")
            else:
                self.steps.append(self._call_to(max(choices, key=only_reads), self.call["args"]))

    def _tools_wanted(self, cause: Cause, block: Block) -> Iterator[str]:
        """The tools whose absence from the past is what holds the call."""
        test, facts = cause.test, block.candidate.facts
        counts_none = test.op == "call" and test.value in ("==", "<", "<=") and cause.sense
        counts_none = (
            counts_none and type(count := cause.value_of(test.args[0])) is int and not count
        )
        denied = test.op == "all" or (test.op, test.value) == ("call", "!=")
        if isinstance(cause.result, Unknown) or not (counts_none or cause.sense == denied):
            return
        subjects = ("action.handled", "history[].args")
        on_this = any((node.label or "").startswith(subjects) for node in test.walk())
        for node in test.walk():
            labels = {arg.label for arg in node.args}
            if node.op != "call" or labels.isdisjoint(_TOOL_NAMES):
                continue
            made = (
                () if "last" in labels else facts["action"]["handled"] if on_this else facts["done"]
            )
            for name in (each.value for each in node.walk() if each.op == "literal"):
                offered = name in self.tools if self.tools else isinstance(name, str)
                if offered and name not in made and name != self.call["name"]:
                    yield name

    def _call_to(self, tool: str, known: Mapping[str, Any], key: str | None = None) -> str:
        """With the arguments that this call already tells. `key` is what its `id` stands for."""
        values = {stem(name): (name, value) for name, value in known.items()}
        values |= {"": (key, known[key])} if key and key in known else {}
        parameters = self.tools[tool]["parameters"] if tool in self.tools else {}
        given = []
        for name in parameters.get("properties", ()):
            ours, value = values.get(stem(name), ("", None))
            if self._shown(ours, value) and (shown := self._shown(name, value)):
                given.append(f"{name} {shown}")
        return f"call {tool} with {_listed(given)}" if given else f"call {tool}"

    def _doubt(self, doubt: Unknown) -> None:
        reason = doubt.reason
        if link := re.fullmatch(r"about\((.+)\)", doubt.missing or ""):
            self.sentences.append(f"No result so far shows a record for each `{link[1]}`.")
            how = next((f"call {name} for" for name in self._suppliers(link[1], "")), "look up")
            self.steps.append(f"{how} each `{link[1]}`")
            return
        if (doubt.missing or "").startswith("context"):
            reason = "The application gave no `context` for this call, or not all of it."
        self.sentences.append(f"The rule cannot be evaluated, so it blocks. {reason}")
        if doubt.unseen == TOO_OLD:
            self.steps.append("look up again what this call is about")
        elif doubt.unseen == TOO_LONG:
            self.steps.append("look up what this call is about in a way that gives a short result")
        elif doubt.unseen == RUNNING:
            self.steps.append("wait for that result")


def _field(node: Node) -> str:
    return str(node.label).rpartition(".")[2]


def _whose(node: Node) -> str:
    return "this call's" if str(node.label).startswith(_ARGUMENTS) else "the record's"


def _listed(items: Sequence[str]) -> str:
    return " and ".join(dict.fromkeys(items))
