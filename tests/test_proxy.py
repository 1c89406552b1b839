"""`mpr proxy` as a process of its own, between a real MCP client and a real server."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest
from fake_embeddings import WordEmbeddings
from fastmcp import Client
from fastmcp.client.elicitation import ElicitResult
from fastmcp.client.transports import StdioTransport
from mcp import MCPError
from mcp_shop import server
from places import ROOT
from typer.testing import CliRunner

import mpr
from mpr.cli import app
from mpr.conversations.readers import read_logs
from mpr.errors import MprError
from mpr.memory.store.memory import RuleMemory
from mpr.rule import Rule

SHOP = [sys.executable, str(ROOT / "tests/support/mcp_shop.py")]
ENV = {**os.environ, "SHOP_MARK": "!"}
LIMIT = "history.map(h, h.name == 'refund', h.args.amount).sum() + action.args.amount > 500"
RULES = [
    ("A sent order stays paid.", "forbid", "refund", "action.about.order.state == 'sent'"),
    ("Refund at most 500 in all.", "forbid", "refund", LIMIT),
    ("A manager approves 77.", "ask", "refund", "action.args.amount == 77"),
    ("The user agrees to 13.", "forbid", "refund", "action.args.amount == 13 && size(said) == 0"),
    ("Only staff refund 14.", "forbid", "refund", "action.args.amount == 14 && !context.staff"),
    ("Promise nothing.", "forbid", "(reply)", "action.args.text.contains('promise')"),
]


def remember(folder):
    memory = RuleMemory(folder / "rules", embeddings=WordEmbeddings())
    for text, effect, action, when in RULES:
        memory.add(Rule(text=text, effect=effect, action=action, when=when))
    return memory


def proxy_of(folder):
    return [sys.executable, "-m", "mpr", "proxy", "--memory", str(folder / "rules")]


@contextmanager
def started(command):
    process = subprocess.Popen(command, env=ENV, stderr=subprocess.PIPE, text=True)
    try:
        yield process
    finally:
        process.terminate()
        process.communicate(timeout=30)


async def text(client, tool, **args):
    result = await asyncio.wait_for(client.call_tool(tool, args, raise_on_error=False), 30)
    return " ".join(block.text for block in result.content)


def test_over_stdio_calls_are_guarded_and_recorded_and_the_rest_passes_through(tmp_path):
    memory, asked, progress = remember(tmp_path), [], []

    async def person(message, *_):
        asked.append(message)
        if message == "Which colour?":
            return {"name": "red"}
        return ElicitResult(action="accept" if len(asked) == 1 else "decline", content={})

    async def on_progress(*step):
        progress.append(step)

    def connected(command):
        transport = StdioTransport(command[0], command[1:], ENV, None, False, tmp_path / "log")
        handlers = {"elicitation_handler": person, "progress_handler": on_progress}
        return Client(transport, sampling_handler=lambda *_: "Buy more.", **handlers)

    async def talk():
        listed = await server.list_tools()
        async with connected([*proxy_of(tmp_path), "--", *SHOP]) as client:
            assert "First call get_order with order 8" in await text(
                client, "refund", order=8, amount=1
            )
            await text(client, "get_order", order=7), await text(client, "get_order", order=8)
            assert 'state is "sent"' in await text(client, "refund", order="7", amount=1)
            assert "cannot be seen from here" in await text(client, "refund", order=8, amount=13)
            assert await text(client, "refund", order=8, amount=77) == "Refunded."
            assert "A person declined" in await text(client, "refund", order=8, amount=77)
            at_once = [text(client, "refund", order=8, amount="300", seconds=0.2) for _ in "ab"]
            assert (await asyncio.gather(*at_once)).count("Refunded.") == 1
            assert (await client.call_tool("paid")).structured_content == {"result": [77, 300]}

            assert await text(client, "paint") == "red!" and progress == [(1, 2, None)]
            assert await text(client, "slogan") == "Buy more."
            assert (await client.read_resource("shop://hours"))[0].text == "9 to 5"
            greeting = await client.get_prompt("greet", {"name": "Jo"})
            assert greeting.messages[0].content.text == "Hello, Jo."
            assert (client.instructions, client.server_info.name) == ("Be kind.", "shop")
            same = {"name", "description", "input_schema", "output_schema", "annotations"}
            for ours, theirs in zip(await client.list_tools(), listed, strict=True):
                assert ours.model_dump(include=same) == theirs.model_dump(include=same)

            with pytest.raises(Exception, match=r"(?i)closed"):
                await asyncio.wait_for(client.call_tool("crash"), 30)

    asyncio.run(talk())
    assert asked[0].startswith('Allow refund {"order": 8, "amount": 77.0')
    for named in ("messages.* blocks: The user", "context.* blocks: Only", "never fires: Promise"):
        assert re.search(named, (tmp_path / "log").read_text())
    tested = mpr.backtest(tmp_path / "rules-conversations", memory)
    assert (tested["conversations"], tested["calls"]) == (1, 13)


def test_over_http_each_connection_is_a_conversation(tmp_path, monkeypatch):
    memory, records = remember(tmp_path), tmp_path / "records"
    monkeypatch.setitem(ENV, "MPR_CONVERSATIONS", str(records))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*proxy_of(tmp_path), "--port", "0", "--url", f"http://127.0.0.1:{port}/mcp"]
    command += ["--header", "X-Branch: north"]

    async def talk(url, shop):
        async with Client(url) as one, Client(url) as other:
            await text(one, "get_order", order=8)
            assert await text(one, "branch") == "north"
            assert "cannot ask" in await text(one, "refund", order=8, amount=77)
            assert "No result so far" in await text(other, "refund", order=8, amount=1)
            assert "Unknown tool" in await text(other, "other_name_for_refund")
            # A call that is given up on has had its effect all the same.
            with pytest.raises(MCPError):
                await one.call_tool("refund", {"order": 8, "amount": 400, "seconds": 9}, timeout=3)
            assert "at most 500" in await text(one, "refund", order=8, amount=400)
            assert len(list(read_logs(records))) == 2, "they are recorded as they go"
            memory.add(Rule(text="Closed.", effect="forbid", action="paid"))
            assert "Closed." in await text(one, "paid")
            with pytest.raises(Exception, match="needs a session"):
                async with Client(url, mode="2026-07-28") as alone:
                    await alone.call_tool("get_order", {"order": 8})
            shop.kill()
            with pytest.raises(Exception) as raised:
                await asyncio.wait_for(one.call_tool("get_order", {"order": 8}), 30)
            assert not isinstance(raised.value, TimeoutError)

    with started([*SHOP, str(port)]) as shop, started(command) as proxy:
        url = next(line for line in proxy.stderr if line.startswith("Listening")).split()[-1]
        assert url.startswith("http://127.0.0.1:")
        while shop.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        asyncio.run(talk(url, shop))
        from_a_page = httpx.post(url, json={}, headers={"Origin": "http://other.test"})
        assert from_a_page.status_code == 403
    assert mpr.backtest(records, memory)["conversations"] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name one server"),
        (["--url", "localhost"], "begins with http"),
        (["--", "python server.py"], "no program"),
        (["--host", "::1", "--", *SHOP], "goes with --port"),
        (["--", *SHOP], "missing"),
    ],
)
def test_a_mistake_stops_it_before_it_serves(tmp_path, words, message):
    error = (
        CliRunner().invoke(app, ["proxy", "--memory", str(tmp_path / "missing"), *words]).exception
    )
    assert isinstance(error, MprError) and message in str(error)
