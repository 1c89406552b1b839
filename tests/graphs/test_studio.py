"""The real `langgraph dev`, driven through the SDK. The one model here is scripted."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from chatting import RULE as REFUND_RULE
from chatting import clerk
from langgraph_sdk import get_sync_client
from places import ROOT, SUPPORT
from scripted import ScriptedServer

import mpr
from mpr.config import Config
from mpr.environments.alfworld import AlfWorld
from mpr.errors import BudgetSpent
from mpr.runs.folder import Run, summarize
from mpr.studio import Studio

BIN = Path(sys.executable).parent
RULE = {"op": "add", "text": "Do not jump.", "effect": "forbid", "action": "jump", "when": None}
PROFILES = """
[profiles.vault]
env = "vault:Vault"
namespace = "vault"

[profiles.scripted]
env = "vault:Vault"
namespace = "scripted"
model = "scripted"
base_url = "{url}"

[profiles.shop]
model = "clerk"
base_url = "{url}"

[profiles.own]
model = "clerk"
base_url = "{url}"
chat_tools = "own_tools:TOOLS"

[profiles.logs]
logs = "log.jsonl"
namespace = "logs"
"""
OWN_TOOLS = """
def refund(order: int, amount: int) -> str:
    "Pay back."
    return f"Paid {amount}."

TOOLS = [refund]
"""


def reply(body):
    if body["model"] == "clerk":
        return clerk(body)
    system = body["messages"][0]["content"]
    if "You maintain the rules" in system:
        return json.dumps({"edits": [RULE]})
    if "one step at a time" in system:
        return (
            "Action: wait" if "Not executed" in body["messages"][-1]["content"] else "Action: jump"
        )
    return json.dumps({"step": 1, "cause": "It chose to jump.", "lesson": "Do not jump."})


class Server:
    def __init__(self, folder):
        self.folder = folder

    def start(self):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        command = [BIN / "langgraph", "dev", "--no-browser", "--port", str(port)]
        log = self.folder.parent / "server.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdout=output, stderr=output, start_new_session=True
            )
        self.client = get_sync_client(url=f"http://127.0.0.1:{port}", api_key=None)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.client.assistants.search():
                    return
            time.sleep(0.2)
        pytest.fail(f"The server did not start:\n{log.read_text()[-3000:]}")

    def stop(self):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            self.process.send_signal(signal.SIGINT)
            self.process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def thread(self):
        return self.client.threads.create()["thread_id"]

    def run(self, thread, graph="agent", **options):
        self.client.runs.wait(thread, graph, **options)
        return self.client.threads.get_state(thread)

    def memory(self, namespace):
        return mpr.RuleMemory(self.folder / ".mpr/memory", namespace=namespace)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("studio") / "project"
    folder.mkdir()
    shutil.copy(ROOT / "langgraph.json", folder)
    shutil.copy(SUPPORT / "vault.py", folder)
    (folder / "own_tools.py").write_text(OWN_TOOLS)
    server = Server(folder)
    with ScriptedServer(reply) as model:
        (folder / "mpr.toml").write_text(PROFILES.format(url=model.url))
        try:
            server.start()
            yield server
        finally:
            server.stop()


def recorded(server, state):
    episodes = Run(server.folder / state["folder"]).episodes()
    return [each for each in episodes if each["steps"] == state["steps"]][-1]


def test_the_forms_are_small_described_and_hold_no_address(server):
    for assistant in server.client.assistants.search():
        schemas = server.client.assistants.get_schemas(assistant["assistant_id"])
        assert schemas["state_schema"] and schemas["output_schema"]
        for form in (schemas["input_schema"], schemas["context_schema"]):
            assert 1 <= len(form["properties"]) <= 9
            assert all(field["description"] for field in form["properties"].values())
        profiles = schemas["context_schema"]["properties"]["profile"]["enum"]
        assert profiles == ["default", "vault", "scripted", "shop", "own", "logs"]
        assert "127.0.0.1" not in json.dumps(schemas)
        if assistant["graph_id"] == "agent":
            tasks = schemas["input_schema"]["properties"]["task"]["enum"]
            assert tasks[0].startswith("practice") and "opal-0" in tasks


def test_an_empty_input_streams_a_practice_task_and_records_it(server):
    thread, form = server.thread(), {"max_steps": 2, "attempts": 1}
    parts = server.client.runs.stream(
        thread, "agent", input={}, context=form, stream_mode="updates"
    )
    nodes = [node for part in parts if part.event == "updates" for node in part.data]
    assert nodes == ["reset", *["recall", "actor", "guard", "step", "evaluator"] * 2, "commit"]
    state = server.client.threads.get_state(thread)["values"]
    assert state["task"].startswith("practice") and state["verdict"]["allowed"]
    assert recorded(server, state)["task"] == state["task"]
    assert state.keys().isdisjoint({"key", "episode", "settings", "tries"})


def test_a_person_approves_a_rule_and_the_next_run_enforces_it(server):
    thread, form = server.thread(), {"profile": "scripted", "attempts": 1, "max_steps": 3}
    stopped = server.run(thread, input={}, context=form | {"review": True})
    (rule,) = stopped["tasks"][0]["interrupts"][0]["value"]["rules"]
    assert not server.memory("scripted").rules("enforced")
    server.run(thread, command={"resume": {"approve": [rule["id"]]}})
    assert server.memory("scripted").get(rule["id"]).approved

    state = server.run(thread, input={}, context=form | {"learn": "off"})["values"]
    assert state["actions"] == ["wait"] * 3 and state["recalled"] == [RULE["text"]]
    assert state["steps"][0]["tries"][0]["rejection"]["rule"] == rule["id"]


def test_the_command_line_trains_into_the_memory_while_the_server_is_open(server):
    thread, form = server.thread(), {"profile": "vault", "attempts": 1, "max_steps": 2}
    before = recorded(server, server.run(thread, input={}, context=form)["values"])["memory"]
    flags = "--env vault:Vault --model lexical --memory .mpr/memory --namespace vault --rounds 4"
    command = [BIN / "mpr", "train", *flags.split(), "--trials", "30", "--max-steps", "10"]
    subprocess.run(command, cwd=server.folder, check=True, capture_output=True)
    trained = server.memory("vault").snapshot()
    after = recorded(server, server.run(thread, input={}, context=form)["values"])["memory"]
    assert trained.rules and before != after == trained.version


def test_bad_input_is_explained(server):
    with pytest.raises(Exception, match="Input `rounds`"):
        server.run(server.thread(), "training", input={"rounds": 0})
    with pytest.raises(Exception, match="Unknown input `messages`"):
        server.run(server.thread(), input={"messages": "Where is order 99?"})


def test_with_no_extra_installed_the_default_graph_still_plays(tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import asyncio, mpr.studio
result = asyncio.run(mpr.studio.agent()).invoke({})
print(result["task"], result["outcome"] != "error")
"""
    extras = [
        "alfworld",
        "textworld",
        "xllamacpp",
        "gguf",
        "safetensors",
        "textual",
        "scipy",
        "matplotlib",
        "ray",
    ]
    command = [sys.executable, "-c", code, *extras]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "Bergen True\n"


