"""A plain OpenAI SDK loop that fails once, is told so, and is blocked the next time.

It needs OPENAI_API_KEY, and keeps its rules in the folder `rules`.
"""

import json

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel

import mpr

MODEL = "gpt-4.1-mini"


class Refund(BaseModel):
    """Pay an amount back to the customer."""

    order: int
    amount: float


def refund(order: int, amount: float) -> str:
    print(f"Paid {amount:g}.")
    return f"Refunded {amount:g} on order {order}."


client, tools = OpenAI(), [pydantic_function_tool(Refund, name="refund")]
guard = mpr.Guard(f"openai:{MODEL}", memory="rules")


def answer(request: str) -> str:
    """Returns the turn's id."""
    messages = [{"role": "user", "content": request}]
    with guard.turn(messages, tools=tools) as turn:
        while not turn.given_up:
            system = {"role": "system", "content": turn.prompt("You are a support agent.")}
            asked = client.chat.completions.create(
                model=MODEL, messages=[system, *messages], tools=tools
            )
            messages.append(reply := asked.choices[0].message)
            if not reply.tool_calls:
                if not (held := turn.reply(reply.content or "")):
                    break
                messages.append({"role": "user", "content": held.text})
                continue
            turn.say(reply.content)
            for call in reply.tool_calls:
                if held := turn.check(call.function.name, call.function.arguments, call.id):
                    print(result := held.text)
                else:
                    result = turn.done(refund(**json.loads(call.function.arguments)), call.id)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        print(turn.given_up or reply.content)
    return turn.id


first = answer("Order 7: refund $900.")
why = "Refunds over $500 need a manager."
for decision in guard.feedback(first, passed=False, comment=why, trusted=True):
    if decision["verdict"] == "admitted":
        guard.memory().approve(decision["rule"])  # In real use, a person reads it first.
answer("Order 8: refund $800.")
