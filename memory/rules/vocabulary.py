"""The names and types that a condition may use, and the check of a rule against them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from mpr.conversations.episodes import conversation_of
from mpr.conversations.model import REPLY, Tool
from mpr.conversations.values import maps_in, parse
from mpr.errors import InputError
from mpr.memory.rules.cel import UnknownName, condition, require
from mpr.memory.rules.lookups import only_reads
from mpr.records import Episode, Json, Seen
from mpr.rule import Rule
from mpr.syntax import syntax_of

FACTS = {
    "task": "string: the goal, as it was given",
    "words": "list: the task's words, in lower case",
    "observation": "string: the latest observation",
    "step": "int: how many actions were taken so far",
    "done": "list: the names of the earlier actions that had an effect, in order",
    "last": "string: the name of the previous action, or ''",
    "history": "list: the earlier actions that had an effect, each as {name, args}",
    "offered": "list: the names of the actions on offer now",
    "state": "map: what the environment works out from its observations",
}
ACTION_FACTS = {
    "name": "string: the action's name",
    "text": "string: the whole command",
    "args": "map: role -> argument, as written ('door 2')",
    "kinds": "map: role -> argument without its number ('door')",
    "named": "list: the roles whose kind the task mentions",
    "quoted": "list: the roles whose whole argument the task has word for word, and not only "
    "within a longer one that is on offer",
    "position": "int: its place among the offered actions of its name, from 0",
    "repeats": "int: how often this very command was tried before",
    "recent": "bool: this very command was already tried since the last progress",
    "handled": "list: names of earlier effective actions that involved its first argument",
    "seen": "list: the kinds last seen at the place that it involves",
    "leads": "list: those of `seen` that the task mentions and that nothing was done to yet",
}
CALL_FACTS = {
    "action.name": "string: the tool's name",
    "action.args.ARG": "the argument ARG, as the tool receives it; null if it was left out",
    "action.args.text": "string: the agent's answer, in a rule whose action is (reply)",
    "action.about.ARG": "map: all that earlier results say of the thing that ARG names, which is "
    "an object whose field ARG, or `id`, has this call's value. Each field is from the newest "
    "result that has it. Reading it blocks the call if there is no such object",
    "about(VALUE)": "map: the same for a field of another record, as in "
    "about(action.about.ARG.owner_id).role. Write about(VALUE, 'KEY') if the record has that value "
    "under another name, KEY",
    "results.TOOL": "the newest result of TOOL. Reading it blocks the call if TOOL has not worked",
    "action.sources.ARG": "list: where that value appeared earlier, of 'user', 'tool' and "
    "'system'. Empty means that the agent made it up or worked it out",
    "action.repeats": "int: how often this very call was made before",
    "action.handled": "list: the tools that were already called on the same thing",
    "history": "list: the earlier calls that worked, each as {name, args, result}. A result is "
    "parsed if it is JSON, else text",
    "done": "list: the names of those calls, in order",
    "last": "string: the name of the previous call, or ''",
    "observation": "string: the text of the latest result",
    "said": "list: the user's messages, oldest first",
    "task": "string: the user's latest message",
    "replies": "list: the agent's texts, oldest first",
    "now": "timestamp: the time of the call",
    "context": "map: facts from the application, if it gives any",
}
"""What a model is offered for tool calls. The other facts still work there, for stored rules."""

_TEXT: Json = {"type": "string"}
_TEXTS: Json = {"type": "array", "items": _TEXT}
_INT: Json = {"type": "integer"}
_REPLY = Tool(description="", parameters={"type": "object", "properties": {"text": _TEXT}})


@dataclass(frozen=True)
class Vocabulary:
    """An environment's or an agent's names. None means that they are not known, so any passes."""

    actions: Mapping[str, Sequence[str]] | None = None
    """Action name -> its roles."""
    state: Mapping[str, str] | None = None
    """Key of `state` -> its meaning."""
    tools: Mapping[str, Tool] | None = None
    """The actions' schemas, where they are tools."""
    calls: bool = True
    """Whether the facts of tool calls may exist here."""
    complete: bool = True
    """If not, there may be other tools, so a name is refused only if it looks like a slip."""

    @classmethod
    def of(cls, start: Seen, explained: Mapping[str, str] | None = None) -> "Vocabulary":
        state = dict.fromkeys(start.get("state", {}), "") | dict(explained or {})
        actions = start.get("tools", {}) | syntax_of(start.get("syntax", {})).roles
        return cls(actions or None, state or None, start.get("schemas"), "tools" in start)

    @classmethod
    def of_tools(cls, tools: Mapping[str, Tool], complete: bool = True) -> "Vocabulary":
        roles = {name: list(t["parameters"].get("properties", ())) for name, t in tools.items()}
        return cls(roles or None, None, tools, complete=complete)

    def schema(self, actions: Sequence[str], any_tool: bool = False) -> Json:
        """The facts that a rule for these actions can read, as a JSON schema. With `any_tool`, it
        may name other tools than ours."""
        # Only tools are a closed set: a game's parser may take verbs that its syntax leaves out.
        closed = list(self.tools or ()) if not any_tool else []
        name = {**_TEXT, "enum": [*closed, REPLY, ""], "x-values": "tool"} if closed else _TEXT
        names = {"type": "array", "items": name}
        own = {"name": name, "text": _TEXT, "args": self._arguments(actions)}
        own |= {"kinds": self._arguments(actions, _TEXT), "named": _TEXTS, "repeats": _INT}
        own |= {"recent": {"type": "boolean"}, "handled": names, "seen": _TEXTS, "leads": _TEXTS}
        if self.tools is None:
            own |= {"quoted": _TEXTS, "position": _INT}
        earlier = {"name": name, "args": self._arguments(())}
        state = _closed(dict.fromkeys(self.state, True), "key of state") if self.state else _open()
        facts = {"task": _TEXT, "words": _TEXTS, "observation": _TEXT, "step": _INT, "done": names}
        facts |= {"last": name, "offered": _TEXTS, "state": state}
        if self.calls:
            places = {"type": "array", "items": {**_TEXT, "enum": ["user", "tool", "system"]}}
            own["about"] = self._arguments(actions, _open())
            own["sources"] = self._arguments(actions, places)
            earlier["result"] = {}
            facts |= {"said": _TEXTS, "replies": _TEXTS, "now": {"type": "timestamp"}}
            facts |= {"context": _open(), "about": {"type": "null"}}
            facts["results"] = _closed(dict.fromkeys(closed, True), "tool") if closed else _open()
        facts["history"] = {"type": "array", "items": _closed(earlier, "field of history")}
        return _closed(facts | {"action": _closed(own, "field of action")}, "fact")

    def _arguments(self, actions: Sequence[str], each: Json | None = None) -> Json:
        """A map by argument name. Its values are `each`, or else the arguments themselves."""
        if self.actions is None and tuple(actions) != (REPLY,):
            return _open(each)
        roles = {**(self.actions or {}), REPLY: ["text"]}
        tools = {**(self.tools or {}), REPLY: _REPLY}
        names = actions or list(self.actions or ())
        schemas = [tools[name]["parameters"] for name in names if name in tools]
        fields: Json = {role: each or {} for name in names for role in roles[name]}
        for role in fields if actions and each is None else ():
            given = [s["properties"][role] for s in schemas if role in s.get("properties", ())]
            fields[role] = {"anyOf": given} if given else {}
        closed = _closed(fields, f"argument of {' or '.join(actions) or 'any action'}")
        more = any(s.get("additionalProperties") or "properties" not in s for s in schemas)
        return closed | {"additionalProperties": each or True} if more else closed