def say(server, thread, text, profile, **options):
    given = {"messages": [{"role": "user", "content": text}]}
    return server.run(thread, "chat", input=given, context={"profile": profile}, **options)


def last_reply(state):
    return state["values"]["messages"][-1]["content"]


def test_chat_says_how_to_name_a_model(server):
    with pytest.raises(Exception, match=r"in mpr\.toml"):
        say(server, server.thread(), "Hello.", "default")


def test_in_the_shop_a_wrong_refund_becomes_a_rule_that_stops_the_next(server):
    thread = server.thread()
    stopped = say(server, thread, "Order 1 came broken. Refund 900.", "shop")
    assert '"refunded": 900' in last_reply(stopped)
    assert stopped["values"]["mpr_verdict"]["passed"] is False
    (rule,) = stopped["tasks"][0]["interrupts"][0]["value"]["rules"]
    assert rule["when"] == REFUND_RULE["when"]
    server.run(thread, "chat", command={"resume": "all"})

    given = {"messages": [{"role": "user", "content": "Order 2 too. Refund 750."}]}
    parts = server.client.runs.stream(
        thread, "chat", input=given, context={"profile": "shop"}, stream_mode="messages-tuple"
    )
    chunks = [part.data for part in parts if part.event == "messages"]
    tokens = [
        (m["content"], at["langgraph_node"]) for m, at in chunks if m["type"] == "AIMessageChunk"
    ]
    assert {node for _, node in tokens} == {"actor"}
    streamed = "".join(text for text, _ in tokens)
    assert streamed.startswith(f"Result: Not executed. {REFUND_RULE['text']}")
    assert streamed.count("Result:") == 1
    state = server.client.threads.get_state(thread)["values"]
    assert len(state["messages"]) == 8 and "mpr_turn" not in state


