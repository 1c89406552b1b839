"""What the performance benchmarks share. Their model is a script, and their rules are filler."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil

from mpr.errors import MprError
from mpr.rule import StoredRule

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

CONDITIONAL_RULES = 50
_ACTIONS = ["take", "open", "close", "examine", "go"]
_CONDITIONS = [
    "action.repeats > {n}",
    "action.recent && size(done) > {n}",
    "size(action.named) == 0 && size(words) > {n} + 8",
    "observation.contains('closed') && action.repeats >= {n}",
    "words.exists(w, size(w) > {n} + 8) && action.recent",
]
_WORDS = [
    "Before After While Unless Whenever",
    "opening closing heating cooling cleaning moving taking examining leaving searching",
    "a_drawer a_cabinet the_fridge a_shelf the_sink a_desk a_mug a_lamp a_plate the_safe",
    "check recall compare count list",
    "what_you_hold the_task's_words the_last_reply the_places_seen your_steps",
]


class Figure(NamedTuple):
    name: str
    value: str
    target: str = ""
    met: bool | None = None


Measure = Callable[[argparse.Namespace, Path], list[Figure]]


def main(description: str | None, *measures: Measure) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", help="ALFWorld's games. Default: $ALFWORLD_DATA.")
    parser.add_argument("--split", default="valid_train")
    parser.add_argument("--scale", type=float, default=1, help="Multiplies every size.")
    options = parser.parse_args()
    print("| measure | result | target | met |\n| --- | --- | --- | --- |", flush=True)
    for measure in measures:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MPR_CACHE_DIR"] = f"{scratch}/cache"
            try:
                figures = measure(options, Path(scratch))
            except MprError as error:
                sys.exit(f"Error: {error}")
        for name, value, target, met in figures:
            verdict = {True: "yes", False: "**no**", None: ""}[met]
            print(f"| {name} | {value} | {target} | {verdict} |", flush=True)


def scaled(size: int, options: argparse.Namespace) -> int:
    return max(1, round(size * options.scale))


def wander(body: dict) -> str:
    """Go from place to place and open what is closed, knowing only the prompt."""
    turns = [message for message in body["messages"] if message["role"] != "system"]
    if closed := re.search(r"The (\w+ \d+) is closed", turns[-1]["content"]):
        return f"Action: open {closed[1]}"
    opening = turns[0]["content"].partition("Your task")[0]
    places = re.findall(r"\ban? (\w+ \d+)", opening)
    last = turns[-2]["content"] if len(turns) > 1 else ""
    elsewhere = [place for place in places if not last.endswith(place)]
    return f"Action: go to {Random(len(turns)).choice(elsewhere)}"


def model_server(delay: float):
    from scripted import ScriptedServer

    server = ScriptedServer(wander, delay)
    server.requests = server.headers = deque(maxlen=0)
    return server


def filler_rules(count: int) -> list[StoredRule]:
    """Distinct sentences. The first 50 have conditions: half enforced, and half in shadow."""
    random, rules = Random(0), []
    for number in range(count):
        words = [random.choice(group.split()).replace("_", " ") for group in _WORDS]
        text = "{} {} {}, {} {} (note {}).".format(*words, number)
        fields = {"status": "advisory"}
        if number < CONDITIONAL_RULES:
            when = _CONDITIONS[number // 10].format(n=number % 10 + 1)
            fields = {"effect": "forbid", "action": _ACTIONS[number % 5], "when": when}
            fields["status"] = "enforced" if number % 2 else "advisory"
        rules.append(StoredRule(id=f"r{number:05}", text=text, source="model", **fields))
    return rules


def watch(command: Sequence[str], sample: Callable[[int], None]) -> float:
    """Run a command, pass on the resident bytes of all its processes, and return its seconds."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=log)
        while True:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                sample(sum(each.memory_info().rss for each in family))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                code = process.wait(0.25)
                break
        if code:
            log.seek(0)
            sys.exit(log.read()[-2000:])
    return time.perf_counter() - started
