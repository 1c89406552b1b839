"""The official engine, driven without its repeated work. Runs only inside a worker.

Fast Downward still decides what is possible and what follows, and TextWorld's grammar still
writes every word. This module remembers their answers.
"""

import re
import struct
import tempfile
import zlib
from collections import OrderedDict
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import fast_downward
from alfworld.agents.utils.misc import Demangler
from fast_downward import Operator, interface
from textworld.envs.pddl import textgen
from textworld.envs.pddl.logic import Atom, GameLogic
from textworld.generator.game import EntityInfo
from textworld.logic import Placeholder, Proposition, Rule, State, Type, TypeHierarchy, Variable

from mpr.environments.alfworld.games import GameFile, corrupt, read_game
from mpr.environments.alfworld.translation import translate

GOAL_MARK = "MPR_GOAL"
# Plain words only, which the grammar passes on as they are.
_GOAL = re.compile(r'(?<="Your task is to: )\w+(?: \w+)*(?=\.?")')
MAX_POSITIONS = 64
# Fast Downward keeps every state that it has seen until the game is loaded again.
MAX_STATES = 2000
_PREDICATE = re.compile(r"([\w-]+)\s*\(")


def _remove_repeated_work() -> None:
    """Parse each template and query once, and copy no deeper than anything is changed."""
    parse = lru_cache(maxsize=2048)(textgen._parse_and_convert)
    textgen._parse_and_convert = lambda text, rule_name, trace=False: _shallow(
        parse(text, rule_name=rule_name)
    )
    textgen.deepcopy = _shallow
    textgen.check_flag = lambda name: False
    Rule.parse_conjunctive_query = lru_cache(maxsize=512)(Rule.parse_conjunctive_query)


def _shallow(value: Any) -> Any:
    if isinstance(value, dict):
        return value.copy()
    if isinstance(value, list):
        return [_shallow(item) for item in value]
    if isinstance(value, textgen.Symbol):
        twin = object.__new__(type(value))
        twin.__dict__.update(value.__dict__)
        return twin
    return value


def shared_logic(grammar: str) -> tuple[Any, str]:
    """Games' grammars differ only in their goal. So one is parsed with `GOAL_MARK` in its place,
    and this returns a copy of it, and the words that the mark stands for."""
    goals = _GOAL.findall(grammar)
    if len(goals) != 1 or GOAL_MARK in grammar:
        return copy(_parsed(grammar)), GOAL_MARK
    return copy(_parsed(_GOAL.sub(GOAL_MARK, grammar))), goals[0]


@lru_cache(maxsize=4)
def _parsed(grammar: str) -> Any:
    return GameLogic(domain="", grammar=grammar)


def forget_facts() -> None:
    """TextWorld interns every fact for ever. Facts compare by value, so the table may go."""
    import_module("mementos.core")._memento_cache.clear()


def load_library() -> Any:
    """A private copy of Fast Downward, which holds one game in its global variables."""
    original = interface.DOWNWARD_LIB_PATH
    with tempfile.NamedTemporaryFile() as file:
        file.write(_loadable_part(original))
        file.flush()
        interface.DOWNWARD_LIB_PATH = file.name
        try:
            return fast_downward.load_lib()
        finally:
            interface.DOWNWARD_LIB_PATH = original


@lru_cache(maxsize=1)
def _loadable_part(path: str) -> bytes:
    """All but 1 MB of the library's 34 is debugging data, which the loader never reads."""
    data = Path(path).read_bytes()
    if not data.startswith(b"\x7fELF\x02\x01"):  # 64-bit, little-endian
        return data
    (table,) = struct.unpack_from("<Q", data, 32)
    size, count = struct.unpack_from("<HH", data, 54)
    segments = (struct.unpack_from("<8xQ16xQ", data, table + i * size) for i in range(count))
    return data[: max(offset + length for offset, length in segments)]


History = tuple[str, ...]
Facts = dict[Any, tuple[Any, ...]]
"""Signature -> its facts, sorted. Positions share the tuples that a step leaves alone."""


@dataclass(frozen=True, slots=True)
class GamePosition:
    state: int
    facts: Facts
    operators: dict[str, tuple[int, int, str]]
    """Command -> its operator's id, number of effects and name."""
    text: str
    won: bool


class _View(State):  # type: ignore[misc]
    """Answers the grammar's queries, and notes which facts they read."""

    def __init__(self, logic: Any, facts: Facts) -> None:
        self._logic, self._all = logic, facts
        self.read: Facts = {}

    def facts_with_signature(self, signature: Any) -> tuple[Any, ...]:
        return self.read.setdefault(signature, self._all.get(signature, ()))


