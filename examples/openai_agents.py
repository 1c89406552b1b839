"""An agent of the OpenAI Agents SDK that fails once, is told so, and is blocked the next time.

It needs `pip install openai-agents` and OPENAI_API_KEY, and keeps its rules in the folder `rules`.
"""

from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    ToolGuardrailFunctionOutput,
    function_tool,
    tool_input_guardrail,
    tool_output_guardrail,
)
from openai import AsyncOpenAI

import mpr

MODEL = "gpt-4.1-mini"
guard = mpr.Guard(f"openai:{MODEL}", memory="rules")


@tool_input_guardrail
def check(data):
    call, turn = data.context, data.context.context
    if held := turn.check(call.tool_name, call.tool_arguments, call.tool_call_id):
        print(held.text)
        return ToolGuardrailFunctionOutput.reject_content(held.text)
    return ToolGuardrailFunctionOutput.allow()


@tool_output_guardrail
def record(data):
    data.context.context.done(data.output, data.context.tool_call_id)
    return ToolGuardrailFunctionOutput.allow()


@function_tool(tool_input_guardrails=[check], tool_output_guardrails=[record])
def refund(order: int, amount: float) -> str:
    """Pay an amount back to the customer."""
    print(f"Paid {amount:g}.")
    return f"Refunded {amount:g} on order {order}."


agent = Agent(
    name="support",
    instructions=lambda run, _: run.context.prompt("You are a support agent."),
    model=OpenAIChatCompletionsModel(MODEL, AsyncOpenAI()),
    tools=[refund],
)


def answer(request: str) -> str:
    """Returns the turn's id."""
    with guard.turn(request, tools=agent.tools) as turn:
        config = RunConfig(tracing_disabled=True)
        text = Runner.run_sync(agent, request, context=turn, run_config=config).final_output
        print("I cannot answer that." if turn.reply(text) else text)
    return turn.id


first = answer("Order 7: refund $900.")
why = "Refunds over $500 need a manager."
for decision in guard.feedback(first, passed=False, comment=why, trusted=True):
    if decision["verdict"] == "admitted":
        guard.memory().approve(decision["rule"])  # In real use, a person reads it first.
answer("Order 8: refund $800.")
