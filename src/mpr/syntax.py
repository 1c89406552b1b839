"""Reading an action's text as a name and arguments."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

Templates = Mapping[str, Sequence[str]]
"""Action name -> its forms, such as `"give {item} to {person}"`. The first form is canonical."""

_ROLE = re.compile(r"\{(\w+)\}")
_INSTANCE = re.compile(r"\s+\d+$")


@dataclass(frozen=True)
class Action:
    """One action. `text` is its canonical wording; `known` says whether a template matched."""

    name: str
    text: str
    args: Mapping[str, Any] = field(default_factory=dict)
    known: bool = True


def kind_of(value: str) -> str:
    """The kind of a numbered thing: `door 2` is a `door`."""
    return _INSTANCE.sub("", value)


def tool_action(name: str, args: Mapping[str, Any]) -> str:
    """A tool call as action text: the tool's name, then its arguments as JSON."""
    return f"{name} {json.dumps(args, sort_keys=True, ensure_ascii=False, default=str)}"


class Syntax:
    """Parses action text by templates, else as `name {JSON}`, else as a first word and the rest."""

    def __init__(self, templates: Templates) -> None:
        self.templates = templates
        forms = [(name, form) for name, forms in templates.items() for form in forms]
        # More fixed text first, so that `look at {thing}` wins over `look {way}`.
        forms.sort(key=lambda pair: -len(_ROLE.sub("", pair[1])))
        self._patterns = [(name, _pattern(form)) for name, form in forms]
        self.parse = lru_cache(maxsize=8192)(self._parse)

    @property
    def roles(self) -> dict[str, list[str]]:
        """Each action name with the names of its arguments."""
        return {name: _ROLE.findall(forms[0]) for name, forms in self.templates.items()}

    def _parse(self, text: str) -> Action:
        text = text.strip()
        for name, pattern in self._patterns:
            if match := pattern.fullmatch(text):
                args = match.groupdict()
                return Action(name, _fill(self.templates[name][0], args), args)
        name, rest = [*text.split(maxsplit=1), "", ""][:2]
        if (call := _json_object(rest)) is not None:
            return Action(name, tool_action(name, call), call)
        return Action(name.lower(), text, {"text": rest}, known=False)


def syntax_of(templates: Templates) -> Syntax:
    """A shared `Syntax`, so that its cache of parses outlives an episode."""
    return _shared(tuple((name, tuple(forms)) for name, forms in templates.items()))


@lru_cache(maxsize=32)
def _shared(templates: tuple[tuple[str, tuple[str, ...]], ...]) -> Syntax:
    return Syntax(dict(templates))


def _pattern(form: str) -> re.Pattern[str]:
    parts = _ROLE.split(form)
    pieces = (f"(?P<{part}>.+?)" if i % 2 else re.escape(part) for i, part in enumerate(parts))
    return re.compile("".join(pieces), re.IGNORECASE | re.DOTALL)


def _fill(form: str, args: Mapping[str, str]) -> str:
    return _ROLE.sub(lambda role: args[role[1]], form)


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
