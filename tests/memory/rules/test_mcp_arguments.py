"""The guard in front of a real MCP server on loopback. The agent's model is scripted."""

import asyncio
import socket
from decimal import Decimal

import pytest
import uvicorn
from middleware_shop import Shop, answers, forbid
from pydantic import BaseModel


class Payee(BaseModel):
    account: int
    abroad: bool = True


@pytest.mark.filterwarnings("ignore:`langchain.mcp` is in beta")
def test_rules_see_what_the_server_makes_of_the_arguments(tmp_path):
    from fastmcp import FastMCP
    from langchain.mcp import MCPAdapter

    bank, paid = FastMCP("bank"), []

    @bank.tool(name="bank.pay")
    def pay(to: Payee, amount: Decimal, urgent: bool | None = None) -> str:
        paid.append((to.account, amount, urgent))
        return "Paid."

    home = {"account": "1", "abroad": "no"}
    forbidden = [
        {"to": home, "amount": "1_000"},
        {"to": home, "amount": 1, "urgent": "yes"},
        {"to": home | {"account": " 7.0"}, "amount": 1},
        {"to": {"account": 1}, "amount": 1},
    ]
    calls = [("bank.pay", args) for args in (*forbidden, {"to": home, "amount": "20"})]
    when = (
        "action.args.amount > 500 || action.args.urgent == true"
        " || action.args.to.account == 7 || action.args.to.abroad"
    )

    async def play(listener):
        server = uvicorn.Server(uvicorn.Config(bank.http_app(), log_config=None, ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            async with MCPAdapter(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp") as adapter:
                tools = await adapter.list_tools()
                for args in forbidden:
                    await tools[0].ainvoke(args)
                assert len(paid) == len(forbidden), "unguarded, the server takes them all"
                paid.clear()
                shop = Shop(tmp_path, forbid(when, "bank.pay"), tools=tools)
                shop.script(*calls[:2], calls[-1], *calls[2:-1])
                return await shop.agent.ainvoke({"messages": "Pay."})
        finally:
            server.should_exit = True
            await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = asyncio.run(play(listener))
    assert paid == [(1, 20, None)]
    assert sum(text.startswith("Not executed") for text in answers(result)) == len(forbidden)
