"""The small tests that the miner builds conditions from, each in CEL and in words.

They come from the shapes of the facts and the names seen in plans, never from knowing a domain.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mpr.memory.rules.game_facts import Facts, Trail
from mpr.text import with_article

MIN_TASKS = 2
CUE_PURITY = 0.8
MAX_CUE_WORDS = 4
_FILLERS = {"the", "and", "some", "with", "for", "from", "them", "then", "that", "this", "into"}


@dataclass(frozen=True, eq=False)
class Literal:
    cel: str
    words: str
    test: Callable[[Facts], Any]
    """Over the facts of the step or, if `of_action`, over those of one action."""
    of_action: bool = False
    naming: bool = False
    """It asks whether the task names one of the action's arguments."""
    cue: bool = False
    """It asks whether the task has the words by which some tasks ask for an action."""
    familiar: bool = False
    """It asks whether an earlier action involved the same thing."""


LEADS = Literal(
    "size(action.leads) > 0",
    "something that the task names was seen there, untouched",
    lambda about: about["leads"],
    True,
)
UNTRIED = Literal(
    "action.repeats == 0", "it was not tried before", lambda about: not about["repeats"], True
)
LISTED_FIRST = Literal(
    "action.position == 0", "it is the first one listed", lambda about: not about["position"], True
)
NO_REPEAT = Literal(
    "!action.recent",
    "it was not tried since the last progress",
    lambda about: not about["recent"],
    True,
)


def kind_in(role: str, kinds: Sequence[str]) -> Literal:
    test = f"in {json.dumps(list(kinds))}" if kinds[1:] else f"== {_cel(kinds[0])}"
    words = f"the {role} is {with_article(_either(kinds))}"
    return Literal(f"action.kinds.{role} {test}", words, partial(_is, role, frozenset(kinds)), True)


def asks_for(things: Sequence[str]) -> Literal:
    cel = f"words.exists(w, w in {json.dumps(list(things))})"
    return Literal(cel, f"the task names {_either(things)}", partial(_says, frozenset(things)))


def first_time(name: str) -> Literal:
    return _negated(_handled(name), f"it was not involved in an earlier `{name}`")


def cues(plans: Sequence[Trail]) -> dict[str, Literal]:
    """For each action that only some tasks need: the words by which those tasks give it away."""
    words = {plan.task: set(plan.moments[0].situation.facts["words"]) for plan in plans}
    kinds = {
        word for _, about in _offered(plans) for word in map(str.lower, about["kinds"].values())
    }
    usable = {w for each in words.values() for w in each if len(w) > 2} - kinds - _FILLERS
    having = {word: {task for task in words if word in words[task]} for word in sorted(usable)}
    needing: dict[str, set[str]] = {}
    for plan in plans:
        for moment in plan.moments:
            if moment.result.get("progress"):
                name = moment.situation.about(moment.action)["name"]
                needing.setdefault(name, set()).add(plan.task)
    found = {}
    for name, tasks in sorted(needing.items()):
        if len(tasks) <= len(words) / 2 and (cover := _cover(name, tasks, having)):
            found[name] = Literal(
                " || ".join(f"{_cel(word)} in words" for word in cover).join(
                    "()" if cover[1:] else ("", "")
                ),
                "the task says " + " or ".join(f"'{word}'" for word in cover),
                partial(_says, frozenset(cover)),
                cue=True,
            )
    return found


def step_literals(
    plans: Sequence[Trail], cued: Mapping[str, Literal], searching: Collection[str]
) -> list[Literal]:
    """Tests that are the same for every action of a step. Plans leave out most uses of the
    `searching` actions, so no test here or below asks whether one of those was done."""
    moments = [moment for plan in plans for moment in plan.moments]
    literals = [*_state_literals([moment.situation.facts["state"] for moment in moments])]
    names = {moment.situation.about(moment.action)["name"] for moment in moments}
    for name in sorted(names.difference(searching)):
        done = _member(name, "done", f"`{name}` has been done")
        literals += [done, undone := _negated(done, f"no `{name}` has been done yet")]
        if cue := cued.get(name):
            literals += [cue, _both(cue, undone)]
    return literals