def vocabulary_of(episode: Episode, explained: Mapping[str, str] | None = None) -> Vocabulary:
    own = Vocabulary.of(episode["start"], explained)
    conversation = conversation_of(episode)
    if conversation is None:
        return own
    return replace(Vocabulary.of_tools(conversation.get("tools", {})), state=own.state)


def check_rule(rule: Rule, vocabulary: Vocabulary | None = None) -> None:
    """Raise InputError unless the rule compiles, its names exist and its types fit."""
    vocabulary = vocabulary or Vocabulary()
    try:
        _check(rule, vocabulary)
    except UnknownName as error:
        of_a_tool = error.what in ("tool", "action")
        if vocabulary.complete or not (of_a_tool or error.what.endswith("any action")):
            raise
        if any(_is_slip(error.name, known) for known in error.known):
            raise
        other = {error.name if of_a_tool else "another tool": Tool(description="", parameters={})}
        check_rule(rule, Vocabulary.of_tools({**(vocabulary.tools or {}), **other}, complete=False))


def _check(rule: Rule, vocabulary: Vocabulary) -> None:
    if rule.executable and rule.action is None and rule.when is None:
        raise InputError(f"A {rule.effect} rule needs an action, a condition or both.")
    for action in rule.actions:
        if not action:
            raise InputError("A name in `action` is empty. Write it as in `refund, cancel`.")
        if action.casefold().strip("()[]<> ") == "reply" and not action.isidentifier():
            require(action, [REPLY], "name for the reply")
        if vocabulary.actions is not None and not (action == REPLY and vocabulary.calls):
            require(action, vocabulary.actions, "action")
    if rule.when:
        condition(rule.when).check(vocabulary.schema(rule.actions))
        _check_fields(rule, vocabulary.tools or {})


