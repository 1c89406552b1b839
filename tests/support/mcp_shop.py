"""A real MCP server. With a port it serves HTTP, and otherwise stdio."""

import asyncio
import os
import sys

from mcp.server.mcpserver import Context, MCPServer
from mcp.types import SamplingMessage, TextContent
from pydantic import BaseModel

server = MCPServer("shop", instructions="Be kind.", log_level="ERROR")
refunds = []


class Colour(BaseModel):
    name: str


@server.tool()
def get_order(order: int) -> dict[str, int | str]:
    """Read an order."""
    return {"order": order, "state": "sent" if order == 7 else "open"}


@server.tool()
async def refund(order: int, amount: float, seconds: float = 0) -> str:
    refunds.append(amount)
    await asyncio.sleep(seconds)
    return "Refunded."


@server.tool()
def paid() -> list[float]:
    return refunds


@server.tool()
async def paint(context: Context, like: Colour | None = None) -> str:
    await context.report_progress(1, 2)
    return (await context.elicit("Which colour?", Colour)).data.name + os.environ["SHOP_MARK"]


@server.tool()
async def slogan(context: Context) -> str:
    asked = SamplingMessage(role="user", content=TextContent(type="text", text="A slogan?"))
    return (await context.session.create_message([asked], max_tokens=9)).content.text


@server.tool()
def branch(context: Context) -> str:
    return context.request_context.request.headers["x-branch"]


@server.tool()
def crash() -> str:
    os._exit(1)


@server.resource("shop://hours")
def hours() -> str:
    return "9 to 5"


@server.prompt()
def greet(name: str) -> str:
    return f"Hello, {name}."


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
