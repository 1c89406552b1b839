"""Rule packs: readable, versioned YAML that carries rules between memories.

A pack is read from the parser's events, so `no` and `1.10` stay as they were typed, no tag makes an
object, no alias is ever expanded, and each fault has a line number.
"""

import io
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from mpr.errors import InputError, StorageError
from mpr.files import write_whole
from mpr.memory.rules.examples import broken_examples
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.memory.store.curation import full_status
from mpr.rule import Example, ExampleCall, StoredRule, rule_id
from mpr.text import one_line, read_user_file

FORMAT = 3
MAX_BYTES = 4_000_000
MAX_RULES = 10_000
FIELDS = (
    "text",
    "effect",
    "action",
    "when",
    "priority",
    "source",
    "status",
    "environment",
    "actor",
    "passage",
)

EXAMPLES = ("blocks", "allows")

_TOP = ("format", "name", "description", "rules")
_CHOICES = ("effect", "source", "status")
_MAX_NODES = 400_000
MAX_DEPTH = 24

_NULLS = ("", "~", "null", "Null", "NULL")
_NUMERIC = re.compile(r"[-+]?(\.?[0-9][0-9._]*([eE][-+]?[0-9]+)?|\.inf|\.nan)")
_INVISIBLE = "The line has a non-breaking or invisible space. Replace it with a plain one."
_UNQUOTED = re.compile(r"""[\s-]*(\w+)\s*:\s+(?:[!&*@`%\[{(]|[^"'].*:\s|(["']).*\2\s*[^\s#"'])""")


class Fault(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Node:
    """A key's value has the line of the key."""

    line: int
    value: "str | list[Node] | dict[str, Node] | None"
    quoted: bool = False

    def fields(self) -> "dict[str, Node] | None":
        """A mapping whose keys are our own words, which may be written in any case."""
        if not isinstance(self.value, dict):
            return None
        fields: dict[str, Node] = {}
        for key, node in self.value.items():
            _put(fields, key.strip().lower(), node)
        return fields

    def data(self) -> Any:
        """The JSON value. Outside quotes, only what JSON calls a number or a boolean is one."""
        if isinstance(self.value, dict):
            return {key: node.data() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.data() for node in self.value]
        if self.value is None or self.quoted:
            return self.value
        if self.value.lower() in ("true", "false"):
            return self.value.lower() == "true"
        if not _NUMERIC.fullmatch(self.value):
            return self.value
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := json.loads(self.value)):
                return number
        fix = "Write it as JSON writes a number, or put it in quotes."
        raise Fault(self.line, f"`{one_line(self.value, 40)}` may be a number or text. {fix}")


@dataclass(frozen=True)
class Pack:
    """A well-formed pack. `lines` holds, for each rule, the line of each of its keys."""

    path: Path
    description: str
    rules: list[StoredRule]
    lines: list[dict[str, int]]
    name: str
    """What a memory knows it by: its `name:`, or else its file's name."""

    def check(
        self, vocabulary: Vocabulary | None, skip: Callable[[StoredRule], bool] = lambda rule: False
    ) -> None:
        """Refuse the pack unless each rule compiles, uses known names and fits its examples."""
        for rule, lines in zip(self.rules, self.lines, strict=True):
            if skip(rule):
                continue
            line = lines.get("action", lines["text"])
            try:
                if rule.action is not None:
                    check_rule(rule.model_copy(update={"when": None}), vocabulary)
                line = lines.get("when", line)
                check_rule(rule, vocabulary)
                if broken := next(broken_examples(rule), None):
                    raise InputError(f"{broken} Mend the condition or the example.")
            except InputError as error:
                raise InputError(f"{self.path}, line {line}: {error}") from None


def read_pack(path: Path) -> Pack:
    try:
        return _pack(path, read_yaml(read_user_file(path, MAX_BYTES, "pack"), _MAX_NODES))
    except Fault as fault:
        raise InputError(f"{path}, line {fault.line}: {fault}") from None


def write_pack(path: Path, rules: Sequence[StoredRule], description: str = "") -> None:
    """Replace `path` in one step, so that a failure leaves an older pack whole."""
    data = _dump(rules, description).encode()
    if len(rules) > MAX_RULES or len(data) > MAX_BYTES:
        raise InputError(
            f"A pack holds at most {MAX_RULES:,} rules and {MAX_BYTES:,} bytes. "
            "Retire some rules, or copy the memory's folder instead."
        )
    path = path.resolve()
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"Cannot write a pack to {path}. Name a file in a folder that exists.")
    try:
        write_whole(path, data)
    except OSError as error:
        raise StorageError(f"Cannot write the pack {path}: {error.strerror}.") from error


