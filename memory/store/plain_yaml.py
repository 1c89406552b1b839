"""YAML as nested text with line numbers.

It is built from the parser's events, so `no` and `1.10` stay as they were typed, no tag makes an
object, and no alias is ever expanded.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from mpr.text import one_line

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
