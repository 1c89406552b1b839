"""`mpr.create_agent` as a LangChain agent. Models here are scripted."""

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated

import pytest
from chatting import calling
from langchain.agents import AgentState, create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from pydantic import BaseModel
from scripted import ScriptedModel, in_turn

import mpr
from mpr.conversations.model import calls_in
from mpr.conversations.readers import read_logs
from mpr.errors import InputError

THREAD = {"configurable": {"thread_id": "1"}}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


ADDING = ("add", {"a": 1, "b": 2})


def script(*replies):
    return ScriptedModel(reply=in_turn(*replies))


def adder(times):
    def reply(messages):
        done = sum(message.type == "tool" for message in messages)
        return calling(ADDING) if done < times else "Done."

    return ScriptedModel(reply=reply)


def texts(result):
    return [message.text for message in result["messages"]]


WAYS = {
    "invoke": lambda agent, given: agent.invoke(given),
    "ainvoke": lambda agent, given: asyncio.run(agent.ainvoke(given)),
    "batch": lambda agent, given: agent.with_config(tags=["mine"]).batch([given])[0],
    "pipe": lambda agent, given: (RunnableLambda(lambda _: given) | agent).invoke(0),
    "tool": lambda agent, given: agent.as_tool().invoke(given),
}


@pytest.mark.filterwarnings("ignore:.*beta")
@pytest.mark.parametrize("way", WAYS)
def test_it_gives_the_messages_that_langchains_agent_gives(way):
    agent = mpr.create_agent(adder(10), [add], system_prompt="Add.")
    result = WAYS[way](agent, {"messages": "Go."})
    assert result.keys() == {"messages", "mpr_run_id"}
    assert texts(result) == texts(create_agent(adder(10), [add]).invoke({"messages": "Go."}))
    (recorded,) = read_logs(agent.with_config(tags=[]).conversation(result["mpr_run_id"]))
    assert len(calls_in(recorded["events"])) == 10


def test_parallel_calls_are_answered_in_order_and_a_thread_goes_on():
    model = script(calling(ADDING, ("steal", {}), ("add", {"a": "x"})), "Three.", "Again.")
    agent = mpr.create_agent(model, [add], checkpointer=InMemorySaver(), name="sums")
    agent.invoke({"messages": "Go."}, THREAD)
    messages = agent.invoke({"messages": "More."}, THREAD)["messages"]
    results = [(each.tool_call_id, each.status) for each in messages[2:5]]
    assert results == [("c0", "success"), ("c1", "error"), ("c2", "error")]
    assert (len(messages), messages[-1].name) == (8, "sums")
    shown = agent.get_state(THREAD).values
    assert shown.keys().isdisjoint({"mpr_turn", "mpr_thread", "mpr_clearances", "mpr_start"})


def test_as_a_subgraph_the_host_gets_the_final_attempt_once():
    agent = mpr.create_agent(
        script("Wrong.", "Right."), reflect=False, evaluator=lambda m: m[-1].text == "Right."
    )
    host = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent")
    host = host.compile(InMemorySaver())
    host.invoke({"messages": "One."}, THREAD)
    assert texts(host.invoke({"messages": "Two."}, THREAD)) == ["One.", "Right.", "Two.", "Right."]


@pytest.mark.filterwarnings("ignore:.*beta")
@pytest.mark.parametrize("types", [None, {"messages": str}])
def test_another_agent_calls_it_as_a_tool(types):
    inner = mpr.create_agent(script("Inner.")).as_tool(
        name="ask", description="Ask.", arg_types=types
    )
    request = "Hi." if types else [{"role": "user", "content": "Hi."}]
    host = create_agent(script(calling(("ask", {"messages": request})), "Done."), [inner])
    assert "Inner." in texts(host.invoke({"messages": "Go."}))[2]


def test_a_result_can_be_handed_back_as_the_next_input():
    agent = mpr.create_agent(script("One.", "Two."))
    result = agent.invoke({"messages": "Go."})
    result["messages"].append("More.")
    assert texts(agent.invoke(result)) == ["Go.", "One.", "More.", "Two."]


