"""Helpers for tests that play episodes with scripted models."""

import json

from fake_embeddings import WordEmbeddings
from scripted import ScriptedModel
from vault import Vault

from mpr import RuleMemory
from mpr.config import Config
from mpr.graphs.agent import agent_graph
from mpr.nodes.context import Context
from mpr.rule import Rule, StoredRule, rule_id
from mpr.settings import Settings

WIN = ["enter room 1", "grab ruby 1", "leave"]
REFLECTION = json.dumps({"step": 1, "cause": "It left at once.", "lesson": "Get the gem first."})
STAY = {
    "text": "Do not leave with empty hands.",
    "effect": "forbid",
    "action": "leave",
    "when": "state.held == ''",
}


def new_memory(*rules):
    memory = RuleMemory(embeddings=WordEmbeddings())
    memory.write(rules)
    return memory


def learned(status="enforced", actor="", **fields):
    rule = Rule(**{"text": "A learned rule."} | fields)
    return StoredRule(id=rule_id(rule), source="model", status=status, actor=actor, **dict(rule))


def edits(*rules):
    return json.dumps({"edits": [{"op": "add"} | rule for rule in rules]})


def role_of(system):
    if system.startswith("An agent lost"):
        return "reflector"
    return "actor" if system.startswith("You complete a task") else "distiller"


def scripted(actions=(), reflection=REFLECTION, distilled='{"edits": []}'):
    """Says the actions in turn and then repeats the last. Other roles get a fixed reply or a
    function of their messages."""
    left = list(actions)

    def reply(messages):
        role = role_of(messages[0].content)
        if role == "actor":
            return f"Action: {left.pop(0) if left[1:] else left[0]}"
        answer = reflection if role == "reflector" else distilled
        return answer(messages) if callable(answer) else answer

    return ScriptedModel(reply=reply)


def play(model, memory=None, task="ruby-0", environment=None, **settings):
    """The last episode of one run of the agent graph, and the gate's decisions."""
    roles = dict.fromkeys(("actor", "reflector", "distiller"), model)
    chosen = Settings(attempts=1).but(**settings)
    context = Context.open(
        Config(), chosen, environment=environment or Vault(), models=roles, memory=memory
    )
    result = agent_graph(lambda _: context).invoke({"task": task})
    return result["episode"], result["decisions"]


def actions_of(episode):
    return [step["action"] for step in episode["steps"]]