def _dump(rules: Sequence[StoredRule], description: str) -> str:
    def shown(name: str, value: object) -> object:
        # Quoted conditions stay valid when someone edits a `!` into them.
        odd = isinstance(value, str) and not (value.isprintable() and value.isascii())
        return DoubleQuotedScalarString(str(value)) if name == "when" or odd else value

    ordered = sorted(rules, key=lambda rule: (rule.effect, -rule.priority, rule.text, rule.id))
    entries = [
        {name: shown(name, value) for name in FIELDS if (value := getattr(rule, name))}
        | {
            name: [_dump_example(each) for each in examples]
            for name in EXAMPLES
            if (examples := getattr(rule, name))
        }
        for rule in ordered
    ]
    about = {"description": shown("description", description)} if description else {}
    yaml, text = YAML(), io.StringIO()
    yaml.width = MAX_BYTES
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump({"format": FORMAT, **about, "rules": entries}, text)
    return text.getvalue()


def _dump_example(example: Example) -> str:
    """JSON in a text. Readers of format 1 refuse deep YAML before they see the format."""
    fields = example.model_dump(mode="json", exclude_defaults=True)
    readable = json.dumps(fields, ensure_ascii=False)
    return readable if readable.isprintable() else json.dumps(fields)


def _pack(path: Path, root: Node) -> Pack:
    if (top := root.fields()) is None:
        raise Fault(root.line, "A pack starts with `format: 3`, then has a list under `rules:`.")
    # Before the other keys, since a newer format may have new ones.
    version = _text(top["format"], "format") if "format" in top else None
    line = top.get("format", root).line
    if version is None or not re.fullmatch(r"[1-9][0-9]{0,5}(\.0)?", version):
        raise Fault(line, "The pack names no format that exists. Start it with `format: 3`.")
    if float(version) > FORMAT:
        raise Fault(
            line,
            f"The pack has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade meta-policy-reflexion.",
        )
    _check_keys(top, _TOP)
    listed = top.get("rules", root)
    if not isinstance(listed.value, list):
        raise Fault(listed.line, "Put the rules under `rules:`, each starting with `- text:`.")
    if len(listed.value) > MAX_RULES:
        raise Fault(listed.value[MAX_RULES].line, f"Over {MAX_RULES:,} rules. Split the pack.")
    about, name = (_text(top[key], key) if key in top else None for key in ("description", "name"))
    parsed = [_rule(node) for node in listed.value]
    rules, lines = [rule for rule, _ in parsed], [each for _, each in parsed]
    return Pack(path, about or "", rules, lines, (name or "").strip() or path.name)


def _rule(node: Node) -> tuple[StoredRule, dict[str, int]]:
    given = node.fields() or {}
    _check_keys(given, FIELDS + EXAMPLES)
    if "text" not in given:
        raise Fault(node.line, "Each rule needs its words, as `- text: ...`.")
    lines = {name: each.line for name, each in given.items()}
    if "action" in given and isinstance(tools := given["action"].value, list):
        if not tools:
            raise Fault(lines["action"], "`action` lists no tool. For any tool, leave it out.")
        joined = ", ".join(_text(each, "action") or "" for each in tools)
        given["action"] = Node(lines["action"], joined)
    values = {name: _text(each, name) for name, each in given.items() if name in FIELDS}
    fields = {
        name: value.strip().lower() if name in _CHOICES else value
        for name, value in values.items()
        if value is not None
    }
    if "effect" not in fields and (fields.get("action") or fields.get("when")):
        raise Fault(node.line, "A rule with an action or a condition needs an `effect:`.")
    try:
        rule = StoredRule.model_validate({"id": "", "text": "", **fields})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise Fault(lines[name], f"`{name}` is not valid. {problem['msg']}.") from None
    status = rule.status if "status" in fields else full_status(rule)
    examples = {name: _examples(given[name], name, rule) for name in EXAMPLES if name in given}
    return rule.model_copy(update={"id": rule_id(rule), "status": status, **examples}), lines


def _examples(listed: Node, name: str, rule: StoredRule) -> tuple[Example, ...]:
    nodes = _items(listed, name, "- {args: {amount: 900}}")
    if nodes and rule.effect not in ("forbid", "ask"):
        raise Fault(listed.line, f"Only a `forbid` or an `ask` rule can have `{name}:`.")
    return tuple(_example(node, rule) for node in nodes)


def _example(node: Node, rule: StoredRule) -> Example:
    try:
        example = Example.model_validate(_example_fields(node))
    except ValidationError as error:
        problem = error.errors()[0]
        line = (node.fields() or {}).get(str(problem["loc"][0]), node).line
        place = one_line(".".join(map(str, problem["loc"])), 60)
        message = one_line(problem["msg"].replace("tuple", "list"), 120)
        raise Fault(line, f"`{place}` is not valid. {message}.") from None
    if example.tool is None and rule.action is None:
        raise Fault(node.line, "The rule names no action, so its example needs a `tool:`.")
    return example


def _example_fields(node: Node) -> Any:
    if isinstance(node.value, str) and node.value.startswith("{"):
        try:
            return json.loads(node.value)
        except (ValueError, RecursionError):
            raise Fault(node.line, "An example in quotes must be one JSON object.") from None
    given = _keys_of(node, Example)
    fields = {key: each.data() for key, each in given.items() if key != "history"}
    if "history" in given:
        calls = _items(given["history"], "history", "- {name: look_up, args: {}, result: ok}")
        keyed = (_keys_of(call, ExampleCall) for call in calls)
        fields["history"] = [{key: each.data() for key, each in call.items()} for call in keyed]
    return fields


