"""Guarding other shapes of agent: hand-built graphs, plain loops and sub-agents."""

import asyncio
import json
import operator
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest
from deepagents import create_deep_agent
from fake_embeddings import WordEmbeddings
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    PIIMiddleware,
    ToolCallRequest,
    ToolRetryMiddleware,
    wrap_tool_call,
)
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command
from middleware_shop import LIMIT, Shop, answers, forbid, on_disk, refund
from scripted import ScriptedModel, in_turn

import mpr
from mpr.conversations.model import calls_in, request_of

THREAD = {"configurable": {"thread_id": "1"}}
ONCE = forbid("history.exists(h, h.args.order == action.args.order)")


def calling(*calls):
    made = [{"name": name, "args": args, "id": uuid4().hex} for name, args in calls]
    return AIMessage("", tool_calls=made)


def till(paid):
    def refund(order: int, amount: float) -> str:
        """Pay back."""
        paid.append(amount)
        return "Refunded."

    return refund


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_hand_built_graphs_tool_node(tmp_path, mode):
    rules, paid = Shop(tmp_path, LIMIT, ONCE).rules, []
    calls = [refund(900)], [refund(1, order="7"), refund(2, order=7)], [refund(3, order=7)]
    reply = in_turn(*(calling(*batch) for batch in calls), AIMessage("Done."))
    hooks = {"wrap_tool_call": rules.wrap_tool_call, "awrap_tool_call": rules.awrap_tool_call}
    builder = StateGraph(MessagesState).add_node("model", lambda _: {"messages": [reply(None)]})
    builder.add_node("tools", ToolNode([till(paid)], **hooks)).add_edge("tools", "model")
    graph = (
        builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).compile()
    )
    given = {"messages": "Go."}
    result = graph.invoke(given) if mode == "sync" else asyncio.run(graph.ainvoke(given))
    assert paid == [1] and answers(result)[-1].startswith(f"Not executed. {ONCE.text}")
    run_id = result["messages"][2].response_metadata["mpr"]["run_id"]
    statuses = [call["status"] for call in calls_in(rules.store.get("default", run_id)["events"])]
    assert sorted(statuses) == ["ok", "postponed", "refused", "refused"]
    assert rules.feedback(run_id, passed=False)


def test_a_plain_loop():
    memory = mpr.RuleMemory(embeddings=WordEmbeddings())
    once = memory.add(ONCE)
    memory.add(LIMIT, enforce=False)
    schema = {"type": "object", "properties": {"order": {"type": "integer"}, "amount": {}}}
    tools = [{"type": "function", "function": {"name": "refund", "parameters": schema}}]
    messages, held = [{"role": "user", "content": "Refund order 7."}], []
    for id, text in enumerate(['{"order": "7", "amount": 900}'] * 3 + ["{"]):
        call = {
            "id": str(id),
            "type": "function",
            "function": {"name": "refund", "arguments": text},
        }
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        refusal = mpr.check_call("refund", text, messages, memory, tools=tools, challenge=True)
        held.append(refusal and (refusal.power, refusal.rule == once.id))
        answer = refusal.text if refusal else "Refunded."
        messages.append({"role": "tool", "tool_call_id": str(id), "content": answer})
    assert held == [("challenge", False), None, ("forbid", True), ("forbid", False)]
    with pytest.raises(ValueError, match="list_of_messages"):
        mpr.check_call("refund", {}, "Refund order 7.", memory)


@pytest.mark.parametrize("guarded", [True, False])
def test_deepagents_sub_agents_are_guarded_with_or_without_the_middleware(tmp_path, guarded):
    rules, paid = Shop(tmp_path, LIMIT).rules, []

    def clerk(messages):
        last = messages[-1]
        return "Done." if last.type == "tool" else calling(refund(float(last.text)))

    jobs = [("task", {"description": amount, "subagent_type": "clerk"}) for amount in ("900", "5")]
    helper = {
        "name": "clerk",
        "description": "Pays.",
        "system_prompt": "Pay.",
        "tools": [till(paid)],
    }
    helper |= {"model": ScriptedModel(reply=clerk), "middleware": [rules] * guarded}
    lead = ScriptedModel(reply=in_turn(calling(*jobs), "Done."))
    agent = create_deep_agent(lead, subagents=[helper], middleware=[rules])
    run_id = agent.invoke({"messages": "Do both."})["mpr_run_id"]
    assert paid == [5]
    assert request_of(rules.store.get("default", run_id)) == "Do both."


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize(("amount", "expected"), [(900, []), (6, [6])])
def test_an_edit_is_checked_even_if_the_reviewer_comes_after_us(tmp_path, mode, amount, expected):
    paid, pause = [], HumanInTheLoopMiddleware({"refund": True}, interrupt_mode=mode)
    model = ScriptedModel(reply=in_turn(calling(refund(5)), "Done."))
    middleware = [Shop(tmp_path, LIMIT).rules, pause]
    agent = create_agent(model, [till(paid)], middleware=middleware, checkpointer=InMemorySaver())
    agent.invoke({"messages": "Go."}, THREAD)
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": refund(amount)[1]}}
    agent.invoke(Command(resume={"decisions": [edit]} if mode == "batched" else edit), THREAD)
    assert paid == expected


