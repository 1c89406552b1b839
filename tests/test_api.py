"""The agent as a graph. Models here are scripted."""

import asyncio
import json
import operator
import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated

import pytest
from fake_embeddings import WordEmbeddings
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from places import ROOT
from scripted import ScriptedModel, in_turn
from typing_extensions import TypedDict
from vault import Vault

import mpr
from mpr.errors import InputError
from mpr.runs.folder import Run, summarize

OUTPUT = {
    "task",
    "answer",
    "won",
    "outcome",
    "stop",
    "attempt",
    "actions",
    "observation",
    "decisions",
}


class Stairs:
    """Won at the fiftieth step, which is 250 supersteps in."""

    def tasks(self):
        return ["north", "south"]

    def open(self, task):
        return Stairs()

    def reset(self):
        self.height = 0
        return mpr.Observation(text="Climb.", actions=["climb", "leap"])

    def step(self, action):
        self.height += 1
        text, top = f"Stair {self.height}.", self.height == 50
        return mpr.Observation(text=text, actions=["climb", "leap"], won=top)


@pytest.fixture(scope="module")
def agent():
    return mpr.build_agent(Stairs(), "lexical")


def last(updates):
    return list(updates)[-1]


async def last_async(updates):
    return [each async for each in updates][-1]


WAYS = {
    "invoke": lambda agent, given: agent.invoke(given),
    "ainvoke": lambda agent, given: asyncio.run(agent.ainvoke(given)),
    "stream": lambda agent, given: last(agent.stream(given, stream_mode="values")),
    "astream": lambda a, given: asyncio.run(last_async(a.astream(given, stream_mode="values"))),
    "batch": lambda agent, given: agent.batch([{}, given])[1],
    "abatch": lambda agent, given: asyncio.run(agent.abatch([{}, given]))[1],
    "pipe": lambda agent, given: (RunnableLambda(lambda _: given) | agent | dict).invoke(0),
    "with_config": lambda agent, given: agent.with_config(tags=["mine"]).batch([given])[0],
    "tool": lambda agent, given: agent.as_tool().invoke(given),
}


@pytest.mark.filterwarnings("ignore:.*beta")
@pytest.mark.parametrize("way", WAYS)
def test_a_fifty_step_episode_needs_no_recursion_setting(agent, way):
    result = WAYS[way](agent, {"task": "south"})
    assert (result["task"], result["won"], len(result["actions"])) == ("south", True, 50)


@pytest.mark.filterwarnings("ignore:.*beta")
def test_another_agent_calls_it_as_a_tool_and_gets_a_short_result(agent):
    call = {"name": "climb", "args": {"task": "north"}, "id": "1"}
    model = ScriptedModel(reply=in_turn(AIMessage("", tool_calls=[call]), "Done."))
    host = create_agent(model, [agent.as_tool(name="climb", description="Climb the stairs.")])
    content = host.invoke({"messages": ["Go."]})["messages"][-2].content
    assert json.loads(content).keys() == OUTPUT and len(content) < 1000
    assert json.loads(content)["observation"] == "Stair 50."


class Host(TypedDict, total=False):
    task: str
    won: bool
    steps: Annotated[list, operator.add]
    settings: str
    job: str
    retry: bool
    episode: int


@dataclass
class HostContext:
    max_steps: int = 1
    profile: str = "the host's own"


@pytest.mark.parametrize("checkpointer", [None, InMemorySaver()], ids=["plain", "checkpointed"])
def test_as_a_subgraph_it_leaves_the_hosts_keys_and_context_alone(agent, checkpointer):
    builder = StateGraph(Host, HostContext).add_node("agent", agent).add_edge(START, "agent")
    given = {
        "task": "south",
        "steps": [1],
        "settings": "x",
        "job": "y",
        "retry": True,
        "episode": 7,
    }
    config = {"recursion_limit": 3, "configurable": {"thread_id": "1"}}
    result = builder.compile(checkpointer).invoke(given, config, context=HostContext())
    assert result == given | {"won": True}


