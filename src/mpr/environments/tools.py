"""LangChain tools and a check, as an `Environment`."""

import inspect
import json
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from langchain_core.tools import BaseTool, ToolException
from langchain_core.tools import tool as make_tool
from pydantic import ValidationError

from mpr.background import run_coroutine
from mpr.conversations.model import FailureTest, Tool, ToolCall
from mpr.conversations.results import settle
from mpr.conversations.values import Uncheckable
from mpr.environment import Observation
from mpr.errors import EnvironmentFault, InputError
from mpr.guard.arguments import describe, received
from mpr.syntax import syntax_of, tool_action
from mpr.text import one_line, with_article
from mpr.verdicts import read_verdict

FINISH = "finish"
MAX_RESULT_CHARS = 8000
HOW = (
    'An action is a tool\'s name and then its arguments as one JSON object: name {"key": "value"}\n'
    f'When the task is done, end it with: {FINISH} {{"answer": "your answer, if one is wanted"}}'
)
FINISHING = Tool(
    description="End the task.",
    parameters={
        "type": "object",
        "properties": {
            "answer": {"type": "string", "description": "Your answer, if one is wanted."}
        },
    },
)

Checked = bool | tuple[bool, str]


class ToolEnvironment:
    """The agent calls tools, then `finish`; `check(task, answer)` says whether it succeeded.

    The check may be async, and returns True, False or `(False, why)`. `failed(tool, result)` says
    which results are failures, in place of the usual signs. `clock()` gives the time that
    rules see as `now`.

    `tasks` maps each id to its goal, or lists goals that are their own ids. `reset(task)` puts
    whatever the tools work on back to the start of that task. Giving it declares that calls are
    harmless to repeat: without it, nothing is ever retried or replayed.
    """

    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        tasks: Mapping[str, str] | Sequence[str],
        check: Callable[[str, str], Checked | Awaitable[Checked]],
        *,
        reset: Callable[[str], object] | None = None,
        instructions: str = "",
        name: str = "tools",
        failed: FailureTest | None = None,
        clock: Callable[[], datetime] = datetime.now,
    ) -> None:
        if isinstance(tasks, str) or not tasks:
            raise InputError("`tasks` must be a list of goals, or a dict from ids to goals.")
        for what, given in (
            ("check", check),
            ("reset", reset or check),
            ("failed", failed or check),
            ("clock", clock),
        ):
            if not callable(given):
                found = with_article(type(given).__name__)
                raise InputError(f"`{what}` must be a function, not {found}.")
        made = [each if isinstance(each, BaseTool) else make_tool(each) for each in tools]
        self._tools = {each.name: each for each in made}
        if len(self._tools) < len(made) or FINISH in self._tools:
            raise InputError(f"Each tool needs its own name, and `{FINISH}` is taken. Rename one.")
        if spaced := [each for each in self._tools if len(each.split()) != 1]:
            raise InputError(f"A tool's name must be one word. Rename {spaced[0]!r}.")
        self._goals = dict(tasks) if isinstance(tasks, Mapping) else {goal: goal for goal in tasks}
        self._check, self._reset, self._failed, self._clock = check, reset, failed, clock
        described = {each.name: describe(each) for each in made}
        self._schemas = described | {FINISH: FINISHING}
        self._arguments = {key: list(_parameters(each)) for key, each in self._schemas.items()}
        self.name = name
        self.replay_safe = reset is not None
        self._system = instructions
        usages = map(_usage, described, described.values())
        self.instructions = "\n".join([instructions, HOW, "Tools:", *usages]).strip()
        # The tools share one world. It holds the work of one session, whichever acted last.
        self._lock = threading.Lock()
        self._holder: _ToolSession | None = None

    def tasks(self) -> list[str]:
        return list(self._goals)

    def open(self, task: str) -> "_ToolSession":
        if task not in self._goals:
            raise InputError(f"There is no task {one_line(task, 80)!r}. See tasks().")
        return _ToolSession(self, task)

    def as_received(self, text: str) -> str:
        """The call with its types converted and its defaults filled in."""
        action = syntax_of({}).parse(text)
        if action.name not in self._tools or (not action.known and action.args["text"]):
            return text
        sent = dict(action.args) if action.known else {}
        return tool_action(action.name, received(self._tools[action.name], sent))

    def _now(self) -> str:
        now = self._clock()
        return (now if now.tzinfo else now.astimezone()).isoformat()

    def _step(self, session: "_ToolSession", action: str) -> Observation:
        with self._lock:
            holder, self._holder = self._holder, None
            if self._reset is not None and (holder is not session or not session.past):
                _awaited(self._reset(session.task))
                self._catch_up(session)
            result = self._run(session.task, action)
            session.past.append((action, result.text))
            self._holder = session
            return result

    def _catch_up(self, session: "_ToolSession") -> None:
        for action, text in session.past:
            if self._run(session.task, action).text != text:
                raise EnvironmentFault(
                    f"After reset(), `{one_line(action, 80)}` gave another result. Make reset() "
                    "restore all that the tools use, or leave it out so that nothing is repeated."
                )

    def _run(self, task: str, text: str) -> Observation:
        action = syntax_of({}).parse(text)
        if action.name not in self._arguments:
            return _refused(f"There is no such tool. Tools: {', '.join(self._arguments)}.")
        if not action.known and action.args["text"]:
            return _refused(f"The arguments are not one JSON object. {HOW}")
        args = dict(action.args) if action.known else {}
        if unknown := args.keys() - self._arguments[action.name]:
            known = ", ".join(self._arguments[action.name]) or "none"
            return _refused(f"Unknown argument `{min(unknown)}`. Its arguments: {known}.")
        if action.name == FINISH:
            return self._finish(task, _as_text(args.get("answer", "")))
        seen = _call(self._tools[action.name], args, self._failed)
        with suppress(Uncheckable):  # Reached only with the guard off.
            seen.received = form if (form := self.as_received(text)) != text else ""
        return seen

    def _finish(self, task: str, answer: str) -> Observation:
        verdict = read_verdict(_awaited(self._check(task, answer)), "The check")
        if verdict is None:
            raise InputError('The check returned None. Return True, False or (False, "why").')
        why = f": {verdict.comment}" if verdict.comment else "."
        text = _cut(f"The check {'passed' if verdict.passed else 'failed'}{why}")
        return Observation(text=text, won=verdict.passed, done=True)