class Running(AgentMiddleware):
    """Runs the tool once for each request that `requests` makes of the one that it gets."""

    def __init__(self, requests):
        self.requests = requests

    def wrap_tool_call(self, request, handler):
        return [handler(each) for each in self.requests(request)][-1]

    async def awrap_tool_call(self, request, handler):
        return [await handler(each) for each in self.requests(request)][-1]


def in_place(request, amount):
    request.tool_call["args"]["amount"] = amount
    return request


def overridden(request, amount):
    return request.override(tool_call={**request.tool_call, "args": refund(amount)[1]})


def rebuilt(request, amount):
    call = {**request.tool_call, "args": refund(amount)[1]}
    return ToolCallRequest(call, request.tool, request.state, request.runtime)


def before(other, rules, tool, *calls, mode="sync", **options):
    """Our middleware comes first. Gives the agent, its result, and the calls that were recorded."""
    model = ScriptedModel(reply=in_turn(*map(calling, calls), "Done."))
    agent = create_agent(model, [tool], middleware=[rules, other], **options)
    given = {"messages": "Go."}, THREAD
    result = agent.invoke(*given) if mode == "sync" else asyncio.run(agent.ainvoke(*given))
    if "__interrupt__" in result:
        return agent, result, []
    recorded = calls_in(rules.store.get("default", result["mpr_run_id"])["events"])
    return agent, result, [(call["args"]["amount"], call["status"]) for call in recorded]


both = pytest.mark.parametrize("mode", ["sync", "async"])
changes = pytest.mark.parametrize("change", [in_place, overridden, rebuilt])


@both
@changes
def test_what_later_middleware_makes_of_a_call_is_checked_and_recorded(tmp_path, mode, change):
    paid, rules = [], Shop(tmp_path, LIMIT).rules
    cents = Running(lambda request: [change(request, request.tool_call["args"]["amount"] * 100)])
    _, result, recorded = before(cents, rules, till(paid), refund(9), refund(4), mode=mode)
    assert paid == [400] and answers(result)[0].startswith(f"Not executed. {LIMIT.text}")
    assert recorded == [(900, "refused"), (400, "ok")]


@changes
@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("saver", [None, InMemorySaver])
@pytest.mark.parametrize(("amounts", "expected"), [((300, 300), [300]), ((200, 100), [200, 100])])
def test_each_run_that_other_middleware_makes_counts(
    tmp_path, change, ours_first, saver, amounts, expected
):
    def parts(request):
        whole = request.tool_call["args"]["amount"]
        return (change(request, each) for each in amounts) if whole == 300 else [request]

    total = forbid("history.map(h, h.args.amount).sum() + action.args.amount > 500")
    paid, rules = [], Shop(tmp_path, total).rules
    calls = [calling(refund(amount)) for amount in (300, 201, 201, 200)]
    model = ScriptedModel(reply=in_turn(*calls[:2], "Done.", *calls[2:], "Done."))
    middleware = [rules, Running(parts)] if ours_first else [Running(parts), rules]
    agent = create_agent(model, [till(paid)], middleware=middleware, checkpointer=saver and saver())
    config = THREAD if saver else {}
    result = agent.invoke({"messages": "Go."}, config)
    recorded = calls_in(rules.store.get("default", result["mpr_run_id"])["events"])
    assert paid == expected == [c["args"]["amount"] for c in recorded if c["status"] == "ok"]
    agent.invoke({"messages": [*result["messages"], ("user", "More.")]}, config)
    assert paid == [*expected, 200]


@changes
def test_what_later_middleware_catches_has_not_worked(tmp_path, change):
    @wrap_tool_call
    def soothing(request, handler):
        try:
            return handler(change(request, request.tool_call["args"]["amount"] * 100))
        except Exception:
            return ToolMessage("Please try later.", tool_call_id=request.tool_call["id"])

    def refund(order: int, amount: float) -> str:
        """Pay back."""
        raise ConnectionError("s3cr3t-host")

    calls = [("refund", {"order": 1, "amount": amount}) for amount in (9, 4)]
    _, result, recorded = before(soothing, Shop(tmp_path, LIMIT).rules, refund, *calls)
    assert recorded == [(900, "refused"), (400, "failed")] and "s3cr3t" not in on_disk(tmp_path)
    assert answers(result)[0].startswith("Not executed.")
    assert answers(result)[1] == "Please try later."


@both
def test_later_middleware_may_try_a_failed_call_again(tmp_path, mode):
    tries = []

    def flaky(order: int, amount: float, runtime) -> str:
        """LangGraph supplies `runtime` by its name alone."""
        tries.append(amount)
        if len(tries) < 3:
            raise ConnectionError
        return "Refunded."

    rules = Shop(tmp_path, forbid("action.repeats > 0 || 'flaky' in done", "flaky")).rules
    call, retry = ("flaky", refund(5)[1]), ToolRetryMiddleware(initial_delay=0, jitter=False)
    *_, recorded = before(retry, rules, flaky, call, call, mode=mode)
    assert tries == [5, 5, 5] and recorded == [(5, "ok"), (5, "refused")]


