"""What `mpr proxy` adds to a call, between a real client and a real server over stdio."""

import asyncio
import os
import statistics
import sys
import time
from argparse import Namespace
from pathlib import Path

from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from measuring import Figure, main, scaled

from mpr.memory.store.memory import RuleMemory
from mpr.rule import Rule

CALLS = 200
SERVER = [sys.executable, str(Path(__file__).parent.parent / "tests/support/mcp_shop.py")]
CONDITIONS = [
    "action.about.order.state == 'sent'",
    "history.map(h, h.name == 'refund', h.args.amount).sum() + action.args.amount > 1e9",
    "!('get_order' in action.handled)",
]


async def timed(command: list[str], calls: int) -> tuple[float, float]:
    """Seconds to connect, and the median milliseconds of a refund that follows a look-up."""
    transport = StdioTransport(command[0], command[1:], env=dict(os.environ), keep_alive=False)
    started, times = time.perf_counter(), []
    async with Client(transport, mode="legacy") as client:
        connecting = time.perf_counter() - started
        for order in range(100, 100 + calls):
            await client.call_tool("get_order", {"order": order})
            started = time.perf_counter()
            await client.call_tool("refund", {"order": order, "amount": 1})
            times.append((time.perf_counter() - started) * 1000)
    return connecting, statistics.median(times)


def measure(options: Namespace, scratch: Path) -> list[Figure]:
    from fake_embeddings import WordEmbeddings

    memory = RuleMemory(scratch / "rules", embeddings=WordEmbeddings())
    for when in CONDITIONS:
        memory.add(Rule(text=when, effect="forbid", action="refund", when=when))
    memory.close()
    proxy = [sys.executable, "-m", "mpr", "proxy", "--memory", str(scratch / "rules"), "--"]
    calls, figures = scaled(CALLS, options), []
    for name, command in (("direct", SERVER), ("through the proxy", proxy + SERVER)):
        connecting, median = asyncio.run(timed(command, calls))
        figures.append(Figure(f"Connecting, {name}", f"{connecting:.1f} s"))
        figures.append(Figure(f"Median of {calls} refunds, {name}", f"{median:.1f} ms"))
    return figures


if __name__ == "__main__":
    main(__doc__, measure)