def test_a_tool_may_hand_off_to_another_node_of_the_host():
    @tool
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand over."""
        messages = [*runtime.state["messages"], ToolMessage("Gone.", tool_call_id="c0")]
        return Command(goto="other", graph=Command.PARENT, update={"messages": messages})

    host = StateGraph(MessagesState).add_edge(START, "first")
    host.add_node("first", mpr.create_agent(script(calling(("transfer", {}))), [transfer]))
    host.add_node("other", mpr.create_agent(script("Hello.")))
    assert texts(host.compile().invoke({"messages": "Go."}))[2:] == ["Gone.", "Hello."]


def test_async_tools_run_on_the_callers_loop_or_else_on_one_lasting_loop():
    loops = []

    async def note(messages: str = "") -> bool:
        """Note the loop."""
        loops.append(asyncio.get_running_loop())
        return True

    model = ScriptedModel(reply=lambda m: "Done." if len(m) > 1 else calling(("note", {})))
    agent = mpr.create_agent(model, [note], evaluator=note)

    async def run():
        await agent.ainvoke({"messages": "Go."})
        return asyncio.get_running_loop()

    assert [asyncio.run(run())] * 2 == loops
    agent.invoke({"messages": "Go."})
    agent.invoke({"messages": "Go."})
    assert len(loops) == 6 and len(set(loops[2:])) == 1


class Basket(AgentState):
    items: Annotated[list[str], operator.add]


@dataclass
class Customer:
    name: str


@tool
def pick(item: str, runtime: ToolRuntime[Customer]) -> Command:
    """Put an item in the basket."""
    runtime.store.put(("picks",), runtime.context.name, {"had": len(runtime.state["items"])})
    answer = ToolMessage("Picked.", tool_call_id=runtime.tool_call_id)
    return Command(update={"items": [item], "messages": [answer]})


def test_tools_get_the_runtime_and_a_retry_undoes_their_updates():
    picks = (calling(("pick", {"item": item})) for item in ("nail", "tea"))
    store, verdicts = InMemoryStore(), iter([False, True])
    agent = mpr.create_agent(
        script(next(picks), "Done.", next(picks), "Done."),
        [pick],
        state_schema=Basket,
        context_schema=Customer,
        store=store,
        evaluator=lambda messages: next(verdicts),
        reset=lambda: None,
        reflect=False,
    )
    result = agent.invoke({"messages": "Tea.", "items": ["cup"]}, context=Customer("ada"))
    assert result["items"] == ["cup", "tea"]
    assert store.get(("picks",), "ada").value == {"had": 1}


def test_a_tool_may_end_the_turn_or_ask_its_own_question():
    @tool(return_direct=True)
    def confirm() -> str:
        """Ask the user."""
        return interrupt("Sure?")

    model = script(calling(("confirm", {}), ("confirm", {})), "Never said.")
    agent = mpr.create_agent(model, [confirm], checkpointer=InMemorySaver())
    questions = agent.invoke({"messages": "Go."}, THREAD)["__interrupt__"]
    result = agent.invoke(Command(resume={each.id: "Yes." for each in questions}), THREAD)
    assert texts(result) == ["Go.", "", "Yes.", "Yes."]


class Sum(BaseModel):
    total: int


def test_a_response_format_is_parsed_and_a_wrong_one_is_asked_for_again():
    model = script(
        calling(ADDING), calling(("Sum", {"total": "x"})), calling(("Sum", {"total": 3}))
    )
    result = mpr.create_agent(model, [add], response_format=Sum).invoke({"messages": "Go."})
    assert result["structured_response"] == Sum(total=3)
    assert "answer again" in result["messages"][4].text


def test_a_malformed_call_is_answered_and_the_model_tries_again():
    broken = AIMessage("", invalid_tool_calls=[{"name": "add", "args": "{", "id": "x"}])
    result = mpr.create_agent(script(broken, "Sorry."), [add]).invoke({"messages": "Go."})
    assert "not one JSON object" in texts(result)[2] and texts(result)[3] == "Sorry."


def test_wrapped_models_keep_their_fallbacks():
    model = ScriptedModel(reply=lambda _: 1 / 0).with_fallbacks([adder(1).bind(stop=["x"])])
    assert texts(mpr.create_agent(model, [add]).invoke({"messages": "Go."}))[-2:] == ["3", "Done."]


def test_a_model_that_never_stops_is_stopped():
    agent = mpr.create_agent(adder(99), [add], max_steps=3)
    assert "too many steps" in texts(agent.invoke({"messages": "Go."}))[-1]
    with pytest.raises(GraphRecursionError):
        agent.invoke({"messages": "Go."}, {"recursion_limit": 5})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"middleware": [object()]}, "mpr.RuleMiddleware"),
        ({"prompt": "x"}, "no argument `prompt`"),
        ({"memory": InMemorySaver()}, "kept by `checkpointer=`"),
        ({"tools": add}, "must be a list"),
        ({"tools": ["add"]}, "one is a str"),
        ({"tools": [add, add]}, "Two tools"),
        ({"reset": lambda task: None}, "no required argument"),
        ({"attempts": 0}, "`attempts`"),
        ({"namespace": "a"}, "Pass `memory=`"),
        ({"interrupt_before": ["agent"]}, "these nodes"),
        ({"response_format": ProviderStrategy(Sum)}, "Pass its schema"),
        ({"state_schema": Sum}, "TypedDict"),
        ({"model": "lexical"}, "needs a chat model"),
    ],
)
def test_a_wrong_argument_names_its_fix(arguments, message):
    with pytest.raises(InputError, match=message):
        mpr.create_agent(**{"model": script("Hi.")} | arguments)


def test_feedback_with_no_memory_is_refused():
    agent = mpr.create_agent(script("Hi."))
    with pytest.raises(InputError, match="no memory"):
        agent.feedback(agent.invoke({"messages": "Hi."})["mpr_run_id"], passed=False)


@pytest.mark.parametrize("given", [{}, {"input": "Hi."}, {"messages": []}, "Hi."])
def test_input_without_messages_is_refused(given):
    with pytest.raises(InputError, match="messages"):
        mpr.create_agent(script("Hi.")).invoke(given)
