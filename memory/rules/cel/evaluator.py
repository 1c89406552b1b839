"""From a tree to one closure, which gives a value or an Unknown.

An error is a value here, since a loop over calls meets absent fields all the time and raising is
slow. The commonest comparisons are answered here, and the rest by the table of functions.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from mpr.conversations.redaction import MASK
from mpr.memory.rules.cel.functions import FUNCTIONS, ORDERS, Overload, read_pattern
from mpr.memory.rules.cel.syntax import LOOPS, Node
from mpr.memory.rules.cel.values import (
    ABSENT,
    KINDS,
    NUMBERS,
    SPENT,
    STEP_CHARS,
    UNRECORDED,
    Fault,
    Lazy,
    Part,
    Run,
    Spent,
    Type,
    Unknown,
    Unseen,
    in_part,
    kind,
    look_up,
    named,
    plain,
    whole,
)

Code = Callable[[Run], Any]
_CALL_STEPS = 10
_UNSET = object()
_MASK = "[secret_"
_MASKED = Unknown("A value that it reads is masked in the record.", unseen=UNRECORDED)
_ARGUMENT = re.compile(r"(action|history\[\])\.args\.")
_COMPARISONS = {**ORDERS, "==": operator.eq, "!=": operator.ne}


def compile_tree(tree: Node, truth: bool = True) -> Callable[[Mapping[str, Any]], Any]:
    """A function from the facts to the tree's value. With `truth`, only a bool will do."""
    compiler = _Compiler(1 + max((node.value for node in tree.walk() if node.binds), default=0))
    code = compiler.compile(tree, ())
    blank = [_UNSET] * (compiler.slots - 1)

    def evaluate(facts: Mapping[str, Any]) -> Any:
        try:
            result = code(Run([facts, *blank]))
        except Exception as error:  # A host's own list or map may raise anything.
            return _failure("Reading the facts", error)
        return result if type(result) is bool or not truth else _not_bool(tree, result)

    return evaluate


def levels(node: Node) -> set[int]:
    """The variables that a node reads from outside itself."""
    if node.op == "variable":
        return {node.value}
    found = {level for arg in node.args for level in levels(arg)}
    return found - {node.value} if node.binds else found


class _Loop(NamedTuple):
    level: int
    kept: list[int]
    """The slots of values that stay the same during it, and so are worked out once."""


class _Compiler:
    def __init__(self, slots: int) -> None:
        self.slots = slots

    def compile(self, node: Node, loops: tuple[_Loop, ...]) -> Code:
        value = node.value
        if node.op == "literal":
            return lambda run: value
        if node.op == "variable":
            return lambda run: run.slots[value]
        for depth, loop in enumerate(loops):
            if max(levels(node), default=0) < loop.level:
                return self._once(self.compile(node, loops[:depth]), loop)
        if node.op == "field":
            base, selections = node.chain()
            return _fields(self.compile(base, loops), selections)
        if node.op in LOOPS:
            loop = _Loop(value, [])
            over = self.compile(node.args[0], loops)
            return _loop(node, over, self.compile(node.args[1], (*loops, loop)), loop.kept)
        return _OPERATIONS[node.op](node, *[self.compile(arg, loops) for arg in node.args])

    def _once(self, code: Code, loop: _Loop) -> Code:
        slot = self.slots
        self.slots += 1
        loop.kept.append(slot)

        def once(run: Run) -> Any:
            value = run.slots[slot]
            if value is _UNSET:
                value = run.slots[slot] = code(run)
            return value

        return once


# Why there is no value


def _misused(label: str | None, value: Any, wanted: str) -> Unknown:
    if type(value) is Unknown:
        return value if value.least is None else replace(value, least=None)
    return Unknown(f"{f'`{label}`' if label else 'A value'} is {named(kind(value))}, not {wanted}.")


def _not_bool(node: Node, value: Any) -> Unknown:
    return _misused(node.label, value, "true or false")


def _failure(what: str, error: Exception) -> Unknown:
    if isinstance(error, Unseen):
        return error.gap
    if isinstance(error, Spent):
        return SPENT
    if isinstance(error, OverflowError):
        return Unknown(f"{what} failed: a value is out of range.")
    # The text of a host's own error may quote a value.
    why = error if isinstance(error, Fault) else f"it raised {type(error).__name__}"
    return Unknown(f"{what} failed: {why}.")


