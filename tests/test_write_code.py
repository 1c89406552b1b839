"""The example in which tests judge an agent's code, and the benchmark that is built on it."""

import json
import runpy

import pytest
from places import ROOT
from scripted import ScriptedModel, ScriptedServer

from mpr.models.spec import ModelConfig

EXAMPLE = runpy.run_path(str(ROOT / "examples/write_code.py"))
RIGHT = """```python
import re
def compress(text):
    return re.sub(r"(.)\\1+", lambda run: f"{len(run[0])}{run[1]}", text)
```"""


def test_the_failing_test_reaches_the_reflector_and_the_retry(capsys):
    prompts = []

    def reply(messages):
        prompts.append("\n".join(message.text for message in messages))
        if "Find out why" in prompts[-1]:
            return json.dumps({"step": 1, "cause": "It changed nothing.", "lesson": "Count runs."})
        return RIGHT if "Count runs." in prompts[-1] else "def compress(text):\n    return text"

    EXAMPLE["main"](ScriptedModel(reply=reply))
    assert "compress('aaabcc') returned 'aaabcc', and should return '3ab2c'." in prompts[1]
    assert "\n    return text" in prompts[1] and capsys.readouterr().out.endswith("Passed.\n")


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("def f():\n    while True: pass", "f() did not finish."),
        ("def f(): return bytearray(2 << 30)", "f() raised MemoryError"),
        ("raise SystemExit(0)", "The code did not finish."),
        ("def f(:", "The code raised SyntaxError"),
    ],
)
def test_code_that_runs_away_or_leaves_early_fails(monkeypatch, code, failure):
    monkeypatch.setitem(EXAMPLE["first_failure"].__globals__, "SECONDS", 1)
    assert EXAMPLE["first_failure"](code, [("f()", "1")]).startswith(failure)


def test_the_benchmark_keeps_the_hidden_tests_from_the_model(tmp_path):
    benchmark = runpy.run_path(str(ROOT / "benchmarks/humaneval.py"))
    prompt = 'def twice(n):\n    """\n    >>> twice(2)\n    4\n'
    prompt += '    twice(0) => 0, twice(3) = 3 + 3\n"""\n'
    hidden = "def check(f):\n    assert f(71) == 142"
    problem = {"task_id": "t/1", "entry_point": "twice", "prompt": prompt, "test": hidden}
    assert list(benchmark["examples_in"](problem)) == [("twice(2)", "4"), ("twice(0)", "0")]

    def reply(body):
        return f"def twice(n): return {'n * n' if len(body['messages']) > 2 else 'n'}"

    with ScriptedServer(reply) as server:
        model = ModelConfig(model="scripted", base_url=server.url)
        rows = [benchmark["play"](problem, arm, model, tmp_path) for arm in benchmark["ARMS"]]
    scores = [(row["attempts"], row["accepted"], row["right"]) for row in rows]
    assert scores == [(1, False, False), (2, True, False), (2, True, False)]
    assert rows[0]["read"] < rows[1]["read"] < rows[2]["read"] and len(server.requests) == 4
    assert "142" not in json.dumps(server.requests)
