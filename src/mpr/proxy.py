"""The guard in front of an MCP server, for clients whose code cannot be changed.

fastmcp relays every request. This adds one thing: a tool call is checked before it is passed on.
"""

import asyncio
import json
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

from fastmcp import Client, Context, FastMCP
from fastmcp.client.transports import ClientTransport, StdioTransport, StreamableHttpTransport
from fastmcp.server.dependencies import get_context
from fastmcp.server.middleware import CallNext, Middleware, MiddlewareContext
from fastmcp.server.providers.proxy import FastMCPProxy, StatefulProxyClient
from fastmcp.tools import Tool, ToolResult
from mcp import MCPError, types
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from mpr.conversations.model import REPLY, Event, Said, ToolCall
from mpr.errors import InputError
from mpr.guard.arguments import tools_of
from mpr.guard.guard import Guard
from mpr.guard.turn import UNFINISHED, Turn
from mpr.memory.rules.call_facts import OUT_OF_SIGHT
from mpr.memory.rules.calls import Hold
from mpr.memory.rules.conditions import reads
from mpr.rule import StoredRule
from mpr.text import one_line

NOBODY_TO_ASK = "It needs a person's approval, and this client cannot ask for one."
DECLINED = "A person declined this call."
NO_SESSION = (
    "Rules read a connection's earlier calls, so this proxy needs a session. Connect with "
    "`initialize`, as in MCP 2025-11-25 and earlier."
)
SAVE_SECONDS = 0.2
"""The least time between two saves of a conversation that is still going on."""
_MESSAGES = ("said", "task", "words", "replies")


def command_server(command: Sequence[str]) -> Callable[[], ClientTransport]:
    """Each connection gets a process of its own, as it would with no proxy."""
    program, *args = command
    return lambda: StdioTransport(program, args, env=dict(os.environ), keep_alive=False)


def url_server(url: str, headers: Mapping[str, str]) -> Callable[[], ClientTransport]:
    return lambda: StreamableHttpTransport(url, headers=dict(headers))


def build_proxy(guard: Guard, server: Callable[[], ClientTransport]) -> FastMCP[Any]:
    guarding = _Guarding(guard, server)
    return FastMCPProxy(
        name="mpr proxy",
        client_factory=guarding.upstream,
        middleware=[guarding],
        identity="upstream",
        provider_error_strategy="raise",
        dereference_schemas=False,
    )


def serve_stdio(proxy: FastMCP[Any]) -> None:
    """fastmcp's own loop lets a client's first request settle on a version with no session, after
    which it cannot fall back. This one serves only the versions that have one."""
    server = proxy._mcp_server

    async def serve() -> None:
        async with server.lifespan(server) as state, stdio_server() as streams:
            options = server.create_initialization_options()
            await serve_loop(server, *streams, lifespan_state=state, init_options=options)

    asyncio.run(serve())


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        why = error.strerror or error
        raise InputError(f"Cannot listen on {host}:{port}: {why}. Choose another.") from error


def serve_http(proxy: FastMCP[Any], listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    proxy.run(
        "http",
        show_banner=False,
        log_level="WARNING",
        host=host,
        port=port,
        path="/mcp",
        sockets=[listener],
        stateless_http=False,
        host_origin_protection="auto",
    )


def out_of_reach(rules: Iterable[StoredRule]) -> Iterator[str]:
    """A line for each rule that needs what a proxy never sees."""
    for rule in rules:
        paths = reads(rule)
        if rule.actions == (REPLY,):
            why = "is on the agent's reply, which the proxy does not see. It never fires"
        elif any(path[0] in _MESSAGES or path[:2] == ("action", "sources") for path in paths):
            why = "reads messages, which the proxy does not see. Where they matter, it is unknown"
        elif any(path[0] == "context" for path in paths):
            why = (
                "reads `context`, which the proxy does not have. Where that matters, it is unknown"
            )
        else:
            continue
        holds = rule.approved and rule.status == "enforced" and rule.actions != (REPLY,)
        yield f"The rule {rule.id} {why}{' and blocks' if holds else ''}: {one_line(rule.text, 80)}"


class _Connection:
    """One client's connection: its conversation, and its own connection to the server."""

    def __init__(self, guard: Guard, transport: ClientTransport) -> None:
        self.guard = guard
        self.client: StatefulProxyClient[Any] = StatefulProxyClient(transport)
        self.tools: dict[str, Any] = {}
        self._turn: asyncio.Future[Turn] | None = None
        self._saving: asyncio.Task[None] | None = None
        self._changed, self._closed = False, asyncio.Event()

    async def turn(self) -> Turn:
        """It begins with the first call, so a client that only lists tools leaves no record."""
        if self._turn is None:
            self._turn = asyncio.ensure_future(asyncio.to_thread(self._begin))
        turn = await asyncio.shield(self._turn)
        if turn.tools != self.tools:
            turn.tools = self.tools
            await asyncio.to_thread(self.guard.meet, turn.state["namespace"], self.tools)
        return turn

    def _begin(self) -> Turn:
        unseen: list[Event] = [
            Said(type="said", by="agent", text="", message=OUT_OF_SIGHT, cut=True),
            Said(type="said", by="user", text="", message=OUT_OF_SIGHT, cut=True),
        ]
        namespace = self.guard.memories.named(None)
        return Turn(self.guard, self.guard.begin(unseen, namespace, None, None), {})

    def save_soon(self, turn: Turn) -> None:
        self._changed = True
        if self._saving is None or self._saving.done():
            self._saving = asyncio.create_task(self._save(turn))

    async def _save(self, turn: Turn) -> None:
        """Each save writes all of it, so a long conversation is saved less often."""
        while self._changed and not self._closed.is_set():
            self._changed, started = False, time.monotonic()
            await asyncio.to_thread(turn.save, UNFINISHED, ended=False)
            pause = max(SAVE_SECONDS, 10 * (time.monotonic() - started))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), pause)

    async def close(self) -> None:
        self._closed.set()
        if self._saving is not None:
            await self._saving
        if self._turn is not None:
            await asyncio.to_thread((await self._turn).end)


