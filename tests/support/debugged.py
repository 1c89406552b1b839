"""Small real runs in the vault, for the debugger's tests. A scripted model plays and reflects."""

import json
import re

from fake_embeddings import WordEmbeddings
from middleware_shop import LIMIT
from scripted import ScriptedModel
from typer.testing import CliRunner
from vault import Vault, Visit

import mpr
from mpr import Rule, RuleMemory
from mpr.cli import app
from mpr.conversations.store import store_for
from mpr.rule import StoredRule, rule_id
from mpr.runs.journal import RunJournal, new_header

HOSTILE = "<img src=x onerror=alert(1)></script><!-- [bold red]x[/] [/nope] \x1b]0;pwned\x07\x1b[2J"
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\x07", "\\x07")
BAD_RULE = Rule(
    text="Never grab what the task names.",
    effect="forbid",
    action="grab",
    when="'object' in action.named",
)
LEARNED = {
    "text": "Do not leave with empty hands.",
    "effect": "forbid",
    "action": "leave",
    "when": "state.held == ''",
}


class HostileVault(Vault):
    """Every observation and goal carries markup of each kind."""

    def open(self, task):
        return HostileVisit(task, self.executed)


class HostileVisit(Visit):
    def see(self, text, **fields):
        if "task" in fields:
            fields["task"] += f" {HOSTILE}"
        return super().see(f"{text} {HOSTILE}", **fields)


def searcher(messages):
    """Goes from room to room, grabs the named gem, and leaves. It follows from the prompt alone."""
    seen = [each.content for each in messages if each.type == "human"]
    gem, text = re.search(r"Fetch the (\w+)", seen[0])[1], "\n".join(seen)
    rooms = re.findall(r"In room (\d) you see (\w+)", text)
    if "You grab" in text or "Not executed" in text:
        return "Thought: Time to go.\nAction: leave"
    if rooms and rooms[-1][1] == gem:
        return f"Thought: There it is.\nAction: grab {gem} 1"
    return f"Thought: Look further.\nAction: enter room {len(rooms) % 3 + 1}"


def hasty(messages):
    """Mumbles, jumps and leaves at once, until the guard stops it. Then it searches."""
    seen = [each for each in messages if each.type == "human"]
    if not any(f"Not executed. {LEARNED['text']}" in each.content for each in seen):
        return ["Hmm.", "Action: jump", "Thought: Out.\nAction: leave"][min(len(seen), 3) - 1]
    return searcher([each for each in messages if "Not executed" not in each.content])


def teacher(messages):
    if '"edits"' in "".join(each.content for each in messages):
        return json.dumps({"edits": [{"op": "add", **LEARNED}]})
    return json.dumps(
        {"step": 2, "cause": "It left with nothing in hand.", "lesson": "Search first."}
    )


def memory_with(*rules):
    memory = RuleMemory(None, embeddings=WordEmbeddings())
    for rule in rules:
        memory.add(rule)
    return memory


def trained(out, environment=None):
    """Each task is lost, the first yields a rule, and each is won at its second attempt."""
    actor, model = ScriptedModel(reply=hasty), ScriptedModel(reply=teacher)
    memory = memory_with(*(Rule(text=f"Fetch the gem, says note {n}.") for n in range(3)))
    mpr.train(
        environment or Vault(1), model, memory, actor_model=actor, rounds=2, recall_rules=2, out=out
    )
    return out


def blocked(out, environment=None):
    """Every task is lost to `BAD_RULE`. Gives the rule's id."""
    memory = memory_with(BAD_RULE)
    mpr.evaluate(environment or Vault(1), ScriptedModel(reply=searcher), memory, out=out)
    return memory.rules()[0].id


def cli(*arguments, typed=None):
    """Runs `mpr` in this process. Bad input raises `InputError`."""
    return CliRunner().invoke(app, list(map(str, arguments)), typed, catch_exceptions=False)


def files_in(folder):
    """But for SQLite's journal, which a reader makes too."""
    paths = (path for path in folder.rglob("*") if not path.name.endswith(("-wal", "-shm")))
    return {path: path.read_bytes() for path in paths if path.is_file()}


