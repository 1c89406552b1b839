"""The example and the manual's snippet, each in processes of its own, with the real embedder."""

import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from middleware_snippet import ADVICE, run_snippet, snippets
from places import ROOT
from typer.testing import CliRunner

from mpr.cli import app
from mpr.middleware import RuleMiddleware


@pytest.mark.parametrize("snippet", snippets(), ids=range(len(snippets())))
def test_the_readmes_snippet_runs_as_written(tmp_path, snippet):
    assert run_snippet(tmp_path, snippet) == [ADVICE]


def test_a_wrong_refund_is_made_once_and_then_blocked_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def ticket(number):
        command = [sys.executable, ROOT / "examples/support_agent.py", str(number)]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    approve = re.search(r"mpr (rules approve .*)", ticket(1))[1]
    assert CliRunner().invoke(app, approve.split()).exit_code == 0
    output = ticket(2)
    assert "refund: Not executed. Escalate refunds over $500" in output
    with closing(sqlite3.connect("support/shop.db")) as db:
        rows = db.execute("SELECT refunded, escalated FROM tickets ORDER BY id").fetchall()
    assert rows == [(900, 0), (0, 1), (0, 0)]

    # Feedback reaches a turn that another process recorded, and replaces its evaluator's verdict.
    later = RuleMiddleware(None, "support/rules")
    assert [(rule.wins, rule.losses) for rule in later.memory().rules()] == [(1, 0)]
    later.feedback(Path(output.split()[-1]).name, passed=False)
    assert [(rule.wins, rule.losses) for rule in later.memory().rules()] == [(0, 1)]
