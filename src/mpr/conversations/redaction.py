"""Passing all that a conversation holds through the user's redaction hook, and cutting it short."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mpr.conversations.model import Conversation, Event, ToolCall
from mpr.errors import InputError
from mpr.records import Json

MAX_TEXT = 20_000
MAX_VALUE = 2 * MAX_TEXT
"""For an argument that is a list or a map, as JSON."""
MAX_DATA = 1_000_000
"""For a result that is JSON, since rules could not read half of it."""


@dataclass(frozen=True)
class Redactor:
    hook: Callable[[str], str] | None
    cut: bool = True
    """Whether long texts are cut too."""

    def text(self, text: str) -> str:
        # Cut afterwards: the hook would not recognise half a secret.
        return self._hidden(text)[: MAX_TEXT if self.cut else None]

    def conversation(self, conversation: Conversation) -> Conversation:
        result = conversation | {"events": [self.event(e) for e in conversation["events"]]}
        return result | {"comment": self.text(result["comment"])} if "comment" in result else result

    def event(self, event: Event) -> Event:
        if event["type"] == "call":
            return self.call(event)
        # A policy is often longer than any message, and the learner needs all of it.
        hide = self._hidden if event["by"] == "system" else self.text
        return {**event, "text": hide(event["text"])[:MAX_DATA]}

    def call(self, call: ToolCall) -> ToolCall:
        """Argument by argument, so that it is still a call that rules can be tested on."""
        call = {**call, "args": self._fields(call["args"])}
        if call["result"] is not None:
            call["result"] = self._result(call["result"])
        if "context" in call:
            call["context"] = self._fields(call["context"])
        if rejection := call.get("rejection"):
            # Other facts may hold text in pieces, which the hook would not recognise.
            whole = ("action.args",) if self.hook else ("",)
            facts = {k: v for k, v in rejection["facts"].items() if k.startswith(whole)}
            reason = self.text(rejection["reason"])
            call["rejection"] = {**rejection, "reason": reason, "facts": self._fields(facts)}
        return call

    def _result(self, text: str) -> str:
        if not text.lstrip().startswith(("{", "[")) or len(text) > MAX_DATA:
            return self.text(text)
        if self.hook:
            # Value by value first: over the whole text, a pattern would swallow the quotes.
            with suppress(json.JSONDecodeError, RecursionError):
                value = json.loads(text)
                hidden = Redactor(self.hook, cut=False)._value(value)
                text = text if hidden == value else json.dumps(hidden, ensure_ascii=False)
        return self._hidden(text)

    def _fields(self, fields: Json) -> Json:
        kept: Json = self._value(fields)
        for name, value in kept.items() if self.cut else ():
            if isinstance(value, dict | list) and len(text := json.dumps(value)) > MAX_VALUE:
                kept[name] = text[:MAX_TEXT]
        return kept

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(key): self._value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item) for item in value]
        # A card number may come as a number. One that the hook leaves alone stays a number.
        hidden = self.text(str(value))
        return value if hidden == str(value) else hidden

    def _hidden(self, text: str) -> str:
        hidden = self.hook(text) if self.hook else text
        if not isinstance(hidden, str):
            raise InputError(f"`redact` returned {type(hidden).__name__}. Return the text to keep.")
        return hidden
