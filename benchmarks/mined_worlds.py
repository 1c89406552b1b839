"""How many of a generated world's house rules does `mpr learn` find, with no model?

    python benchmarks/mined_worlds.py billing helpdesk rentals --seeds 0 1 2 --rules 8

For each domain and seed, it learns from the scripted actor's logs, in which some verdicts are
wrong, and back-tests all that the gate keeps on new runs with true verdicts. A house rule is found
if the rules stop nine in ten of the calls that break it; one about a follow-up, if they hold the
reply as often. A passed run is blocked if any call of it, or its reply, would have been held.
"""

import argparse
import json
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path

from worlds import DOMAINS, Desk, HouseRule, Json, World, add_options, scripted_run, write_logs

import mpr
from mpr.conversations.model import REPLY

FOUND = 0.9


def score(desks: Mapping[str, Desk], blocks: Iterable[Mapping[str, object]]) -> Json:
    """`desks` are the new runs by their ids, and each block has a `conversation` and a `call`."""
    held = defaultdict(set)
    for block in blocks:
        held[block["conversation"]].add(block["call"])
    broken, stopped = Counter[HouseRule](), Counter[HouseRule]()
    for id, desk in desks.items():
        breaches = [(str(place), rule) for place, rules in desk.broken.items() for rule in rules]
        for call, rule in [*breaches, *((REPLY, rule) for rule in desk.owed)]:
            broken[rule] += 1
            stopped[rule] += call in held[id]
    rules = next(iter(desks.values())).world.rules
    missed = [rule for rule in rules if not broken[rule] or stopped[rule] < FOUND * broken[rule]]
    passed = [id for id, desk in desks.items() if desk.passed]
    return {
        "call_rules": sum(not rule.after for rule in rules),
        "call_rules_found": sum(not rule.after for rule in rules if rule not in missed),
        "reply_rules": sum(bool(rule.after) for rule in rules),
        "reply_rules_found": sum(bool(rule.after) for rule in rules if rule not in missed),
        "breaches": broken.total(),
        "breaches_stopped": stopped.total(),
        "passed": len(passed),
        "passed_blocked": sum(bool(held[id]) for id in passed),
        "missed": [f"{rule} ({stopped[rule]} of {broken[rule]} stopped)" for rule in missed],
    }


def measure(world: World, runs: int, wrong_verdicts: float, new_runs: int) -> Json:
    with tempfile.TemporaryDirectory() as name:
        logs, new, memory = (Path(name, each) for each in ("logs.jsonl", "new.jsonl", "memory"))
        write_logs(world, logs, runs, wrong_verdicts)
        start = time.perf_counter()
        learned = mpr.learn(logs, None, memory, hold_out=0)
        seconds = round(time.perf_counter() - start, 1)
        played = [scripted_run(world, f"new-{number}") for number in range(new_runs)]
        new.write_text("".join(json.dumps(line) + "\n" for line, _ in played), encoding="utf-8")
        blocks = mpr.backtest(new, memory)["blocks"] if learned["rules"] else []
    scored = score({line["id"]: desk for line, desk in played}, blocks)
    return {"world": world.name, "mined": len(learned["rules"]), "seconds": seconds, **scored}


def summary(results: list[Json]) -> str:
    def share(part: str, whole: str) -> str:
        some, of = (sum(result[key] for result in results) for key in (part, whole))
        return f"{some} of {of}" + (f" ({some / of:.1%})" if of else "")

    return (
        f"House rules about calls found: {share('call_rules_found', 'call_rules')}\n"
        f"House rules about follow-ups found: {share('reply_rules_found', 'reply_rules')}\n"
        f"Breaches stopped: {share('breaches_stopped', 'breaches')}\n"
        f"Passed runs blocked: {share('passed_blocked', 'passed')}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("domains", nargs="+", choices=DOMAINS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--new-runs", type=int, default=1000, help="Runs to score on.")
    add_options(parser)
    given = parser.parse_args()
    results = []
    for domain, seed in product(given.domains, given.seeds):
        world = World(domain, seed, given.rules)
        results.append(measure(world, given.runs, given.wrong_verdicts, given.new_runs))
        print(json.dumps(results[-1]), flush=True)
    print(summary(results))


if __name__ == "__main__":
    main()
