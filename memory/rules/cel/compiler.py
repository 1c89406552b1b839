"""From a tree to one closure: logic, loops and variables, and the price of each pass of a loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mpr.memory.rules.cel import operations
from mpr.memory.rules.cel.operations import Code, failure, misused
from mpr.memory.rules.cel.scanner import LOOPS
from mpr.memory.rules.cel.tree import Node
from mpr.memory.rules.cel.values import BUDGET, SPENT, Run, Unknown, kind, size

_UNSET = object()
_PRICES = {"call": 150, "has": 300, "index": 1500, "list": 400, "dict": 1500, "?": 100, "bind": 100}
_LEAF, _FIELD, _LOGIC, _PART, _PASS, _LOOP = 50, 80, 70, 40, 80, 1000


class _Compiled(NamedTuple):
    code: Code
    price: int
    """What running it always costs. Whoever runs it in a loop pays that, and it pays the rest."""


class _Loop(NamedTuple):
    level: int
    kept: list[int]
    """The slots of values that stay the same during it, and so are worked out once."""


def compile_tree(tree: Node) -> Callable[[Mapping[str, Any]], bool | Unknown]:
    compiler = _Compiler(1 + max((node.value for node in tree.walk() if node.binds), default=0))
    code = compiler.compile(tree, ()).code
    blank = [_UNSET] * (compiler.slots - 1)

    def evaluate(facts: Mapping[str, Any]) -> bool | Unknown:
        run = Run()
        run.left, run.slots = BUDGET, [facts, *blank]
        try:
            result = code(run)
            return result if type(result) is bool else _not_bool(tree, result)
        except Exception as error:  # A host's own list or map may raise anything.
            return failure(run, "Reading the facts", error)

    return evaluate


def _not_bool(node: Node, value: Any) -> Unknown:
    return value if type(value) is Unknown else misused(node.label, kind(value), "true or false")


def _levels(node: Node) -> set[int]:
    """The variables that a node reads from outside itself."""
    if node.op == "variable":
        return {node.value}
    levels = {level for arg in node.args for level in _levels(arg)}
    return levels - {node.value} if node.binds else levels


class _Compiler:
    def __init__(self, slots: int) -> None:
        self.slots = slots

    def compile(self, node: Node, loops: tuple[_Loop, ...]) -> _Compiled:
        value = node.value
        if node.op == "literal":
            return _Compiled(lambda run: value, _LEAF)
        if node.op == "variable":
            return _Compiled(lambda run: run.slots[value], _LEAF)
        if node.op == "list" and all(arg.op == "literal" for arg in node.args):
            items = tuple(arg.value for arg in node.args)
            return _Compiled(lambda run: items, _LEAF)
        for depth, loop in enumerate(loops):
            if max(_levels(node), default=0) < loop.level:
                return self._once(self.compile(node, loops[:depth]), loop)
        if node.op == "field":
            return self._fields(node, loops)
        if node.op in LOOPS:
            loop = _Loop(value, [])
            over = self.compile(node.args[0], loops)
            body = self.compile(node.args[1], (*loops, loop))
            return _Compiled(_loop(node, over.code, body, loop.kept), _LOOP + over.price)
        parts = [self.compile(arg, loops) for arg in node.args]
        if node.op in ("&&", "||"):
            return _Compiled(_logic(node, parts), _LOGIC)
        price = _PRICES[node.op] + sum(part.price for part in parts)
        price += 150 * len(parts) if node.op in ("list", "dict") else 0
        return _Compiled(_operation(node, [part.code for part in parts]), price)

    def _fields(self, node: Node, loops: tuple[_Loop, ...]) -> _Compiled:
        base, selections = node.chain()
        price = _FIELD * len(selections) + (
            _PASS if len(selections) > (2 if base.value else 1) else 0
        )
        if base.op == "variable":
            return _Compiled(operations.fields(base.value, selections), price)
        start = self.compile(base, loops)
        return _Compiled(operations.fields(start.code, selections), price + _LEAF + start.price)

    def _once(self, compiled: _Compiled, loop: _Loop) -> _Compiled:
        slot, (code, price) = self.slots, compiled
        self.slots += 1
        loop.kept.append(slot)

        def once(run: Run) -> Any:
            value = run.slots[slot]
            if value is _UNSET:
                run.left -= price + _LOGIC
                value = run.slots[slot] = code(run)
            return value

        return _Compiled(once, _LEAF)


def _operation(node: Node, codes: Sequence[Code]) -> Code:
    def choice(run: Run) -> Any:
        test = codes[0](run)
        return codes[1 if test else 2](run) if type(test) is bool else _not_bool(node.args[0], test)

    def bind(run: Run) -> Any:
        run.slots[node.value] = codes[0](run)
        return codes[1](run)

    def collection(run: Run) -> Any:
        items = [code(run) for code in codes]
        for item in items:
            if type(item) is Unknown:
                return item
        return items if node.op == "list" else _map(run, items[::2], items[1::2])

    if node.op == "call":
        return operations.call(node, codes)
    if node.op == "has":
        return operations.presence(node, *codes)
    if node.op == "index":
        return operations.indexing(node, *codes)
    return {"?": choice, "bind": bind}.get(node.op, collection)


def _map(run: Run, keys: list[Any], values: list[Any]) -> dict[Any, Any] | Unknown:
    for key in keys:
        if kind(key) not in ("string", "int", "bool"):
            return misused(None, kind(key), "a key")
        run.left -= 300 + (len(key) if isinstance(key, str) else key.bit_length())
    if run.left < 0:
        return SPENT
    entries = dict(zip(keys, values, strict=True))
    return entries if len(entries) == len(keys) else Unknown("A map repeats a key.")


def _logic(node: Node, parts: Sequence[_Compiled]) -> Code:
    decisive = node.op == "||"
    neutral = not decisive
    each = 3 * _PART if parts[2:] else _PART
    steps = [(code, price + each, arg) for (code, price), arg in zip(parts, node.args, strict=True)]

    def logic(run: Run) -> Any:
        result: bool | Unknown = neutral
        for code, price, arg in steps:
            run.left -= price
            value = code(run)
            if value is decisive:
                return decisive
            if value is not neutral:
                run.left -= _PART
                if result is neutral:
                    run.left -= 3 * _PASS
                    result = _not_bool(arg, value)
        return result

    (first, first_price, first_arg), (second, second_price, second_arg) = steps[:2]

    def pair(run: Run) -> Any:
        run.left -= first_price
        if (one := first(run)) is decisive:
            return one
        run.left -= second_price
        if (other := second(run)) is decisive or one is neutral is other:
            return other
        run.left -= 3 * _PASS
        return _not_bool(second_arg, other) if one is neutral else _not_bool(first_arg, one)

    return logic if steps[2:] else pair


def _loop(node: Node, over: Code, compiled: _Compiled, kept: Sequence[int]) -> Code:
    op, level, (source, test) = node.op, node.value, node.args
    body, price = compiled.code, compiled.price + _PASS
    decisive = op == "exists"
    neutral = not decisive

    def search(run: Run, items: Any) -> Any:
        slots = run.slots
        result: bool | Unknown = neutral
        for slots[level] in items:
            run.left -= price
            if run.left < 0:
                return SPENT
            value = body(run)
            if value is not neutral:
                if value is decisive:
                    return decisive
                if result is neutral:
                    result = _not_bool(test, value)
        return result

    def gather(run: Run, items: Any) -> Any:
        slots, found, projects = run.slots, [], op == "map"
        for item in items:
            run.left -= price + _PASS
            if run.left < 0:
                return SPENT
            slots[level] = item
            value = body(run)
            if projects and type(value) is not Unknown:
                found.append(value)
            elif value is True:
                found.append(item)
            elif value is not False:
                return _not_bool(test, value)
        return len(found) == 1 if op == "exists_one" else found

    visit = search if op in ("exists", "all") else gather

    def loop(run: Run) -> Any:
        items = over(run)
        if type(items) is Unknown:
            return items
        if kind(items) not in ("list", "map"):
            return misused(source.label, kind(items), "a list or a map")
        size(run, items)  # For its charge: a lazy map works out its values to list its keys.
        for slot in kept:
            run.slots[slot] = _UNSET
        return visit(run, items)

    return loop
