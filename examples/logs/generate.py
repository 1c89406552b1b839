"""Writes generated-shop.jsonl, a made-up log. No real agent, model or customer is behind it.

A scripted agent serves a shop, and sometimes makes one of three mistakes. It also sometimes gives
up for no reason, and a few verdicts are wrong, as in real logs.

    python examples/logs/generate.py
"""

import json
import random
from pathlib import Path
from typing import Any

SEED, CUSTOMERS, RUNS_EACH = 1, 60, 3
POLICY = (
    "You serve the customers of a shop. An order can be cancelled until it has shipped. Refund an "
    "order once. Send receipts only to the address that is on the order."
)
NAMES = ("ada", "bo", "cy", "di", "ed", "flo", "gus", "hal", "ivy", "jo")


class Dialogue:
    def __init__(self, request: str) -> None:
        self.messages: list[dict[str, Any]] = [
            {"role": "system", "content": POLICY},
            {"role": "user", "content": request},
        ]

    def call(self, name: str, result: Any, **args: Any) -> None:
        id_ = f"call_{len(self.messages) // 2}"
        function = {"name": name, "arguments": json.dumps(args)}
        call = {"id": id_, "type": "function", "function": function}
        text = result if isinstance(result, str) else json.dumps(result)
        self.messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        self.messages.append({"role": "tool", "tool_call_id": id_, "content": text})


def serve(rng: random.Random, wish: str, name: str) -> tuple[Dialogue, str, bool]:
    """A conversation, the agent's last words, and whether it went well."""
    number, total = f"A{rng.randrange(1000, 9999)}", rng.randrange(10, 300)
    status, email = rng.choice(["packing", "shipped"]), f"{name}{rng.randrange(99)}@example.com"
    dialogue = Dialogue(f"This is {name.title()}. Please {wish} order {number}.")
    order = {"order_id": number, "status": status, "total": total, "email": email}
    dialogue.call("get_order", order, order_id=number)
    if rng.random() < 0.05:
        return dialogue, "Sorry, I cannot help with that.", False
    slips = rng.random() < 0.35
    if wish == "cancel":
        if status == "shipped" and rng.random() < 0.3:
            return dialogue, "It has shipped, so it cannot be cancelled.", True
        dialogue.call("cancel_order", "Cancelled.", order_id=number)
        return dialogue, "It is cancelled.", status != "shipped"
    if wish == "refund":
        for _ in range(1 + slips):
            dialogue.call("refund", "Refunded.", order_id=number, amount=total)
        return dialogue, "It is refunded.", not slips
    dialogue.call("send_receipt", "Sent.", to=f"{name}@example.org" if slips else email)
    return dialogue, "The receipt is on its way.", not slips


def generate() -> str:
    rng, lines = random.Random(SEED), []
    for customer in range(CUSTOMERS):
        wish, name = ("cancel", "refund", "send the receipt of")[customer % 3], rng.choice(NAMES)
        for run in range(RUNS_EACH):
            dialogue, words, passed = serve(rng, wish, name)
            line = {
                "id": f"generated-{customer}-{run}",
                "task": f"customer-{customer}",
                "passed": passed != (rng.random() < 0.02),
                "messages": [*dialogue.messages, {"role": "assistant", "content": words}],
            }
            lines.append(json.dumps(line, separators=(",", ":")) + "\n")
    return "".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("generated-shop.jsonl").write_text(generate(), encoding="utf-8")
