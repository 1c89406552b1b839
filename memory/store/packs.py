"""Rule packs: readable, versioned YAML that carries rules between memories."""

import io
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from mpr.errors import InputError, StorageError
from mpr.files import write_whole
from mpr.memory.rules.examples import broken_examples
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.memory.store.curation import full_status
from mpr.memory.store.formats import format_for
from mpr.memory.store.plain_yaml import Fault, Node, read_yaml
from mpr.rule import Example, ExampleCall, StoredRule, rule_id
from mpr.text import one_line, read_user_file

FORMAT = 2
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
)

EXAMPLES = ("blocks", "allows")

_TOP = ("format", "name", "description", "rules")
_CHOICES = ("effect", "source", "status")
_MAX_NODES = 400_000


@dataclass(frozen=True)
class Pack:
    """A well-formed pack. `lines` holds, for each rule, the line of each of its keys."""

    path: Path
    description: str
    rules: list[StoredRule]
    lines: list[dict[str, int]]
    name: str
    """What a memory knows it by: its `name:`, or else its file's name."""

    def check(self, vocabulary: Vocabulary | None) -> None:
        """Refuse the pack unless each rule compiles, uses known names and fits its examples."""
        for rule, lines in zip(self.rules, self.lines, strict=True):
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
    yaml.dump({"format": format_for(ordered), **about, "rules": entries}, text)
    return text.getvalue()


def _dump_example(example: Example) -> str:
    """JSON in a text. Readers of format 1 refuse deep YAML before they see the format."""
    fields = example.model_dump(mode="json", exclude_defaults=True)
    readable = json.dumps(fields, ensure_ascii=False)
    return readable if readable.isprintable() else json.dumps(fields)


def _pack(path: Path, root: Node) -> Pack:
    if (top := root.fields()) is None:
        raise Fault(root.line, "A pack starts with `format: 1`, then has a list under `rules:`.")
    # Before the other keys, since a newer format may have new ones.
    version = _text(top["format"], "format") if "format" in top else None
    line = top.get("format", root).line
    if version is None or not re.fullmatch(r"[1-9][0-9]{0,5}(\.0)?", version):
        raise Fault(line, "The pack names no format that exists. Start it with `format: 1`.")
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
