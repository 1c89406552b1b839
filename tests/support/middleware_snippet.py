"""Runs the README's snippet as written, in a project with packages named like ours.

The model is a scripted server. Usage: python tests/support/middleware_snippet.py EMPTY_FOLDER
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from pages import README, blocks
from scripted import ScriptedServer, in_turn

from mpr.memory.store.memory import RuleMemory

ADVICE = "Ask a manager before a large refund."
OWN = ("nodes", "graphs", "memory")


def snippets():
    """Those that learn from feedback."""
    return [block.text for block in blocks(README) if ".feedback(" in block.text]


def run_snippet(project, snippet):
    assert len(snippet.splitlines()) <= 10
    for name in OWN:
        (project / name).mkdir()
        (project / name / "__init__.py").write_text("OWNER = 'host'\n")
    own = "".join(f"import {name}\nassert {name}.OWNER == 'host'\n" for name in OWN)
    (project / "app.py").write_text(snippet + own)
    reflection = {"step": 1, "cause": "It agreed to a large refund.", "lesson": ADVICE}
    replies = "I will refund it.", json.dumps(reflection), json.dumps({"edits": [{"text": ADVICE}]})
    with ScriptedServer(in_turn(*replies)) as server:
        env = os.environ | {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "scripted"}
        env.pop("OPENAI_API_BASE", None)
        subprocess.run([sys.executable, "app.py"], cwd=project, env=env, check=True)
    assert "need a manager" in json.dumps(server.requests[1])
    return [rule.text for rule in RuleMemory(project / "rules").rules("advisory")]


if __name__ == "__main__":
    assert run_snippet(Path(sys.argv[1]), snippets()[0]) == [ADVICE]
    print("The snippet ran and learned its rule.")