def _absent(node: Node) -> Unknown:
    if node.label:
        return Unknown(f"`{node.label}` is missing.", node.label)
    return Unknown(f"A computed map has no field `{node.value}`.")


def _first_doubt(so_far: bool | Unknown, node: Node, value: Any) -> Unknown:
    """What was not seen comes first, since seeing it might have settled the answer."""
    if isinstance(so_far, Unknown) and (so_far.unseen or type(value) is not Unknown):
        return so_far
    doubt = _not_bool(node, value)
    return so_far if isinstance(so_far, Unknown) and not doubt.unseen else doubt


# Reading


def _entry(node: Node, value: Any, absent: Any) -> Any:
    """The field of anything but a plain dict."""
    if type(value) is not Lazy and kind(value) != "map":
        return _misused(node.args[0].label, value, "a map")
    try:
        return value[node.value]
    except Exception as error:
        if isinstance(error, KeyError) and not isinstance(error, Unseen):
            return absent
        return _failure(f"Reading `{node.label or node.value}`", error)


def _fields(start: Code, selections: Sequence[Node]) -> Code:
    steps = [(node.value, _absent(node), node) for node in selections]

    def read(run: Run) -> Any:
        value = start(run)
        for key, absent, node in steps:
            value = value.get(key, absent) if type(value) is dict else _entry(node, value, absent)
            if type(value) is Unknown:
                break
        return value

    return read


def _has(node: Node, base: Code) -> Code:
    # An optional argument that was left out reaches its tool as null, and was not given.
    unset = None if _ARGUMENT.match(node.label or "") else _UNSET

    def has(run: Run) -> Any:
        value = base(run)
        found = value.get(node.value, unset) if type(value) is dict else _entry(node, value, unset)
        return replace(found, least=None) if type(found) is Unknown else found is not unset

    return has


def _index(node: Node, base: Code, position: Code) -> Code:
    label = node.args[0].label
    what = f"`{label}`" if label else "A computed value"
    absent = Unknown(f"{what} has no item at that index or key.", label and f"{label}[]")

    def index(run: Run) -> Any:
        value, key = base(run), position(run)
        if kind(value) not in ("list", "map"):
            return _misused(label, value, "a list or a map")
        try:
            if kind(value) == "map" and type(key) is not Unknown:
                found = look_up(run, value, key)
                return absent if found is ABSENT else found
            if kind(key) not in NUMBERS:
                return _misused(node.args[1].label, key, "an int")
            items = whole(value)
            return items[int(key)] if 0 <= key < len(items) and key == int(key) else absent
        except Exception as error:
            return _failure(f"Indexing `{label}`" if label else "Indexing", error)

    return index


def _about(node: Node, finder: Code, subject: Code) -> Code:
    absent = _absent(node)

    def about(run: Run) -> Any:
        find, value = finder(run), subject(run)
        if type(find) is Unknown or type(value) is Unknown:
            return _misused(None, find if type(find) is Unknown else value, "")
        try:
            run.charge(100 * _CALL_STEPS)
            found = find(node.value, whole(value))
        except Exception as error:
            return _failure("`about`", error)
        return absent if found is None else found

    return about


def _found(node: Node, about: Code) -> Code:
    def found(run: Run) -> Any:
        if type(record := about(run)) is not Unknown:
            return True
        return False if record.missing == node.label else record

    return found


# Building


def _choice(node: Node, test: Code, then: Code, otherwise: Code) -> Code:
    def choice(run: Run) -> Any:
        if type(value := test(run)) is not bool:
            return _not_bool(node.args[0], value)
        return then(run) if value else otherwise(run)

    return choice


def _bind(node: Node, value: Code, body: Code) -> Code:
    def bind(run: Run) -> Any:
        run.slots[node.value] = value(run)
        return body(run)

    return bind


