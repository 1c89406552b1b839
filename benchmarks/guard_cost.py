"""What the guard adds to a turn, for `RuleMiddleware` and `mpr.create_agent`.

Each agent runs in a process of its own, so all that it does in the background is charged to it.
docs/performance.md describes the method.
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from random import Random

import chromadb  # noqa: F401  Imported once, before the workers are forked.
import guard_load as load

FORK = multiprocessing.get_context("fork")
KINDS = ["middleware", "create_agent"]
CASES = {
    "20 rules": (20, False),
    "1,000 rules": (1000, False),
    "20 rules and an evaluator": (20, True),
}
BLOCK = 10


def serve(pipe, kind, memory, judged):
    """Plays a block of turns at each request, and answers with all its CPU seconds so far."""
    options = {"evaluator": lambda messages: "dealt with" in messages[-1].text} if judged else {}
    agent, rules = load.build(kind, memory, **options)
    random = Random(0)
    while pipe.recv():
        for _ in range(BLOCK):
            result = agent.invoke({"messages": load.request(random)})
            answers = [each.status for each in result["messages"] if each.type == "tool"]
            assert answers == ["success"] * 3, answers
            assert rules is None or result["mpr_run_id"]
        pipe.send(time.process_time())


def filled(memory, rules=20):
    """In a child, since a process that has opened Chroma is no longer a plain one to fork."""
    process = FORK.Process(target=load.fill, args=(memory, rules))
    process.start()
    process.join()
    return memory


def milliseconds(scratch, rounds):
    """Of CPU for a turn. The agents take turns, so that they meet the same machine."""
    memories = {rules: filled(scratch / str(rules), rules) for rules in (20, 1000)}
    agents = {"bare": ("bare", None, False)}
    for case, (rules, judged) in CASES.items():
        for kind in KINDS:
            own = shutil.copytree(memories[rules], scratch / f"{case} {kind}")
            agents[case, kind] = kind, own, judged
    with ExitStack() as stack:
        pipes = {}
        for key, agent in agents.items():
            pipes[key], theirs = FORK.Pipe()
            process = FORK.Process(target=serve, args=(theirs, *agent), daemon=True)
            process.start()
            theirs.close()
            stack.callback(process.kill)
        times = [
            {key: pipe.send(True) or pipe.recv() for key, pipe in pipes.items()}
            for _ in range(rounds + 1)
        ]
    return {key: (times[-1][key] - times[0][key]) * 1000 / rounds / BLOCK for key in agents}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="Of ten turns, after one untimed.")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        ms = milliseconds(Path(scratch), rounds)
    print(f"The bare agent takes {ms['bare']:.1f} ms.\n")
    print("| a turn of three calls, with | `RuleMiddleware` | `mpr.create_agent` |")
    print("| --- | --- | --- |")
    for case in CASES:
        cells = (f"{ms[case, k]:.1f} ms, {ms[case, k] / ms['bare']:.1f} times" for k in KINDS)
        print("|", " | ".join([case, *cells]), "|")


if __name__ == "__main__":
    main()
