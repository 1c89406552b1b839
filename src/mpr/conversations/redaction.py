"""Passing all that a conversation holds through the user's redaction hook."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpr.errors import InputError
from mpr.records import Episode, Seen, Step, Try
from mpr.syntax import Syntax, tool_action

MAX_TEXT = 20_000


@dataclass(frozen=True)
class Redactor:
    hook: Callable[[str], str] | None

    def text(self, text: str) -> str:
        # Cut afterwards: the hook would not recognise half a secret.
        return self._hidden(text)[:MAX_TEXT]

    def action(self, action: str) -> str:
        """Argument by argument, so that the result is still a call that rules can be tested on."""
        parsed = Syntax({}).parse(action)
        if not parsed.known:
            return self.text(action)
        return tool_action(parsed.name, self._value(parsed.args))

    def episode(self, episode: Episode) -> Episode:
        start = episode["start"]
        return {
            **episode,
            "start": Seen(
                text=self.text(start["text"]),
                task=self.text(start["task"]),
                earlier=[self.action(action) for action in start["earlier"]],
                tools=start["tools"],
            ),
            "steps": [self._step(step) for step in episode["steps"]],
        }

    def _step(self, step: Step) -> Step:
        return {
            **step,
            "tries": [self._try(each) for each in step["tries"]],
            "action": self.action(step["action"]),
            "result": {**step["result"], "text": self.text(step["result"]["text"])},
        }

    def _try(self, each: Try) -> Try:
        rejection = each["rejection"]
        if rejection and self.hook:
            # Facts such as `words` hold text in pieces, which the hook would not recognise.
            facts = {k: v for k, v in rejection["facts"].items() if k.startswith("action.args")}
            rejection = {**rejection, "facts": self._value(facts)}
        return Try(
            action=each["action"] and self.action(each["action"]),
            thought=self.text(each["thought"]),
            calls=each["calls"],
            rejection=rejection,
        )

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hidden(key): self._value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item) for item in value]
        # A card number may come as a number. One that the hook leaves alone stays a number.
        hidden = self._hidden(str(value))
        return value if hidden == str(value) else hidden

    def _hidden(self, text: str) -> str:
        hidden = self.hook(text) if self.hook else text
        if not isinstance(hidden, str):
            raise InputError(f"`redact` returned {type(hidden).__name__}. Return the text to keep.")
        return hidden