def _items(node: Node, name: str, sample: str) -> list[Node]:
    if node.value is not None and not isinstance(node.value, list):
        raise Fault(node.line, f"`{name}` is a list. Write each entry as `{sample}`.")
    return node.value or []


def _keys_of(node: Node, kind: type[BaseModel]) -> dict[str, Node]:
    if (given := node.fields()) is None:
        raise Fault(node.line, f"Write this entry with the keys {', '.join(kind.model_fields)}.")
    _check_keys(given, kind.model_fields)
    return given


def _text(node: Node, name: str) -> str | None:
    if isinstance(node.value, dict | list):
        raise Fault(node.line, f"`{name}` must be one value. Put it in double quotes.")
    return node.value


def _check_keys(mapping: dict[str, Node], known: Collection[str]) -> None:
    for key, node in mapping.items():
        if key not in known:
            close = get_close_matches(key[:40], known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Known: {', '.join(known)}."
            raise Fault(node.line, f"Unknown key `{one_line(key, 40)}`. {hint}")


def read_yaml(text: str, max_nodes: int) -> Node:
    lines = text.split("\n")
    try:
        stream = _limited(YAML(typ="safe", pure=True).parse(text), max_nodes)
        first = next(islice(stream, 2, None), None)
        if first is None:
            return Node(1, None)
        root = _Builder(stream).node(first, 0)
        for event in stream:
            if isinstance(event, events.DocumentStartEvent):
                raise Fault(_line(event), "A second document starts here. Give it its own file.")
        return root
    except YAMLError as error:
        raise _explained(error, text, lines) from None
    except (ValueError, OverflowError, AssertionError) as error:
        # The scanner's own faults, on an escape or a version that does not exist.
        raise Fault(1, f"The file is not valid YAML: {one_line(str(error), 80)}.") from None


@dataclass(frozen=True)
class _Builder:
    stream: Iterator[Any]

    def node(self, event: Any, depth: int) -> Node:
        line = _line(event)
        if isinstance(event, events.AliasEvent) or event.anchor:
            raise Fault(line, "Anchors and aliases are not read. Write the value out, in quotes.")
        if event.ctag is not None:
            raise Fault(line, "YAML reads a leading ! as a tag. Put the value in double quotes.")
        if isinstance(event, events.ScalarEvent):
            null = not event.style and event.value in _NULLS
            return Node(line, None if null else event.value, bool(event.style))
        if depth >= MAX_DEPTH:
            raise Fault(line, "This is nested too deeply. Put text with brackets in quotes.")
        if isinstance(event, events.SequenceStartEvent):
            return Node(line, list(self._children(depth)))
        mapping: dict[str, Node] = {}
        children = self._children(depth)
        for key in children:
            if not isinstance(key.value, str):
                raise Fault(key.line, "A key must be a word. Put text with brackets in quotes.")
            if not key.quoted and re.match("\\s*[\u00a0\u200b\u202f\ufeff]", key.value):
                raise Fault(key.line, _INVISIBLE)
            _put(mapping, key.value, replace(next(children), line=key.line))
        return Node(line, mapping)

    def _children(self, depth: int) -> Iterator[Node]:
        for event in self.stream:
            if isinstance(event, events.CollectionEndEvent):
                return
            yield self.node(event, depth + 1)


def _put(mapping: dict[str, Node], key: str, node: Node) -> None:
    if key in mapping:
        raise Fault(node.line, f"`{one_line(key, 40)}` is given twice. Is a `-` missing?")
    mapping[key] = node


def _limited(stream: Iterator[Any], max_nodes: int) -> Iterator[Any]:
    count = 0
    for event in stream:
        count += isinstance(event, events.NodeEvent)
        if count > max_nodes:
            raise Fault(_line(event), f"The file has over {max_nodes:,} values. Split it.")
        yield event


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _explained(error: Any, text: str, lines: list[str]) -> Fault:
    """The parser's complaint, with the usual human cause if one is in sight."""
    mark = getattr(error, "problem_mark", None)
    at = min(mark.line, len(lines) - 1) if mark else text.count("\n", 0, error.position)
    problem = one_line(str(getattr(error, "problem", None) or "a control character"), 100)
    for index in (at, max(at - 1, 0)):
        line = lines[index][:2000]
        if line.startswith("```"):
            return Fault(index + 1, "This is a Markdown code fence. Remove it, and its twin.")
        if re.match(r" *\t", line):
            return Fault(index + 1, "The line is indented with a tab. Use spaces.")
        if re.search("[\u00a0\u200b\u202f\ufeff]", line):
            return Fault(index + 1, _INVISIBLE)
        if found := _UNQUOTED.match(line):
            return Fault(index + 1, f"Put the whole value of `{found[1]}` in double quotes.")
    return Fault(at + 1, f"This is not valid YAML ({problem}). Check the indentation and quotes.")
