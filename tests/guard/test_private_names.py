"""What we use of LangGraph and LangChain that they do not promise, having found no public way."""

import inspect
import operator
from typing import Annotated

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.graph import StateGraph
from langgraph.types import Command, interrupt
from typing_extensions import TypedDict

THREAD = {"configurable": {"thread_id": "1"}}


class State(TypedDict):
    notes: Annotated[list, operator.add]


def graph_of(node):
    return StateGraph(State).add_node("node", node).set_entry_point("node").compile(InMemorySaver())


def test_a_task_can_write_to_the_state_beside_its_result():
    def node(state):
        get_config()["configurable"]["__pregel_send"]([("notes", ["beside"])])
        return {"notes": ["result"]}

    assert graph_of(node).invoke({"notes": []}, THREAD)["notes"] == ["beside", "result"]


def test_a_task_sees_its_answers_and_the_question_at_which_it_stopped():
    def node(state):
        settings = get_config()["configurable"]
        pad, task = settings["__pregel_scratchpad"], settings["__pregel_task_id"]
        waiting = pad.get_null_resume(False)
        interrupt("May I?")
        where = {"thread_id": "1", "checkpoint_id": settings["checkpoint_map"][""]}
        saved = settings["__pregel_checkpointer"].get_tuple({"configurable": where})
        [[asked]] = [value for *to, value in saved.pending_writes if to == [task, "__interrupt__"]]
        return {"notes": [asked.value, waiting, *pad.resume]}

    graph = graph_of(node)
    graph.invoke({"notes": []}, THREAD)
    assert graph.invoke(Command(resume="Yes."), THREAD)["notes"] == ["May I?", "Yes.", "Yes."]


def test_the_handler_that_feeds_a_stream_can_be_told_from_others():
    def node(state):
        handlers = get_config()["callbacks"].handlers
        return {"notes": [sum(hasattr(each, "tap_output_aiter") for each in handlers)]}

    config = THREAD | {"callbacks": [BaseCallbackHandler()]}
    *_, (_, last) = graph_of(node).stream({"notes": []}, config, stream_mode=["messages", "values"])
    assert last["notes"] == [1]


def test_a_callback_finds_the_tool_on_its_stack():
    found = []

    class Handler(BaseCallbackHandler):
        run_inline = True

        def on_tool_start(self, *args, **options):
            frames = (each.frame for each in inspect.stack(0) if each.function == "run")
            found.append(next(frames).f_locals["self"])

    @tool
    def ping() -> str:
        """Answer."""
        return "pong"

    ping.invoke({}, {"callbacks": [Handler()]})
    assert found == [ping]
