"""Time and memory of `mpr rules test` with 50 rules, at two sizes of log.

    python benchmarks/backtest.py LOG.jsonl [--conversations 10000]

The logs are LOG's conversations, repeated under new ids. The rules are made from its own tools and
arguments, and read each kind of fact. The smaller log is a tenth of the larger.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

from mpr.conversations.model import calls_in
from mpr.conversations.readers import read_logs
from mpr.memory.store.memory import RuleMemory
from mpr.rule import Rule

RULES = 50
FORMS = (
    "has(action.args.{arg}) && size(action.sources.{arg}) == 0",
    "has(action.about.{arg}) && size(action.about.{arg}) < 2",
    "history.filter(h, h.name == action.name && type(h.result) == map).size() > 3",
    "said.exists(s, s.matches('(?i)urgent|at once')) && action.repeats > 0",
    "size(action.handled) > 2 && now.getHours() > 12",
)


def rules_for(log: Path) -> list[Rule]:
    """For the tools that are called most, so that every rule has work to do."""
    calls = (call for each in read_logs(log) for call in calls_in(each["events"]))
    uses = Counter((call["name"], arg) for call in calls for arg in list(call["args"])[:1])
    forms = [
        (tool, form.format(arg=arg)) for (tool, arg), _ in uses.most_common() for form in FORMS
    ]
    distinct = list(dict.fromkeys(forms))[:RULES]
    return [Rule(text=f"{t}: {when}", effect="forbid", action=t, when=when) for t, when in distinct]


def measure(source: Path, count: int, memory: Path) -> str:
    log, report = memory.with_name("log.jsonl"), memory.with_name("report.json")
    rows = [json.loads(line) for line in source.read_bytes().splitlines()]
    with log.open("w", encoding="utf-8") as file:
        for number, row in enumerate(islice(cycle(rows), count)):
            names = {"id": f"run-{number}", "task": f"{row.get('task')}-{number // len(rows)}"}
            file.write(json.dumps(row | names) + "\n")
    command = [sys.executable, "-m", "mpr", "rules", "test", log, "--memory", memory, "--json"]
    started = time.monotonic()
    with report.open("wb") as output:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
    seconds = time.monotonic() - started
    if status:
        sys.exit("`mpr rules test` failed.")
    found = json.loads(report.read_bytes())
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return (
        f"{len(found['rules'])} rules, {found['conversations']:,} conversations "
        f"({log.stat().st_size / 1e6:.0f} MB), {found['calls']:,} calls, "
        f"{len(found['blocks']):,} blocks: {seconds:.1f} s "
        f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {megabytes:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("log", type=Path)
    parser.add_argument("--conversations", type=int, default=10_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        memory = RuleMemory(Path(folder, "rules"))
        for rule in rules_for(given.log):
            memory.add(rule)
        memory.close()
        for count in (given.conversations // 10, given.conversations):
            print(measure(given.log, count, Path(folder, "rules")), flush=True)


if __name__ == "__main__":
    main()