def answer_in(action: str) -> str | None:
    """What a `finish` call gave as its answer."""
    call = syntax_of({}).parse(action)
    return _as_text(call.args.get("answer", "")) if call.name == FINISH else None


class _ToolSession:
    def __init__(self, environment: ToolEnvironment, task: str) -> None:
        self.environment, self.task = environment, task
        self.past: list[tuple[str, str]] = []

    def reset(self) -> Observation:
        self.past = []
        environment = self.environment
        return Observation(
            text=environment._goals[self.task],
            tools=environment._arguments,
            schemas=environment._schemas,
            system=environment._system,
            time=environment._now(),
        )

    def step(self, action: str) -> Observation:
        seen = self.environment._step(self, action)
        return seen.model_copy(update={"time": self.environment._now()})


def is_only_async(tool: BaseTool) -> bool:
    return getattr(tool, "func", True) is None


def _call(tool: BaseTool, args: dict[str, Any], failed: FailureTest | None) -> Observation:
    """A wrong call is the agent's mistake, and it is told. Any other error ends the episode."""
    call = {"type": "tool_call", "id": "call", "name": tool.name, "args": args}
    try:
        message = run_coroutine(tool.ainvoke(call)) if is_only_async(tool) else tool.invoke(call)
    except ToolException as error:
        return _refused(str(error))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        return _refused(f"Wrong arguments. {'; '.join(problems)}.")
    ran = ToolCall(type="call", id="call", name=tool.name, args=args, status="ok", result=None)
    settle(ran, message, failed)
    text = ran["result"] or ""
    cut = ran.get("cut", False) or len(text) > MAX_RESULT_CHARS
    return Observation(text=_cut(text), no_effect=ran["status"] == "failed", cut=cut)


def _refused(why: str) -> Observation:
    return Observation(text=_cut(f"Error: {why}"), no_effect=True)


def _cut(text: str) -> str:
    extra = len(text) - MAX_RESULT_CHARS
    return text if extra <= 0 else f"{text[:MAX_RESULT_CHARS]} ({extra:,} more characters)"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _awaited(value: object) -> object:
    return run_coroutine(value) if inspect.isawaitable(value) else value


def _parameters(tool: Tool) -> dict[str, Any]:
    return dict(tool["parameters"].get("properties", {}))


def _usage(name: str, tool: Tool) -> str:
    return f"- {name}: {one_line(tool['description'])} Arguments: {_as_text(_parameters(tool))}"