def action_literals(
    name: str, plans: Sequence[Trail], searching: Collection[str], with_kinds: bool = True
) -> list[Literal]:
    """Tests that tell apart the actions with this name."""
    offered = [about for _, about in _offered(plans) if about["name"] == name]
    literals = []
    # Where the actions are tools, a rule reads the facts of a call, with no `quoted` or `position`.
    commands = all(plan.moments[0].situation.tools is None for plan in plans)
    for role in sorted({role for about in offered for role in about["args"]}):
        if commands and any(role in about["quoted"] for about in offered):
            quoted = _member(role, "action.quoted", f"the task quotes the {role}")
            literals.append(replace(quoted, naming=True))
        named = _member(role, "action.named", f"the task names the {role}")
        unnamed = _negated(named, f"the task does not name the {role}")
        literals += [replace(named, naming=True), unnamed]
    earlier = {done for about in offered for done in about["handled"]}
    for done in sorted(earlier.difference(searching)):
        literals += [_handled(done), first_time(done)]
    if not with_kinds:
        return literals
    literals += [LEADS, LISTED_FIRST] if commands else [LEADS]
    if name not in searching:
        literals.append(UNTRIED)
    taken = {
        (plan.task, role, kind)
        for plan in plans
        for moment in plan.moments
        if (about := moment.situation.about(moment.action))["name"] == name
        for role, kind in about["kinds"].items()
        if is_name(role)
    }
    for (role, kind), tasks in sorted(Counter(each[1:] for each in taken).items()):
        if tasks >= MIN_TASKS:
            literals.append(kind_in(role, [kind]))
    return literals


def _state_literals(states: Sequence[Facts]) -> Iterator[Literal]:
    seen = set()
    for key in sorted({key for state in states for key in state if is_name(key)}):
        values = [state.get(key) for state in states]
        pattern = tuple(map(bool, values))
        if all(isinstance(value, list) for value in values):
            for item in sorted({i for value in values for i in value or () if isinstance(i, str)}):
                has = _member(item, f"state.{key}", f"`{key}` includes '{item}'")
                yield from (has, _negated(has, f"`{key}` does not include '{item}'"))
        elif pattern not in seen and all(isinstance(value, str | bool) for value in values):
            seen.add(pattern)
            empty = "''" if isinstance(values[0], str) else "false"
            is_set = partial(_state_value, key)
            yield Literal(f"state.{key} != {empty}", f"`{key}` is set", is_set)
            yield Literal(f"state.{key} == {empty}", f"`{key}` is empty", partial(_not, is_set))


def _cover(name: str, tasks: set[str], having: Mapping[str, set[str]]) -> list[str]:
    """A few words that between them mark all these tasks, and hardly any other."""
    pure = [word for word, its in having.items() if len(its & tasks) >= CUE_PURITY * len(its)]
    # A task that uses the action's own name is taken to ask for it, until plans show otherwise.
    cover = [name] if name in pure or name not in having else []
    left = tasks - having.get(name, set()) if cover else set(tasks)
    while left and pure and len(cover) < MAX_CUE_WORDS:
        best = max(pure, key=lambda word: (len(having[word] & left), len(word)))
        if not having[best] & left:
            break
        cover.append(best)
        left -= having[best]
    return sorted(cover) if len(left) <= (1 - CUE_PURITY) * len(tasks) else []


def _offered(plans: Sequence[Trail]) -> Iterator[tuple[Trail, Facts]]:
    for plan in plans:
        for moment in plan.moments:
            for action in moment.situation.offered or ():
                yield plan, moment.situation.about(action)


def _member(item: str, path: str, words: str) -> Literal:
    of_action = path.startswith("action.")
    keys = path.removeprefix("action.").split(".")

    def test(facts: Any) -> bool:
        for key in keys:
            facts = facts[key]
        return item in facts

    return Literal(f"{_cel(item)} in {path}", words, test, of_action)


def _handled(name: str) -> Literal:
    words = f"it was involved in an earlier `{name}`"
    return replace(_member(name, "action.handled", words), familiar=True)


def _either(words: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _negated(literal: Literal, words: str) -> Literal:
    return Literal(f"!({literal.cel})", words, partial(_not, literal.test), literal.of_action)


def _both(a: Literal, b: Literal) -> Literal:
    words = f"{a.words}, {b.words}"
    cel = f"{a.cel} && {b.cel}"
    return Literal(cel, words, lambda facts: a.test(facts) and b.test(facts), cue=a.cue)


def _not(test: Callable[[Facts], Any], facts: Facts) -> bool:
    return not test(facts)


def _says(words: frozenset[str], facts: Facts) -> bool:
    return not words.isdisjoint(facts["words"])


def _is(role: str, kinds: frozenset[str], about: Facts) -> bool:
    return about["kinds"].get(role) in kinds


def _state_value(key: str, facts: Facts) -> Any:
    return facts["state"][key]


def is_name(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text) is not None


def _cel(text: str) -> str:
    return f"'{text}'" if re.fullmatch(r"[\w -]*", text) else json.dumps(text, ensure_ascii=False)
