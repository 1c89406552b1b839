"""Three ways to learn from one set of logs, each with a model of your own.

    python benchmarks/airline.py prepare SET WORK
    python benchmarks/airline.py learn SET WORK ARM --model MODEL [--base-url URL]
    python benchmarks/airline.py score SET WORK ARM --part test

SET is a folder with train.jsonl, tools.json and key.jsonl, as learned_rules.py describes them.
Only `score` reads the key, or any part but `train`.

    policy    the commonest system prompt, tools.json, and each tool's first non-empty result
    unjudged  train, without its verdicts
    judged    train
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from learned_rules import Part

from mpr.conversations.model import calls_in
from mpr.conversations.readers import read_logs
from mpr.conversations.results import result_value
from mpr.memory.learning.calls.corpus import Corpus
from mpr.memory.learning.ledger import Ledger
from mpr.memory.store.memory import RuleMemory

# Other tasks are scored, so none need be held out.
FROM_LOGS = ("--hold-out", "0", "--max-calls", "26", "--max-rules", "30")


def prepare(logs: Path, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    conversations = list(read_logs(logs / "train.jsonl"))
    (work / "policy.md").write_text(Corpus(conversations).system_prompt, encoding="utf-8")
    tools = json.loads((logs / "tools.json").read_text(encoding="utf-8"))
    worked = [c for each in conversations for c in calls_in(each["events"]) if c["status"] == "ok"]
    for tool in tools:
        name = tool["function"]["name"]
        results = (result_value(call["result"] or "") for call in worked if call["name"] == name)
        if example := next(filter(None, results), None):
            tool["example"] = example
    (work / "schemas.json").write_text(json.dumps(tools, indent=1), encoding="utf-8")
    lines = map(json.loads, (logs / "train.jsonl").read_text(encoding="utf-8").splitlines())
    bare = (json.dumps({k: v for k, v in line.items() if k != "passed"}) for line in lines)
    (work / "unjudged.jsonl").write_text("\n".join(bare), encoding="utf-8")


def learn(logs: Path, work: Path, arm: str, flags: list[str]) -> int:
    """Repeating it resumes the run."""
    given = {
        "policy": ("--policy", work / "policy.md", "--schemas", work / "schemas.json"),
        "unjudged": (work / "unjudged.jsonl", *FROM_LOGS),
        "judged": (logs / "train.jsonl", *FROM_LOGS),
    }[arm]
    where = ("--memory", work / arm, "--out", work / f"{arm}-run", "--workers", "24")
    command = [sys.executable, "-m", "mpr", "learn", *map(str, (*given, *where)), *flags]
    return subprocess.run(command, check=False).returncode


def score(logs: Path, work: Path, arm: str, part: str) -> None:
    snapshot = RuleMemory(work / arm, frozen=True).snapshot()
    rules = Ledger(snapshot).stopping
    size = {
        "rules": len(rules),
        "advice": sum(not rule.executable for rule in snapshot.rules.values()),
        "median_condition": median(len(rule.when or "") for rule in rules) if rules else 0,
    }
    scores = Part(logs, logs / "key.jsonl", part).together(rules)
    print(json.dumps({"arm": arm, "part": part, **size, **scores}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("step", choices=["prepare", "learn", "score"])
    parser.add_argument("set", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("arm", nargs="?", choices=["policy", "unjudged", "judged"])
    parser.add_argument("--part", default="train")
    passed_on = ("--model", "--base-url", "--timeout")
    for flag in passed_on:
        parser.add_argument(flag, dest=flag, help="For `mpr learn`.")
    given = parser.parse_args()
    flags = [f"{flag}={value}" for flag in passed_on if (value := vars(given)[flag])]
    if given.step == "prepare":
        prepare(given.set, given.work)
    elif given.arm is None:
        parser.error("Name an arm.")
    elif given.step == "learn":
        sys.exit(learn(given.set, given.work, given.arm, flags))
    else:
        score(given.set, given.work, given.arm, given.part)


if __name__ == "__main__":
    main()