def test_learning_reads_the_logs_that_a_profile_names(server):
    with pytest.raises(Exception, match="has no logs"):
        server.run(server.thread(), "learning", input={}, context={"profile": "vault"})
    shutil.copy(ROOT / "examples/logs/generated-shop.jsonl", server.folder / "log.jsonl")
    thread, form = server.thread(), {"profile": "logs"}
    server.run(thread, "learning", input={}, context=form, interrupt_before=["gate"])
    report = server.run(thread, "learning")["values"]["report"]
    assert len(report["rules"]) == len(server.memory("logs").rules()) == 3


def test_chat_stops_before_the_guard_for_an_edit_a_question_and_a_fork(server):
    server.memory("chat").add(mpr.Rule(**REFUND_RULE | {"effect": "ask"}))
    thread = server.thread()
    stopped = say(server, thread, "Order 3: refund 40.", "own", interrupt_before=["guard"])
    assert stopped["next"] == ["guard"]

    def go_on_with(amount):
        proposal = stopped["values"]["messages"][-1]
        proposal["tool_calls"][0]["args"]["amount"] = amount
        edited = server.client.threads.update_state(
            thread, {"messages": [proposal]}, as_node="actor", checkpoint=stopped["checkpoint"]
        )
        return server.run(thread, "chat", checkpoint=edited["checkpoint"])

    (question,) = go_on_with(600)["tasks"][0]["interrupts"]
    assert question["value"]["action_requests"][0]["args"]["amount"] == 600
    approved = server.run(thread, "chat", command={"resume": "approve"})
    assert last_reply(approved) == "Result: Paid 600."
    forked = go_on_with(25)
    assert last_reply(forked) == "Result: Paid 25." and len(forked["values"]["messages"]) == 4


def test_stop_edit_resume_and_fork_also_after_a_restart(server):
    thread, stop = server.thread(), {"interrupt_before": ["guard"]}
    server.run(thread, input={}, context={"max_steps": 4, "attempts": 1}, **stop)
    second = server.run(thread, **stop)
    assert second["next"] == ["guard"] and len(second["values"]["actions"]) == 1
    offered = second["values"]["steps"][0]["result"]["actions"]
    others = [a for a in offered if a.startswith("go") and a != second["values"]["proposal"]]

    def go_on_with(action):
        edited = server.client.threads.update_state(
            thread, {"proposal": action}, as_node="actor", checkpoint=second["checkpoint"]
        )
        state = server.run(thread, checkpoint=edited["checkpoint"])["values"]
        assert (state["steps"][1]["action"], state["steps"][1]["by"]) == (action, "user")
        assert len(state["steps"]) == 4, "the form's step limit outlives the context"
        world = AlfWorld.practice("train")
        session = world.open(state["task"])
        session.reset()
        replayed = [session.step(each).text for each in state["actions"]]
        world.close()
        assert [step["result"]["text"] for step in state["steps"]] == replayed

    go_on_with(others[0])
    go_on_with(others[1])

    training, form = server.thread(), {"profile": "vault", "max_steps": 6}
    paused = server.run(training, "training", input={}, context=form, interrupt_before=["study"])
    assert paused["next"] == ["study"] and len(paused["values"]["played"]) == 6

    server.stop()
    server.start()
    go_on_with(others[2])
    finished = server.run(training, "training")
    (folder,) = server.folder.glob("runs/studio-training-*")
    summary = summarize(Run(folder))
    assert not finished["next"] and summary.complete
    assert summary.won == len(finished["values"]["solved"])


def test_a_profiles_cap_covers_its_chat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ScriptedServer(lambda _: "Hello.") as model:
        chat = Studio(Config(model="scripted", base_url=model.url, max_tokens=1)).chat
        chat.invoke({"messages": "Hello."})
        with pytest.raises(BudgetSpent):
            chat.invoke({"messages": "Hello."})
    assert len(model.requests) == 1
