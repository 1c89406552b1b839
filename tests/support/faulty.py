"""Environments and a scripted teacher for tests of whole runs. No real model answers here."""

import json
import os
import re
import time
import zlib
from pathlib import Path

from vault import Vault

from mpr import Observation
from mpr.memory.store.memory import RuleMemory
from mpr.runs.folder import EVENTS, Run

VAULT = ["--env", "vault:Vault", "--max-steps", "6", "--json"]
RULES = [
    {"text": "Never jump.", "effect": "forbid", "action": "jump"},
    {"text": "Keep looking.", "effect": "forbid", "action": "leave", "when": "state.held == ''"},
    {"text": "Look into each room before giving up."},
]


def teacher(body):
    """Every role, as a function of the prompt alone. As the actor, it wins only in room 1."""
    messages = [message["content"] for message in body["messages"]]
    if "Find out why" in messages[0]:
        return json.dumps({"step": 1, "cause": "It went too early.", "lesson": "Look around."})
    if "You maintain the rules" in messages[0]:
        return json.dumps({"edits": [RULES[zlib.crc32(messages[1].encode()) % len(RULES)]]})
    if "same thing" in messages[0]:
        return "no"
    if found := re.search(r"you see (\w+ 1)", messages[-1]):
        return f"Action: grab {found[1]}"
    return "Action: enter room 1" if "You face" in messages[-1] else "Action: leave"


def served(server):
    return ["--model", "scripted", "--base-url", server.url]


def lines(run):
    return (run / EVENTS).read_bytes().count(b"\n") if (run / EVENTS).exists() else 0


def played(run):
    """Each finished episode, without what depends on the clock."""
    rows = [each for each in Run(run).episodes() if each["outcome"] != "error"]
    text = re.sub(r'"seconds": [\d.e-]+', '"seconds": 0', json.dumps(rows))
    return {episode["id"]: episode for episode in json.loads(text)}


def learned(memory):
    snapshot = RuleMemory(memory, frozen=True).snapshot()
    return {id: (snapshot.history(id), snapshot.evidence(id)) for id in snapshot.rules}


class Vaults(Vault):
    def __init__(self):
        super().__init__(layouts=15)


class Post:
    """Not replay-safe: each action adds a line to $OUTBOX. The task in $HANGS or $RAISES then
    does that."""

    def tasks(self):
        return [f"letter-{number}" for number in range(4)]

    def open(self, task):
        return _Letter(task)


class _Letter:
    def __init__(self, task):
        self.task = task

    def reset(self):
        return Observation(text="Send it.", actions=["send"])

    def step(self, action):
        with Path(os.environ["OUTBOX"]).open("a") as outbox:
            outbox.write(self.task + "\n")
        if self.task == os.environ.get("RAISES"):
            raise ConnectionError(f"refused the key {os.environ.get('POST_KEY')}")
        if os.environ.get("HANGS") in (self.task, "all"):
            time.sleep(600)
        return Observation(text="Sent.", done=True, won=True)
