"""Rule packs: readable, versioned YAML that carries rules between memories."""

import io
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from mpr.errors import InputError, StorageError
from mpr.files import write_whole
from mpr.memory.rules.conditions import check_rule
from mpr.memory.rules.facts import Vocabulary
from mpr.memory.store.curation import full_status
from mpr.memory.store.plain_yaml import Fault, Node, read_yaml
from mpr.rule import StoredRule, rule_id
from mpr.text import one_line, read_user_file

FORMAT = 1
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

_TOP = ("format", "description", "rules")
_CHOICES = ("effect", "source", "status")
_MAX_NODES = MAX_RULES * (2 * len(FIELDS) + 1) + 10


@dataclass(frozen=True)
class Pack:
    """A well-formed pack. `lines` holds, for each rule, the line of each of its keys."""

    path: Path
    description: str
    rules: list[StoredRule]
    lines: list[dict[str, int]]

    def check(self, vocabulary: Vocabulary | None) -> None:
        """Refuse the pack unless every rule compiles and uses only names that exist."""
        for rule, lines in zip(self.rules, self.lines, strict=True):
            line = lines.get("action", lines["text"])
            try:
                if rule.action is not None:
                    check_rule(rule.model_copy(update={"when": None}), vocabulary)
                line = lines.get("when", line)
                check_rule(rule, vocabulary)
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
        for rule in ordered
    ]
    about = {"description": shown("description", description)} if description else {}
    yaml, text = YAML(), io.StringIO()
    yaml.width = MAX_BYTES
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump({"format": FORMAT, **about, "rules": entries}, text)
    return text.getvalue()


def _pack(path: Path, root: Node) -> Pack:
    if not isinstance(root.value, dict):
        raise Fault(root.line, "A pack starts with `format: 1`, then has a list under `rules:`.")
    # Before the other keys, since a newer format may have new ones.
    version = _text(root.value["format"], "format") if "format" in root.value else None
    line = root.value.get("format", root).line
    if version is None or not re.fullmatch(r"[1-9][0-9]{0,5}(\.0)?", version):
        raise Fault(
            line, f"The pack names no format that exists. Start it with `format: {FORMAT}`."
        )
    if float(version) > FORMAT:
        raise Fault(
            line,
            f"The pack has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade meta-policy-reflexion.",
        )
    _check_keys(root.value, _TOP)
    listed = root.value.get("rules", root)
    if not isinstance(listed.value, list):
        raise Fault(listed.line, "Put the rules under `rules:`, each starting with `- text:`.")
    if len(listed.value) > MAX_RULES:
        raise Fault(listed.value[MAX_RULES].line, f"Over {MAX_RULES:,} rules. Split the pack.")
    about = root.value.get("description")
    parsed = [_rule(node) for node in listed.value]
    rules, lines = [rule for rule, _ in parsed], [each for _, each in parsed]
    return Pack(path, (about and _text(about, "description")) or "", rules, lines)


def _rule(node: Node) -> tuple[StoredRule, dict[str, int]]:
    if not isinstance(node.value, dict) or "text" not in node.value:
        if isinstance(node.value, dict):
            _check_keys(node.value, FIELDS)
        raise Fault(node.line, "Each rule needs its words, as `- text: ...`.")
    _check_keys(node.value, FIELDS)
    lines = {name: each.line for name, each in node.value.items()}
    values = {name: _text(each, name) for name, each in node.value.items()}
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
    return rule.model_copy(update={"id": rule_id(rule), "status": status}), lines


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
