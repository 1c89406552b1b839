"""One step of an agent's model: rules go into its prompt, and its answer is checked.

The caller asks its model in a loop, so that this serves sync and async callers alike:

    while step.reply is None:
        with step.streaming():
            step.take(model.invoke([step.system, *step.messages]))
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langgraph.errors import GraphBubbleUp

from mpr.guard.arguments import AnyTool, tools_of
from mpr.guard.guard import Guard
from mpr.guard.reporting import logged
from mpr.guard.turn import Turn, rules_block
from mpr.integrations.state import GraphTurn, GuardState, State, opened, resume, stored
from mpr.models.replies import call_as_text, incomplete

WRITTEN_CALL = (
    "You wrote a tool call as text, so it did not run. Make it as a real tool call, or answer in "
    "plain words."
)
CUT_CALL = "Your tool call did not run, because {}. Make it again."
NO_VALID_CALL = "I stopped before this request was complete, because I could not make a valid call."


class ModelStep:
    def __init__(
        self,
        guard: Guard,
        state: State,
        runtime: Any,
        system: SystemMessage | None,
        messages: Sequence[AnyMessage],
        tools: Iterable[AnyTool],
        actor: str,
    ) -> None:
        self._state, self._tools = state, {}
        with logged("describe the tools"):
            self._tools = tools_of(tools)
        self.turn = turn = resume(guard, state, runtime, self._tools)
        now = cast(GraphTurn, turn.state)
        opened(now["key"]).batches.clear()
        self._has_new_tools = turn.tools != (state.get("mpr_tools") or {})
        if not now["asked"] and system is not None:
            turn.note_system(str(system.text), (state.get("mpr_thread") or {}).get("system", ""))
        if not now["asked"] or self._has_new_tools:
            guard.meet(now["namespace"], turn.tools)
        now["asked"], now["actor"] = True, actor
        self.rules = turn.recall()
        self.system = with_rules(system, rules_block(self.rules))
        self.messages = _with_reminder(list(messages), turn)
        nudges = "smollm" in actor.casefold() if guard.nudge is None else guard.nudge
        if nudges and (nudge := turn.nudge()):
            self.messages.append(HumanMessage(nudge))
        self.reply = self._given_up()
        """None until there is one to keep."""
        self._may_be_held = turn.may_hold_reply()
        self._invalid = 0

    def take(self, reply: AIMessage) -> None:
        """Keep the model's reply, or else add to `messages` why it must try again."""
        text, why = str(reply.text), incomplete(reply)
        calls = bool(reply.tool_calls or reply.invalid_tool_calls)
        if (calls and why) or (not calls and call_as_text(text, self._tools)):
            self._invalid += 1
            self._send_back(text, CUT_CALL.format(why) if calls else WRITTEN_CALL)
            if self._invalid > self.turn.guard.max_refusals:
                self.reply, self.turn.state["stop"] = AIMessage(NO_VALID_CALL), "no valid call"
        elif not calls and (refusal := self.turn.hold_reply(text)):
            self._send_back(text, refusal.text)
            self.reply = self._given_up()
        else:
            self.reply, self.turn.state["stop"] = reply, why

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """A reply that a rule may hold is kept from the host's streams. Tracers still see it."""
        if not self._may_be_held:
            yield
            return
        config = ensure_config()
        if isinstance(callbacks := config.get("callbacks"), BaseCallbackManager):
            config["callbacks"] = quiet = callbacks.copy()
            for handler in callbacks.handlers:
                # Only the handlers that feed a stream have this.
                if hasattr(handler, "tap_output_aiter"):
                    quiet.remove_handler(handler)
        token = var_child_runnable_config.set(config)
        try:
            yield
        finally:
            var_child_runnable_config.reset(token)

    def update(self) -> GuardState:
        """To apply together with the reply."""
        update = GuardState(mpr_turn=stored(self.turn))
        if self._state.get("mpr_calls"):
            update["mpr_calls"] = []
        return update | {"mpr_tools": self.turn.tools} if self._has_new_tools else update

    def broke_off(self, error: BaseException) -> None:
        """If other middleware lets the turn go on after all, its last record replaces this one."""
        if not isinstance(error, GraphBubbleUp):
            self.turn.save(f"the model raised {type(error).__name__}")

    def _send_back(self, text: str, notice: str) -> None:
        self.messages = [*self.messages, AIMessage(text or "(no text)"), HumanMessage(notice)]

    def _given_up(self) -> AIMessage | None:
        text = self.turn.given_up
        return None if text is None else AIMessage(text)


def with_rules(system: SystemMessage | None, block: str) -> SystemMessage | None:
    if not block:
        return system
    if system is None:
        return SystemMessage(block)
    return cast(SystemMessage, _extended(system, block))


def _with_reminder(messages: list[AnyMessage], turn: Turn) -> list[AnyMessage]:
    """It follows the result that cleared the way, in this prompt only."""
    if messages and isinstance(messages[-1], ToolMessage) and (reminder := turn.reminder()):
        return [*messages[:-1], _extended(messages[-1], reminder)]
    return messages


def _extended(message: AnyMessage, text: str) -> AnyMessage:
    if isinstance(message.content, str):
        return message.model_copy(update={"content": f"{message.content}\n\n{text}"})
    blocks = [*message.content, {"type": "text", "text": text}]
    return message.model_copy(update={"content": blocks})