def recorded(out):
    """The least that a recorder may write: no task list, free-form actions, an empty episode."""
    step = {"recall": None, "tries": [], "by": "actor", "choices": None, "allowed": None}
    step |= {"fired": [], "yielded": [], "shadow": [], "action": 'search {"q": "x"}'}
    step |= {"result": {"text": "Failed.", "no_effect": True}}
    episode = {"kind": "attempt", "attempt": 1, "actor": "host", "environment": "tools"}
    episode |= {"settings": {}, "memory": None, "start": {"text": "Find x."}, "unfinished": []}
    episode |= {"rules": {}, "outcome": "lost", "stop": "lost", "fatal": False, "signals": []}
    episode |= {"lesson": None, "seconds": 0.1, "task": "t"}
    with RunJournal(out, new_header("middleware", {})) as journal:
        journal.add_episode(episode | {"id": "one", "steps": [step]})
        journal.add_episode(episode | {"id": "two", "steps": []})
    return out


def said(by, text, **fields):
    return {"type": "said", "by": by, "text": text, **fields}


def called(name, args=None, status="ok", rule=None, facts=None, **fields):
    """A call as the guard records it. With a `rule`, that rule held it."""
    call = {"type": "call", "id": f"{name}-{args}", "name": name, "args": args or {}}
    call |= {"status": status, "result": "Done." if status == "ok" else None}
    if rule:
        call["status"] = "refused" if status == "ok" else status
        call["rejection"] = {"layer": "rule", "rule": rule, "reason": "No.", "facts": facts or {}}
    return call | fields


def served(folder, database=None):
    """A memory and its recorded turns: a thread of two with a held call and a held reply, and a
    turn in another namespace. Gives the memory's folder."""
    memory = RuleMemory(folder / "memory", embeddings=WordEmbeddings(), database=database)
    limit, advice = memory.add(LIMIT).id, memory.add(Rule(text="Refund only once.")).id
    first = [
        said("user", "Refund my order."),
        called("refund", {"amount": 900}, rule=limit, facts={"action.args.amount": 900}),
        called("refund", {"amount": 100}, result="Refunded 100 to the gift card."),
        said("agent", "Done."),
    ]
    second = [
        said("user", "And note this."),
        called("helper", {"password": "hunter2hunter2"}, id="outer", cut=True),
        called("note", {"text": HOSTILE}, parent="outer", cut_args=["text"]),
        called("(reply)", {"text": "It is all refunded."}, rule="r0123abcd"),
        said("agent", "Noted."),
    ]
    store, thread = store_for(folder / "memory", database), {"task": "t", "thread": "chat-7"}
    store.save("default", {"id": "first", "events": first, "recalled": [advice], **thread})
    verdict = {"passed": True, "judged_by": "model", "judged_from": len(first)}
    store.save("default", {"id": "second", "events": first + second, **verdict, **thread}, "first")
    store.save("acme", {"id": "other", "events": [said("user", "A card, as a gift.")]})
    store.close()
    memory.close()
    return folder / "memory"


def awaiting(location, rule, **fields):
    """A memory with one rule, as learning leaves it. Gives the rule's id."""
    learned = {"id": rule_id(rule), "source": "model", "status": "advisory"}
    stored = StoredRule(**rule.model_dump(), **learned, **fields)
    RuleMemory(location, embeddings=WordEmbeddings()).write([stored])
    return stored.id


def logged(folder, request="Refund my order."):
    """A log of three refunds, and a memory whose rule would have stopped the first two."""

    def talk(id_, amount, day, result, **verdict):
        call = {"id": "c1", "name": "refund", "args": {"order": 1, "amount": amount}}
        messages = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": request},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            *([{"role": "tool", "tool_call_id": "c1", "content": result}] if result else []),
        ]
        return json.dumps({"id": id_, "messages": messages, "time": f"2025-01-{day}", **verdict})

    lines = [
        talk("big", 900, "01", json.dumps({"paid": "José"}), passed=False, comment="Too much."),
        talk("fair", 600, "02", "Paid. " * 100 + "Finally.", passed=True),
        talk("small", 50, "03", None),
    ]
    (folder / "log.jsonl").write_text("\n".join(lines))
    awaiting(folder / "memory", LIMIT, origin=("big",))
    return folder / "log.jsonl", folder / "memory"
