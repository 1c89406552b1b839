"""Prompt templates, and model calls that are recorded."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from mpr.models.chat import Chat
from mpr.records import Call, Message, Role, prompts_of
from mpr.text import quoted


class Prompts:
    """The templates in the `prompts` folder beside a module."""

    def __init__(self, module_file: str) -> None:
        self._folder = Path(module_file).with_name("prompts")

    def __call__(self, name: str, **values: Any) -> str:
        return _templates(self._folder).get_template(f"{name}.jinja").render(**values).strip()


def ask(
    chat: Chat, role: Role, prompt: list[Message], earlier: Sequence[Call], **options: Any
) -> Call:
    """Call the model. The record holds only what the prompt adds to the role's earlier one."""
    reply = chat.ask(prompt, **options)
    previous = prompts_of([call for call in earlier if call["role"] == role])
    keep = 0
    for old, new in zip(previous[-1] if previous else [], prompt, strict=False):
        if old != new:
            break
        keep += 1
    record = Call(
        role=role,
        model=chat.name,
        keep=keep,
        sent=prompt[keep:],
        reply=reply.text,
        usage=reply.usage,
        seconds=round(reply.seconds, 3),
        cached=reply.cached,
    )
    if reply.cut_off:
        record["partial"] = reply.partial
    return record | {"tool_calls": list(reply.tool_calls)} if reply.tool_calls else record


@cache
def _templates(folder: Path) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters["quoted"] = quoted
    return templates