def test_episodes_from_threads_and_from_a_second_agent_share_one_folder(tmp_path):
    memory = mpr.RuleMemory(embeddings=WordEmbeddings())
    rule = memory.add(mpr.Rule(text="Never jump.", effect="forbid", action="jump"))
    first, second = (
        mpr.build_agent(Vault(), "lexical", memory, out=tmp_path, attempts=1, learn=learn)
        for learn in ("rules", "off")
    )
    results = [*first.batch([{"task": f"opal-{n}"} for n in range(3)]), second.invoke({})]
    run = Run(tmp_path)
    recorded = {each["task"]: [s["action"] for s in each["steps"]] for each in run.episodes()}
    assert recorded == {each["task"]: each["actions"] for each in results}
    assert list(run.rules()) == [rule.id] and len(run.commits) == 3
    assert summarize(run).complete
    with pytest.raises(InputError, match="other settings"):
        mpr.build_agent(Stairs(), "lexical", out=tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mpr.build_agent(Vault, "lexical"), r"Make an instance: Vault\(\)"),
        (lambda: mpr.build_agent("practice", "lexical"), "a str, which lacks the methods"),
        (lambda: mpr.build_agent(7, "lexical"), "an int, which lacks the methods"),
        (lambda: mpr.build_agent(Vault(), "lexical", only=()), "Unknown setting `only`"),
        (lambda: mpr.build_agent(Vault(), "lexical", max_steps=0), "max_steps"),
        (lambda: mpr.build_agent(Vault(), "lexical").invoke({"task": "opal"}), "opal-0"),
        (lambda: mpr.evaluate(Vault(), "lexical", None, workers=0), "workers"),
    ],
)
def test_a_wrong_call_names_its_fix(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("way", ["invoke", "astream", "with_config"])
@pytest.mark.parametrize(
    "given",
    [{"messages": ["Hi."]}, {"task": "north", "seed": 1}, {"task": ""}, {"task": 7}, "north", []],
)
def test_input_that_is_not_understood_plays_nothing(agent, way, given):
    with pytest.raises(InputError, match="This graph takes"):
        WAYS[way](agent, given)


def test_a_host_whose_state_names_no_task_is_refused(agent):
    host = StateGraph(Host).add_node("agent", agent).add_edge(START, "agent").compile()
    with pytest.raises(InputError, match="no `task`"):
        host.invoke({"job": "Where is order 99?"})


@pytest.mark.parametrize("stop", ["guard", "step", "evaluator"])
def test_a_thread_that_release_0_1_stopped_resumes(tmp_path, stop):
    shutil.unpack_archive(ROOT / "tests/samples/agent-threads-v1.zip", tmp_path)
    with SqliteSaver.from_conn_string(tmp_path / "threads.db") as saver:
        agent = mpr.build_agent(Vault(), "lexical", checkpointer=saver, max_steps=4)
        resumed = agent.invoke(None, {"configurable": {"thread_id": stop}})
        assert resumed == agent.invoke({"task": "opal-0"}, {"configurable": {"thread_id": "new"}})


def test_task_ids_are_offered_and_bookkeeping_is_not_shown(agent):
    assert agent.get_input_jsonschema()["properties"]["task"]["enum"] == ["north", "south"]
    shown = last(agent.stream({}, stream_mode="values"))
    assert shown.keys() == OUTPUT | {"recalled", "proposal", "verdict", "steps"}
    assert shown["answer"] is None


def test_every_public_name_imports_without_side_effects_or_alfworld(tmp_path):
    code = """
import os, sys, threading
sys.modules.update(alfworld=None, textworld=None)
before = dict(os.environ)
import mpr
assert "langgraph" not in sys.modules
from mpr import *
assert os.environ == before and threading.active_count() == 1
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert not list(tmp_path.iterdir())