def _collection(node: Node, *codes: Code) -> Code:
    def collection(run: Run) -> Any:
        items = [code(run) for code in codes]
        for item in items:
            if type(item) is Unknown:
                return _misused(None, item, "")
        if node.op == "list":
            return items
        for key in items[::2]:
            if kind(key) not in ("string", "int", "bool"):
                return _misused(None, key, "a key")
        entries = dict(zip(map(whole, items[::2]), items[1::2], strict=True))
        return entries if 2 * len(entries) == len(items) else Unknown("A map repeats a key.")

    return collection


# Logic and loops


def _logic(node: Node, *codes: Code) -> Code:
    decisive = node.op == "||"
    neutral = not decisive
    parts = list(zip(codes, node.args, strict=True))

    def logic(run: Run) -> Any:
        result: bool | Unknown = neutral
        for code, arg in parts:
            value = code(run)
            if value is decisive:
                return decisive
            if value is not neutral:
                result = _first_doubt(result, arg, value)
        return result

    return logic


def _loop(node: Node, over: Code, body: Code, kept: Sequence[int]) -> Code:
    op, level, (source, test) = node.op, node.value, node.args
    steps = 1 + sum(each.op != "variable" for each in test.walk())
    decisive = op == "exists"
    neutral = not decisive

    def search(run: Run, items: Any, gap: Unknown | None) -> Any:
        slots = run.slots
        result: bool | Unknown = neutral if gap is None else gap
        for slots[level] in items:
            run.left -= steps
            if run.left < 0:
                return SPENT
            value = body(run)
            if value is decisive:
                return decisive
            if value is not neutral:
                result = _first_doubt(result, test, value)
        return result

    def gather(run: Run, items: Any, gap: Unknown | None) -> Any:
        slots, found = run.slots, []
        for item in items:
            run.left -= steps
            if run.left < 0:
                return SPENT
            slots[level] = item
            value = body(run)
            if type(value) is Unknown and value.unseen:
                gap = _not_bool(test, value)
            elif op == "map" and type(value) is not Unknown:
                found.append(value)
            elif value is True:
                found.append(item)
            elif value is not False:
                return _not_bool(test, value)
        if op == "exists_one":
            return len(found) == 1 if gap is None or len(found) > 1 else gap
        return in_part(found, gap)

    visit = search if op in ("exists", "all") else gather

    def loop(run: Run) -> Any:
        items = plain(over(run))
        if kind(items) not in ("list", "map"):
            return _misused(source.label, items, "a list or a map")
        for slot in kept:
            run.slots[slot] = _UNSET
        return visit(run, items, items.gap if isinstance(items, Part) else None)

    return loop


# Functions and operators


def _call(node: Node, *operands: Code) -> Code:
    apply, name = _applier(node), node.value
    if name == "!":
        (operand,) = operands
        return lambda run: not v if type(v := operand(run)) is bool else apply(run, v)
    if len(operands) == 1:
        (operand,) = operands
        return lambda run: apply(run, operand(run))
    if name not in _COMPARISONS:
        return lambda run: apply(run, *[operand(run) for operand in operands])
    (left, right), compare = operands, _COMPARISONS[name]

    def comparison(run: Run) -> Any:
        a, b = left(run), right(run)
        if type(a) is str:
            if type(b) is str and len(a) < 4 * STEP_CHARS and _MASK not in a and _MASK not in b:
                return compare(a, b)
        elif type(a) in (int, float) and type(b) in (int, float) and a == a and b == b:
            return compare(a, b)
        elif type(a) is Type and type(b) is Type and name not in ORDERS:
            return compare(a.kind, b.kind)
        elif type(a) is Unknown and a.least is None:
            return a
        return apply(run, a, b)

    return comparison