def _check_fields(rule: Rule, tools: Mapping[str, Tool]) -> None:
    """An example may lack optional fields, so only a slip is refused. And a look-up whose result
    nothing describes may give any field."""
    returned = {name: fields_returned(tool) for name, tool in tools.items()}
    if all(fields for name, fields in returned.items() if only_reads(name)):
        known = sorted(set[str]().union(*returned.values()))
        for name in sorted(fields_read(rule)):
            if any(_is_slip(name, each) for each in known):
                require(name, known, "field of a result")


def fields_read(rule: Rule) -> set[str]:
    """The names that it reads in results, at any depth."""
    read: set[str] = set()
    for label in condition(rule.when).labels if rule.when else ():
        match label.replace("[]", "").split("."):
            case ["action", "about", _, *names] | ["history", "result", *names]:
                read.update(names)
            case ["results", _, *names]:
                read.update(names)
            case [record, *names] if record.startswith("about("):
                read.update(names)
    return read


def fields_returned(tool: Tool) -> set[str]:
    """The names in its output schema and its example, at any depth."""
    listed = (each.get("properties") for each in maps_in(tool.get("returns")))
    objects = [*maps_in(tool.get("example")), *(each for each in listed if isinstance(each, dict))]
    return {name for each in objects for name in each}


@lru_cache(maxsize=4096)
def misspelling(when: str, action: str | None, tool: str, schemas: bytes) -> str | None:
    """Why a rule can never work for a call to `tool`: it reads an argument that cannot be there.
    Under `has()` that would let every call pass. `schemas` is as `schemas_of` gives it.

    Agents with other tools may share the memory. So an argument that may be another tool's counts
    only if it is very like one of ours.
    """
    tools = {name: Tool(description="", parameters=each) for name, each in parse(schemas).items()}
    named = Rule(text="-", action=action).actions
    known = [name for name in named if name in tools or name == REPLY]
    if tool not in tools and tool != REPLY:
        return None
    try:
        condition(when).check(Vocabulary.of_tools(tools).schema(known, any_tool=True))
    except UnknownName as error:
        if not error.what.startswith("argument") and error.what != "field":
            return None
        certain = 0 < len(known) == len(named) and not error.what.endswith("any action")
        ours = error.known if named else tools[tool]["parameters"].get("properties", ())
        if certain or any(_is_slip(error.name, name) for name in ours):
            return f"The rule has a mistake, which a person must mend. {error}"
    except InputError:
        pass  # A type that does not fit is found when the condition runs.
    return None


def _is_slip(written: str, known: str) -> bool:
    """Whether two names differ only in case and separators, and in one letter or one swap. A first
    letter is seldom mistyped, and `set_user` is no slip for `get_user`."""
    a, b = (re.sub(r"[\W_]", "", name).casefold() for name in (written, known))
    start = next((n for n in range(len(a)) if a[n] != b[n : n + 1]), len(a))
    left, right = a[start:], b[start:]
    while left and right and left[-1] == right[-1]:
        left, right = left[:-1], right[:-1]
    if len(left) == 2 and left == right[::-1]:
        return True
    other_thing = (left + right).isdigit() or (not start and bool(left and right))
    return max(len(left), len(right)) <= 1 and not other_thing


def _closed(fields: Json, what: str) -> Json:
    return {"type": "object", "properties": fields, "x-keys": what}


def _open(values: Json | None = None) -> Json:
    return {"type": "object", "additionalProperties": values or True}
