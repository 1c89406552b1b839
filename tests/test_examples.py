import json
import os
import re
import subprocess
import sys

import pytest
from chatting import RULE, clerk
from places import ROOT
from scripted import ScriptedServer

from mpr.conversations.model import calls_in
from mpr.conversations.readers import read_logs, read_schemas

EXAMPLES = ROOT / "examples"


def run(name, folder):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not list(folder.iterdir()), "an example leaves nothing behind"
    return done.stdout


def test_the_subgraph_example_ships_a_wrapped_parcel(tmp_path):
    actions, reply = run("subgraph.py", tmp_path).splitlines()
    assert "wrap lamp" in actions and actions.endswith("ship lamp")
    assert reply == "Corner Shop: your lamp is on its way."


def test_the_custom_environment_gains_from_its_rules(tmp_path):
    printed = run("custom_environment.py", tmp_path)
    before, after = map(int, re.findall(r"rules: (\d+) of 8", printed))
    assert "Learned:" in printed and after > before


@pytest.mark.parametrize("name", ["openai_loop.py", "openai_agents.py"])
def test_another_sdks_agent_goes_from_a_failure_through_feedback_to_a_block(tmp_path, name):
    with ScriptedServer(clerk) as server:
        env = os.environ | {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "scripted"}
        command = [sys.executable, EXAMPLES / name]
        printed = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert "Paid 900." in printed and "Paid 800." not in printed
    assert f"Not executed. {RULE['text']}" in printed
    assert RULE["text"] in server.requests[-1]["messages"][0]["content"]


def test_the_support_agent_pays_once_and_is_then_blocked(tmp_path):
    def python(*words):
        return subprocess.check_output([sys.executable, *words], cwd=tmp_path, text=True)

    first = python(EXAMPLES / "support_agent.py", "1")
    assert "Refunded $900." in first
    python("-m", *re.search("mpr rules approve .*", first)[0].split())
    second = python(EXAMPLES / "support_agent.py", "2")
    assert "refund: Not executed." in second and "escalate: A manager will decide." in second
    impact = json.loads(python("-m", "mpr", "impact", "support/rules", "--json"))
    assert (impact["turns"], impact["held"], impact["failed"], impact["passed"]) == (2, 1, 1, 1)


def test_the_shops_schemas_fit_its_log():
    tools = read_schemas(EXAMPLES / "shop/tools.json")
    log = read_logs(EXAMPLES / "logs/generated-shop.jsonl")
    called = {call["name"]: set(call["args"]) for each in log for call in calls_in(each["events"])}
    assert called == {name: set(tool["parameters"]["required"]) for name, tool in tools.items()}