class Game:
    def __init__(self, file: GameFile, library: Any) -> None:
        self.library = library
        self._logic, self._goal = shared_logic(file.grammar)
        translation = translate(file)
        self._logic.types = TypeHierarchy()
        for name, parents in translation.types.items():
            self._logic.types.add(Type(name, parents))
        self._sas = zlib.compress(translation.sas.encode(), 1)
        self._objects = translation.objects
        self._parameters = translation.parameters
        self._entities = _entities(translation.facts, translation.objects)
        self.names = {key: entity.name for key, entity in self._entities.items()}
        self._queried = {word.removeprefix("not_") for word in _PREDICATE.findall(file.grammar)}
        self._derived: dict[tuple[str, str], tuple[str, tuple[tuple[Any, Any], ...]]] = {}
        self._positions: OrderedDict[History, GamePosition] = OrderedDict()
        self._states = 0
        library.load_sas(translation.sas.encode())
        facts = self._initial(translation.facts)
        self._start = self._position(facts, self._derive("#intro#", "", facts))

    def play(self, history: History, command: str | None) -> dict[str, Any]:
        """The turn after `history` and then `command`; with no command, after `history` alone."""
        if self._states > MAX_STATES:
            self.library.load_sas(zlib.decompress(self._sas))
            self._positions.clear()
            self._states = 0
        position = self._reach(history)
        effective = command is None or command in position.operators
        if command is not None and effective:
            position = self._reach((*history, command))
        return {
            "text": position.text if effective else "Nothing happens.",
            "actions": sorted(position.operators),
            "won": position.won,
            "effective": effective,
        }

    def _reach(self, history: History) -> GamePosition:
        known = len(history)
        while known and history[:known] not in self._positions:
            known -= 1
        position = self._positions.pop(history[:known]) if known else self._start
        if known:
            self._positions[history[:known]] = position
        for command in history[known:]:
            position = self._apply(position, command)
        if known < len(history):
            self._positions[history] = position
            if len(self._positions) > MAX_POSITIONS:
                self._positions.popitem(last=False)
        return position

    def _apply(self, position: GamePosition, command: str) -> GamePosition:
        operator, count, name = position.operators[command]
        effects = (Atom * count)()
        self.library.set_state_id(position.state)
        self.library.apply_operator(operator, effects)
        self._states += 1
        facts = dict(position.facts)
        for effect in effects:
            if effect.name.partition(" ")[2].partition("(")[0] in self._queried:
                _assert_fact(facts, effect.get_fact(self._objects))
        feedback = self._logic.actions[name.partition(" ")[0]].feedback_rule
        return self._position(facts, self._derive(feedback, name, facts))

    def _position(self, facts: Facts, text: str) -> GamePosition:
        applicable = (Operator * self.library.get_applicable_operators_count())()
        self.library.get_applicable_operators(applicable)
        operators: dict[str, tuple[int, int, str]] = {}
        for operator in applicable:
            name = operator.name
            template = self._logic.actions[name.partition(" ")[0]].template
            command = self._derive(template, name, facts)
            if "{" in command:
                command = command.format(**self.names)
            operators.setdefault(command, (operator.id, operator.nb_effect_atoms, name))
        state = self.library.get_state_id()
        return GamePosition(state, facts, operators, text, self.library.check_goal())

    def _derive(self, rule: str, operator: str, facts: Facts) -> str:
        """The grammar's text, reused while the facts that it read are the same."""
        if known := self._derived.get((rule, operator)):
            for signature, read in known[1]:
                if (now := facts.get(signature, ())) is not read and now != read:
                    break
            else:
                return known[0]
        action, *arguments = operator.split() or [""]
        mapping = {
            Placeholder(name, kind): Variable(argument, kind)
            for (name, kind), argument in zip(
                self._parameters.get(action, []), arguments, strict=False
            )
        }
        view = _View(self._logic, facts)
        context = {
            "state": view,
            "facts": (),
            "variables": {slot.name: self._entities[each.name] for slot, each in mapping.items()},
            "mapping": mapping,
            "entity_infos": self._entities,
        }
        text: str = self._logic.grammar.derive(rule, context)
        text = text.replace(GOAL_MARK, self._goal)
        self._derived[rule, operator] = text, tuple(view.read.items())
        return text

    def _initial(self, listed: list[list[str]]) -> Facts:
        variables = {name: Variable(name, kind) for name, kind in self._objects.items()}
        grouped: dict[Any, list[Any]] = {}
        for name, *arguments in listed:
            if name in self._queried:
                fact = Proposition(name, [variables[argument] for argument in arguments])
                grouped.setdefault(fact.signature, []).append(fact)
        return {signature: tuple(sorted(facts)) for signature, facts in grouped.items()}


def _assert_fact(facts: Facts, fact: Any) -> None:
    opposite = fact.negate()
    if kept := facts.get(opposite.signature):
        facts[opposite.signature] = tuple(each for each in kept if each != opposite)
    if fact not in (others := facts.get(fact.signature, ())):
        facts[fact.signature] = tuple(sorted((*others, fact)))


def _entities(facts: list[list[str]], types: dict[str, str]) -> dict[str, Any]:
    entities = {name: EntityInfo(name, types[name]) for fact in facts for name in fact[1:]}
    demangler = Demangler(game_infos=entities)
    for entity in entities.values():
        entity.name = demangler.demangle_alfred_name(entity.id)
        entity.definite, entity.indefinite = "the", "a"
    return entities


class Engine:
    """The games played most recently, each in its own copy of Fast Downward."""

    def __init__(self, capacity: int) -> None:
        _remove_repeated_work()
        self._capacity = capacity
        self._games: OrderedDict[tuple[Path, str], Game] = OrderedDict()
        self._spare: list[Any] = []

    def game(self, path: Path, version: str) -> Game:
        key = path, version
        if key not in self._games:
            file = read_game(path)
            if len(self._games) >= self._capacity:
                self._spare.append(self._games.popitem(last=False)[1].library)
            try:
                self._games[key] = self.try_out(file)
            except OSError:
                raise  # The machine is at fault, not the file.
            except (Exception, SystemExit) as error:  # The translator exits on some bad input.
                reason = f"the engine cannot load it ({type(error).__name__}: {error})"
                raise corrupt(path, reason) from error
            self._spare.pop()
        self._games.move_to_end(key)
        return self._games[key]

    def try_out(self, file: GameFile) -> Game:
        """A game that is not kept: it is playable until the next one is loaded."""
        forget_facts()
        if not self._spare:
            self._spare.append(load_library())
        return Game(file, self._spare[-1])