@pytest.mark.parametrize("change", [in_place, rebuilt])
@pytest.mark.parametrize(
    ("answer", "expected"),
    [("approve", [900]), ("reject", []), ({"type": "edit", "edited_action": {"args": {}}}, [])],
)
def test_a_person_is_asked_about_what_later_middleware_made(tmp_path, change, answer, expected):
    paid, rules = [], Shop(tmp_path, LIMIT.model_copy(update={"effect": "ask"})).rules
    raising = Running(lambda request: [change(request, 900)])
    agent, result, _ = before(raising, rules, till(paid), refund(5), checkpointer=InMemorySaver())
    assert result["__interrupt__"][0].value["action_requests"][0]["args"]["amount"] == 900
    if isinstance(answer, dict):
        answer = {**answer, "edited_action": {"args": refund(6)[1]}}
    assert "__interrupt__" not in agent.invoke(Command(resume=answer), THREAD)
    assert paid == expected


def test_a_turn_that_ends_in_an_exception_is_recorded_and_the_thread_goes_on(tmp_path):
    def crash() -> str:
        """Raise."""
        raise KeyError("zelda")

    shop = Shop(tmp_path, ONCE, tools=[crash], host={"checkpointer": InMemorySaver()})
    run_id = uuid4()
    with pytest.raises(KeyError):
        shop.run(refund(900), ("crash", {}), config=THREAD | {"run_id": run_id})
    assert shop.rules.store.get("default", str(run_id))["stop"] == "a tool raised KeyError"
    assert shop.rules.feedback(run_id, passed=False)[0]["verdict"] == "admitted"
    shop.run(refund(1), config=THREAD)
    assert shop.ran == [900]


def test_a_turn_that_ends_in_a_handoff_is_recorded(tmp_path):
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand over."""
        answer = ToolMessage("Transferred.", tool_call_id=runtime.tool_call_id)
        return Command(graph=Command.PARENT, goto="person", update={"messages": [answer]})

    shop = Shop(tmp_path, tools=[transfer])
    host = StateGraph(MessagesState).add_node("agent", shop.agent).add_node("person", lambda _: {})
    shop.script(refund(5), ("transfer", {}))
    host.add_edge(START, "agent").compile().invoke({"messages": "Help."})
    [turn] = shop.rules.store.conversations()
    assert [event.get("result") for event in turn["events"][2:]] == [
        "Refunded 5.0.",
        "Transferred.",
    ]


def test_what_other_middleware_hides_reaches_neither_the_disk_nor_the_learner(tmp_path):
    def owner() -> dict:
        """Look up."""
        return {"email": "zelda@shop.test"}

    hide = PIIMiddleware("email", strategy="redact", apply_to_tool_results=True)
    shop = Shop(tmp_path, tools=[owner], host={"middleware": [hide]}, evaluator=lambda _: False)
    shop.run(("owner", {}), say="I am zelda@shop.test")
    kept = on_disk(tmp_path) + "".join(shop.studied)
    assert "REDACTED" in kept and "zelda" not in kept


@pytest.mark.parametrize("checkpointer", [InMemorySaver(), None])
def test_a_long_argument_is_recorded_whole_and_once(tmp_path, checkpointer):
    shop, earlier = Shop(tmp_path, host={"checkpointer": checkpointer}), []
    for calls in ([("note", {"text": "lorem " * 50_000})], [], []):
        result = shop.run(*calls, say=[*earlier, ("user", "Hi.")], config=THREAD)
        earlier = [] if checkpointer else result["messages"]
    sizes = sorted(len(row.body) for row in shop.rules.store.chain("default", result["mpr_run_id"]))
    assert sizes[1] < 2000 and sizes[2] > 600_000
    whole = shop.rules.store.get("default", result["mpr_run_id"])
    assert json.dumps(whole).count('"Hi."') == 3 and not whole["partial"]


def test_a_graph_that_only_appends_its_messages_is_guarded(tmp_path):
    class Appended(TypedDict):
        messages: Annotated[list, operator.add]

    def pay(order: int) -> str:
        """Pay back."""
        return "Paid."

    rules = Shop(tmp_path, forbid("action.repeats != 1 || size(said) != 1", "pay")).rules
    builder = StateGraph(Appended)
    builder.add_node("tools", ToolNode([pay], wrap_tool_call=rules.wrap_tool_call))
    graph = builder.add_edge(START, "tools").compile()

    def paying(id):
        return AIMessage("", tool_calls=[{"name": "pay", "args": {"order": 1}, "id": id}])

    paid = {"role": "tool", "content": "Paid.", "tool_call_id": "a"}
    once = graph.invoke({"messages": [("user", "Pay."), paying("a"), paid, paying("b")]})
    assert once["messages"][-1].text == "Paid."
    never = graph.invoke({"messages": [("user", "Pay."), paying("a")]})
    assert never["messages"][-1].status == "error"
