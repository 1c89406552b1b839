"""A small shop agent for the middleware's tests. Both of its models are scripted."""

import asyncio
import json
from uuid import uuid4

from fake_embeddings import WordEmbeddings
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from scripted import ScriptedModel

from mpr.memory.store.memory import RuleMemory
from mpr.middleware import RuleMiddleware
from mpr.rule import Rule

LIMIT = Rule(
    text="Refunds over 500 need a manager.",
    effect="forbid",
    action="refund",
    when="action.args.amount > 500",
)


def forbid(when, action="refund"):
    return Rule(text=f"Not when {when}", effect="forbid", action=action, when=when)


def refund(amount, order=1):
    return "refund", {"order": order, "amount": amount}


def lesson(*edits):
    """One reply that serves as the reflection and as the distiller's edits."""
    return json.dumps({"step": 1, "cause": "It paid too much.", "lesson": "Ask.", "edits": edits})


class Shop:
    """Without a `memory`, the rules stay in this process, which is much quicker."""

    def __init__(self, folder, *rules, memory=None, tools=(), host=None, **options):
        self.ran, self.prompts, self.studied = [], [], []
        self.teach = lambda: lesson(LIMIT.model_dump())
        self._batches = iter(())
        if memory is None or isinstance(memory, RuleMemory):
            memory = memory or RuleMemory(embeddings=WordEmbeddings())
            options.setdefault("conversations", folder / "conversations")
        else:
            options["embeddings"] = WordEmbeddings()
        self.rules = RuleMiddleware(ScriptedModel(reply=self._learn), memory, **options)
        for rule in rules:
            self.rules.memory().add(rule)

        def refund(order: int, amount: float = 1000) -> str:
            """Pay back."""
            self.ran.append(amount)
            return f"Refunded {amount}."

        def note(text: str) -> str:
            """Echo a text."""
            self.ran.append(text)
            return text

        host = {"system_prompt": "Be brief.", **(host or {})}
        host["middleware"] = [*host.get("middleware", ()), self.rules]
        self.agent = create_agent(ScriptedModel(reply=self._act), [refund, note, *tools], **host)

    def script(self, *batches):
        """Each batch is a call, or a list of calls that the model makes at once."""
        self._batches = iter(batches)

    def run(self, *batches, say="Refund my order.", mode="sync", **options):
        self.script(*batches)
        if mode == "async":
            return asyncio.run(self.agent.ainvoke({"messages": say}, **options))
        return self.agent.invoke({"messages": say}, **options)

    def _act(self, messages):
        self.prompts.append(messages)
        batch = next(self._batches, [])
        calls = [
            {"name": name, "args": args, "id": id_[0] if id_ else uuid4().hex}
            for name, args, *id_ in (batch if isinstance(batch, list) else [batch])
        ]
        return AIMessage("" if calls else "Done.", tool_calls=calls)

    def _learn(self, messages):
        self.studied.append("\n".join(message.text for message in messages))
        return self.teach()


def answers(result):
    return [message.text for message in result["messages"] if message.type == "tool"]


def on_disk(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files).decode(errors="replace")