class _Guarding(Middleware):
    def __init__(self, guard: Guard, server: Callable[[], ClientTransport]) -> None:
        self._guard, self._server = guard, server

    def upstream(self) -> Client[Any]:
        return self._connection(get_context()).client.new_stateful()

    def _connection(self, context: Context) -> _Connection:
        # Nothing public tells when a connection ends. fastmcp's own stateful proxy does the same.
        front = context.session._connection
        if "mpr" not in front.state:
            front.state["mpr"] = _Connection(self._guard, self._server())
            front.exit_stack.push_async_callback(front.state["mpr"].close)
        connection: _Connection = front.state["mpr"]
        return connection

    async def on_request(
        self, context: MiddlewareContext[Any], call_next: CallNext[Any, Any]
    ) -> Any:
        """Later versions of MCP make each request a connection of its own, which would reset every
        limit. A client that is refused one of them goes on with a session."""
        request = get_context().request_context
        if request and request.protocol_version in MODERN_PROTOCOL_VERSIONS:
            raise MCPError(types.METHOD_NOT_FOUND, NO_SESSION)
        return await call_next(context)

    async def on_list_tools(
        self, context: MiddlewareContext[Any], call_next: CallNext[Any, Sequence[Tool]]
    ) -> Sequence[Tool]:
        listed = await call_next(context)
        self._connection(get_context()).tools = tools_of(listed)
        return listed

    async def on_call_tool(
        self,
        context: MiddlewareContext[types.CallToolRequestParams],
        call_next: CallNext[types.CallToolRequestParams, ToolResult],
    ) -> ToolResult:
        client, name = get_context(), context.message.name
        connection = self._connection(client)
        if name not in connection.tools:
            connection.tools = tools_of(await client.fastmcp.list_tools())
        if name not in connection.tools:
            # A server may know a listed tool by other names too, and no rule would match those.
            return ToolResult(f"Unknown tool: {name!r}", is_error=True)
        turn, id = await connection.turn(), uuid4().hex
        call = await asyncio.to_thread(turn.prepare, name, context.message.arguments or {}, id, id)
        try:
            await _admit(turn, call, client)
            if "rejection" in call:
                return ToolResult(call["result"], is_error=True)
            connection.save_soon(turn)
            return await _passed_on(turn, call, lambda: call_next(context))
        finally:
            connection.save_soon(turn)


async def _admit(turn: Turn, call: ToolCall, client: Context) -> None:
    """Other calls may end while a person thinks, so an approved call is checked again."""
    approved: list[str] = []
    while (hold := await asyncio.to_thread(turn.admit, call, approved=approved)) is not None:
        if hold.power != "ask":
            return
        if why_not := await _ask(client, call, hold):
            await asyncio.to_thread(turn.add, call, hold, why_not)
            return
        approved += hold.rule_ids
        call.pop("running", None)


async def _ask(client: Context, call: ToolCall, hold: Hold) -> str | None:
    """Why the call may not run, or None if a person has agreed to it."""
    able = client.session.client_capabilities
    if able is None or able.elicitation is None:
        return NOBODY_TO_ASK
    arguments = json.dumps(call["args"], ensure_ascii=False)
    lines = [f"Allow {call['name']} {arguments}?", *(block.reason for block in hold.blocks)]
    try:
        answer = await client.session.elicit(
            "\n".join(map(one_line, lines)),
            {"type": "object", "properties": {}},
            related_request_id=client.request_id,
        )
    except MCPError:
        return NOBODY_TO_ASK
    return None if answer.action == "accept" else DECLINED


async def _passed_on(turn: Turn, call: ToolCall, send: Callable[[], Any]) -> ToolResult:
    """A call that is cancelled, or whose server dies, may have had its effect. So it stays among
    those that are running, which count towards a limit and satisfy no precondition."""
    try:
        result: ToolResult = await send()
    except Exception as error:
        answer = error if isinstance(error, MCPError) else error.__cause__
        if isinstance(answer, MCPError) and answer.code == types.INVALID_PARAMS:
            await asyncio.to_thread(turn.finish_call, call, answer)
        raise
    returned = types.CallToolResult(
        content=result.content,
        structured_content=result.structured_content,
        is_error=result.is_error,
    )
    await asyncio.to_thread(turn.finish_call, call, returned)
    return result
