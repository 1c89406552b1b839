"""An agent writes a function, tests judge it, and the test that fails goes to the reflector.

    python examples/write_code.py openai:gpt-4.1-mini

The model's code runs in a child process with limits on time and memory, on Linux or macOS. That
stops a runaway loop. It is NOT a security boundary: the code can read and write your files and
use your network. Run it in a container unless you trust the model and the task.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from langchain_core.messages import AnyMessage

import mpr

PROMPT = (
    "Write the Python function. Reply with one code block that holds the whole function, without "
    "its docstring, comments, tests or explanation."
)
SECONDS, MEMORY_BYTES = 5, 1 << 30

TASK = '''def compress(text: str) -> str:
    """Write each run of two or more equal characters as its length and the character."""
'''
TESTS = [("compress('aaabcc')", "'3ab2c'"), ("compress('')", "''"), ("compress('xyz')", "'xyz'")]

# It writes how far it got before each step, so an early exit or a kill cannot pass for success.
CHILD = """
import json, math, resource, sys
from pathlib import Path

code, tests, seconds, memory = json.load(sys.stdin)
note = Path("outcome").resolve().write_text
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
resource.setrlimit(resource.RLIMIT_FSIZE, (memory, memory))
if sys.platform == "linux":  # macOS does not enforce this limit.
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
names, doing = {"__name__": "solution"}, "The code"
try:
    note(f"{doing} did not finish.")
    exec(code, names)
    for doing, expected in tests:
        note(f"{doing} did not finish.")
        got, wanted = eval(doing, names), eval(expected)
        close = isinstance(got, float) and isinstance(wanted, float) and math.isclose(got, wanted)
        if got != wanted and not close:
            note(f"{doing} returned {repr(got)[:300]}, and should return {expected}.")
            break
    else:
        note("passed")
except Exception as error:
    note(f"{doing} raised {type(error).__name__}: {str(error)[:300]}")
"""


def first_failure(code: str, tests: Sequence[tuple[str, str]]) -> str | None:
    """Each test is a call and the value that it should give, both as Python text."""
    job = json.dumps([code, tests, SECONDS, MEMORY_BYTES]).encode()
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": {}}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-I", "-c", CHILD]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, cwd=folder, start_new_session=True, **quiet
        ) as child:
            with suppress(subprocess.TimeoutExpired):
                child.communicate(job, timeout=4 * SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        outcome = Path(folder, "outcome")
        said = outcome.read_text(errors="replace") if outcome.exists() else "It did not start."
    return None if said == "passed" else said or "It did not finish."


def code_in(reply: str) -> str:
    block = re.search(r"```[a-z]*\n(.*?)(?:```|\Z)", reply, re.DOTALL)
    return block[1] if block else reply


def judge_by(task: str, tests: Sequence[tuple[str, str]]) -> Callable[[list[AnyMessage]], Any]:
    def evaluator(messages: list[AnyMessage]) -> Any:
        # The task comes first, since it may hold imports and helpers.
        failure = first_failure(f"{task}\n{code_in(messages[-1].text)}", tests)
        return failure is None or (False, failure)

    return evaluator


def main(model: Any) -> None:
    agent = mpr.create_agent(model, system_prompt=PROMPT, evaluator=judge_by(TASK, TESTS))
    for update in agent.stream({"messages": TASK}, stream_mode="updates"):
        for node, state in update.items():
            if node == "actor":
                print(code_in(state["messages"][-1].text))
            elif node == "evaluator" and (verdict := state["mpr_verdict"]):
                print("Passed." if verdict["passed"] else f"Failed: {verdict['comment']}")
            elif node == "reflector":
                print(f"Reflection: {state['mpr_reflection']}\n")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
