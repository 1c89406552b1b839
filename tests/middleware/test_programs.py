"""Programs in processes of their own, with the real embedder."""

import subprocess
import sys

import pytest
from middleware_snippet import ADVICE, run_snippet, snippets

import mpr


@pytest.mark.parametrize("snippet", snippets(), ids=range(len(snippets())))
def test_the_readmes_snippet_runs_as_written(tmp_path, snippet):
    assert run_snippet(tmp_path, snippet) == [ADVICE]


def test_a_program_that_ends_at_once_leaves_its_new_memory_whole(tmp_path):
    program = """import mpr
tool = {"name": "refund", "parameters": {"properties": {}}}
mpr.Guard("local", "rules").turn("Hello.", tools=[tool]).end()"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert list(mpr.RuleMemory(tmp_path / "rules").tools()) == ["refund"]