def _applier(node: Node) -> Callable[..., Any]:
    """Apply a call's function to operands of any kinds."""
    name, overloads, labels = node.value, _overloads(node), [arg.label for arg in node.args]
    read = " and ".join(f"`{label}`" for label in labels if label)
    what = f"`{name}` on {read}" if read else f"`{name}`"
    written = any(not levels(arg) for arg in node.args)
    reads_all = name not in ("size", "type", "==", "!=")

    def apply(run: Run, *values: Any) -> Any:
        try:
            for value in values:
                if type(value) is str and _MASK in value and MASK.search(value):
                    if name in ("==", "!=", "in", "contains") and not written:
                        break  # Equal values have equal masks.
                    if name not in ("contains", "matches", "lowerAscii", "upperAscii", "trim"):
                        return _MASKED
                    values = tuple(map(_unmasked, values))
                    break
            overload = overloads.get(tuple(map(KINDS.get, map(type, values))))
            unusual = overload is None
            if overload is None:
                if any(type(value) is Unknown for value in values):
                    return _with_unknown(name, values)
                kinds, values = tuple(map(kind, values)), tuple(map(plain, values))
                if (overload := overloads.get(kinds)) is None:
                    run.left -= 3 * _CALL_STEPS
                    operands = " and ".join(map(_describe, labels, kinds)) or "nothing"
                    return Unknown(f"`{name}` cannot be applied to {operands}.")
            steps = _CALL_STEPS
            for value in values if reads_all else ():
                if isinstance(value, str):
                    steps += len(value) // STEP_CHARS
                elif isinstance(value, (list, tuple)):
                    steps += len(value)
            run.charge(steps)
            if unusual and any(isinstance(value, Part) for value in values):
                return _with_part(run, name, overload, values)
            return overload.apply(run, *values)
        except Exception as error:
            return _failure(what, error)

    return apply


def _unmasked(value: Any) -> Any:
    """A text with masks in it is known only around them."""
    if type(value) is not str or not MASK.search(value):
        return value
    return in_part(MASK.sub("\0", value), _MASKED)


def _describe(label: str | None, name: str) -> str:
    return f"`{label}` ({named(name)})" if label else named(name)


def _overloads(node: Node) -> Mapping[Any, Overload]:
    """The function's table, with a pattern that is written out compiled now."""
    last = node.args[-1] if node.args else node
    if node.value == "matches" and last.op == "literal" and isinstance(last.value, str):
        with suppress(Fault):  # The checker reports it.
            search = read_pattern(last.value).search
            return {("string", "string"): Overload("bool", lambda run, text, _: search(run, text))}
    return FUNCTIONS[node.value]


def _with_unknown(name: str, values: Sequence[Any]) -> bool | Unknown:
    """A size of at least 2 is not 0, whatever it is."""
    doubt: Unknown = next(value for value in values if type(value) is Unknown)
    if doubt.least is None:
        return doubt
    other = values[-1] if values[0] is doubt else values[0]
    if name in _COMPARISONS and kind(other) in NUMBERS:
        sizes = (doubt.least, max(doubt.least, other), float("inf"))
        cases = ([size if value is doubt else value for value in values] for size in sizes)
        if len(answers := {_COMPARISONS[name](*case) for case in cases}) == 1:
            return bool(answers.pop())
    return replace(doubt, least=None)


def _with_part(run: Run, name: str, overload: Overload, values: Sequence[Any]) -> Any:
    """What the known part of an operand settles, whatever the rest may be."""
    gap = next(value.gap for value in values if isinstance(value, Part))
    if name in ("==", "!=", "type"):
        return overload.apply(run, *values)
    if name == "size":
        return replace(gap, least=len(values[0]))
    if name in ("lowerAscii", "upperAscii", "trim", "flatten", "distinct"):
        return in_part(overload.apply(run, *values), gap)
    if name == "+" and overload.result == "items":
        return in_part(overload.apply(run, *values), gap)
    if name == "in" and not isinstance(values[0], Part):
        found = overload.apply(run, *values)
        return found if found or kind(values[1]) == "map" else gap
    if name in ("contains", "matches") and not isinstance(values[1], Part):
        anchored = name == "matches" and re.search(r"\$|(?<!\[)\^|\\[Az]", values[1])
        return (not anchored and overload.apply(run, str.__str__(values[0]), values[1])) or gap
    return gap


_OPERATIONS: dict[str, Callable[..., Code]] = {
    "&&": _logic,
    "||": _logic,
    "?": _choice,
    "about": _about,
    "bind": _bind,
    "call": _call,
    "dict": _collection,
    "found": _found,
    "has": _has,
    "index": _index,
    "list": _collection,
}
