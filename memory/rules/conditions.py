"""CEL conditions: checked when they are written, and evaluated against facts."""

import re
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import cel

from mpr.errors import InputError
from mpr.memory.rules.facts import ACTION_FACTS, FACTS, Facts, Situation, Vocabulary
from mpr.rule import Rule

MAX_LENGTH = 1000
MAX_DEPTH = 12
MAX_OPERATORS = 100
MAX_NESTED_LOOPS = 2

# `map` is left out: chained, it grows a list exponentially.
LOOPS = ("exists", "exists_one", "all", "filter")
FUNCTIONS = ("has", "size", "contains", "startsWith", "endsWith", "matches", "int", "double",
             "string", *LOOPS)  # fmt: skip

_LITERAL = re.compile(
    r"""//[^\n]*|\b[rR](?:'[^']*'|"[^"]*")|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
)
_NAME = re.compile(r"(?<![\w.])([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*)(\s*\()?")
_CALL = re.compile(r"([A-Za-z_]\w*)\s*\(")
_BOUND = re.compile(rf"\.(?:{'|'.join(LOOPS)})\s*\(\s*(\w+)")
_BRACKET = re.compile(rf"\.(?:{'|'.join(LOOPS)})\s*\(|[(\[{{)\]}}]")
_KEYWORDS = {"true", "false", "null", "in"}
_MISSING = object()
_MEMO_ENTRIES, _MEMO_KEY_LENGTH = 2048, 600

Path = tuple[str, ...]


class Condition:
    """A compiled condition. It is evaluated once for each combination of the values it reads."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_LENGTH:
            raise InputError(f"The condition is over {MAX_LENGTH} characters. Split the rule.")
        code = re.sub(r"\s*\.\s*", ".", _LITERAL.sub("''", source))
        _check_cost(code)
        try:
            self._program = cel.compile(source)
        except ValueError as error:
            detail = str(error).partition("ERROR: <input>:")[2].partition("\n")[0][:120]
            raise InputError(
                f"The condition is not valid CEL (at {detail}). Use &&, ||, !, == and 'quotes'."
            ) from error
        for function in _CALL.findall(code):
            if function not in _KEYWORDS:
                _require(function, FUNCTIONS, "function")
        self.paths = _paths(code)
        strings = (found[1:-1] for found in _LITERAL.findall(source))
        self.constants = frozenset([*strings, *re.findall(r"\b\d[\d.]*", code)])
        self._shared = [path for path in self.paths if path[0] != "action"]
        self._own = [path[1:] for path in self.paths if path[0] == "action"]
        self._memo: dict[tuple[str, str], bool | None] = {}
        self._parts = [condition(part) for part in _conjuncts(source)]

    def test(self, situation: Situation, actions: Sequence[str]) -> list[bool | None]:
        """For each action: true, false, or None where the condition cannot be evaluated."""
        if not self._parts:
            return self._test_whole(situation, actions)
        # A part reads less than the whole and is shared by rules, so it is nearly always known.
        results: dict[str, bool | None] = dict.fromkeys(actions, True)
        for part in self._parts:
            for action, hit in zip(list(results), part.test(situation, list(results)), strict=True):
                if hit is False:
                    del results[action]
                elif hit is None:
                    results[action] = None
            if not results:
                break
        return [results.get(action, False) for action in actions]

    def _test_whole(self, situation: Situation, actions: Sequence[str]) -> list[bool | None]:
        shared = repr([_read(situation.facts, path) for path in self._shared])
        memo = self._memo if len(shared) <= _MEMO_KEY_LENGTH else {}
        if len(memo) > _MEMO_ENTRIES:
            memo = self._memo = {}
        results = []
        for action in actions if self._own else actions[:1]:
            about = situation.about(action)
            key = (shared, repr([_read(about, path) for path in self._own]))
            if key not in memo:
                memo[key] = self._evaluate({**situation.facts, "action": about})
            results.append(memo[key])
        return results if self._own else results * len(actions)

    def values(self, situation: Situation, action: str) -> Facts:
        """What the condition read, by name: the explanation of its result."""
        facts = {**situation.facts, "action": situation.about(action)}
        read = {".".join(path): _read(facts, path) for path in self.paths}
        return {name: _plain(value) for name, value in read.items() if value is not _MISSING}

    def _evaluate(self, facts: Facts) -> bool | None:
        try:
            result = self._program.execute(_select(facts, self.paths))
        except Exception:  # The library raises KeyError, TypeError, OverflowError and more.
            return None
        return result if isinstance(result, bool) else None


@lru_cache(maxsize=4096)
def condition(source: str) -> Condition:
    return Condition(source)


def _test_named(rule: Rule, situation: Situation, actions: Sequence[str]) -> list[bool | None]:
    """`Condition.test` for actions that have the rule's action name."""
    if rule.when is None:
        return [True] * len(actions)
    return condition(rule.when).test(situation, actions)


def applies(rule: Rule, situation: Situation, action: str) -> bool | None:
    """Whether the rule matches one action. None: its condition cannot be evaluated."""
    if rule.action not in (None, situation.syntax.parse(action).name):
        return False
    return _test_named(rule, situation, [action])[0]


def matching(rule: Rule, situation: Situation, on_error: bool = False) -> list[str]:
    """The offered actions that the rule matches."""
    actions = situation.offered if rule.action is None else situation.by_name.get(rule.action)
    if not actions:
        return []
    key = (rule.action, rule.when, on_error)
    if key not in situation.matches:
        results = zip(actions, _test_named(rule, situation, actions), strict=True)
        situation.matches[key] = [a for a, hit in results if hit or (on_error and hit is None)]
    return situation.matches[key]


def check_rule(rule: Rule, vocabulary: Vocabulary | None = None) -> None:
    """Raise InputError unless the rule compiles and every name in it exists."""
    vocabulary = vocabulary or Vocabulary()
    if rule.executable and rule.action is None and rule.when is None:
        raise InputError(f"A {rule.effect} rule needs an action, a condition or both.")
    roles = None
    if vocabulary.actions is not None:
        if rule.action is not None:
            _require(rule.action, vocabulary.actions, "action")
        names = [rule.action] if rule.action else vocabulary.actions
        roles = sorted({role for name in names for role in vocabulary.actions[name]})
    for root, *rest in condition(rule.when).paths if rule.when else ():
        _require(root, [*FACTS, "action"], "fact")
        if root == "state" and rest and vocabulary.state is not None:
            _require(rest[0], vocabulary.state, "key of state")
        elif root == "action" and rest:
            _require(rest[0], ACTION_FACTS, "field of action")
            if rest[0] in ("args", "kinds") and rest[1:] and roles is not None:
                _require(rest[1], roles, f"argument of {rule.action or 'any action'}")
        elif root != "state" and rest:
            raise InputError(f"`{root}` has no field `{rest[0]}`. It is a {FACTS[root]}.")


def _require(name: str, known: Collection[str], what: str) -> None:
    if name not in known:
        close = get_close_matches(name, list(known), n=1)
        hint = f"Did you mean `{close[0]}`? " if close else ""
        raise InputError(f"Unknown {what} `{name}`. {hint}Known: {', '.join(known) or 'none'}.")


def _check_cost(code: str) -> None:
    if len(re.findall(r"&&|\|\||[=!<>]=|[-+*/%!?<>.\[]|\bin\b", code)) > MAX_OPERATORS:
        raise InputError(f"The condition has over {MAX_OPERATORS} operators. Split the rule.")
    open_loops: list[bool] = []
    for bracket in _BRACKET.findall(code):
        if bracket in ")]}":
            del open_loops[-1:]
            continue
        open_loops.append(len(bracket) > 1)
        if len(open_loops) > MAX_DEPTH or sum(open_loops) > MAX_NESTED_LOOPS:
            raise InputError(
                f"The condition nests over {MAX_DEPTH} brackets or {MAX_NESTED_LOOPS} loops. "
                "Simplify it, or split the rule."
            )


def _conjuncts(source: str) -> list[str]:
    """The parts of `a && b && c`, or nothing if that is not the condition's outermost shape."""
    masked = _LITERAL.sub(lambda found: " " * len(found[0]), source)
    if "//" in source or "'''" in source or '"""' in source:
        return []
    depth, cuts = 0, [-2]
    for token in re.finditer(r"&&|\|\||[?(\[{)\]}]", masked):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if not depth and token[0] in ("||", "?"):
            return []
        if not depth and token[0] == "&&":
            cuts.append(token.start())
    spans = zip(cuts, [*cuts[1:], len(source)], strict=True)
    return [source[start + 2 : end].strip() for start, end in spans] if cuts[1:] else []


def _paths(code: str) -> list[Path]:
    """The dotted names that a condition reads."""
    local = _KEYWORDS | (set(_BOUND.findall(code)) - {*FACTS, "action"})
    found = (name.split(".")[: -1 if called else None] for name, called in _NAME.findall(code))
    return sorted({tuple(path) for path in found if path and path[0] not in local})


def _read(value: Any, path: Path) -> Any:
    for key in path:
        if not isinstance(value, dict):
            break
        value = value.get(key, _MISSING)
    return value


def _select(value: Any, paths: Sequence[Path]) -> Any:
    """Only what `paths` reach, so that a result cannot depend on anything outside its memo key."""
    if () in paths or not isinstance(value, dict):
        return value
    heads = {path[0] for path in paths} & value.keys()
    return {head: _select(value[head], [p[1:] for p in paths if p[0] == head]) for head in heads}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value
