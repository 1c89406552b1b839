"""The shop that guard_cost.py and soak.py load. Its model is a script, its rules filler."""

import asyncio
import json
import re
from pathlib import Path
from random import Random
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

import mpr
from mpr.middleware import RuleMiddleware
from mpr.rule import StoredRule

LIMIT = 500
PROMPT = "You serve the customers of an online shop. Look an order up before you change it."
_ITEMS = "kettle lamp jacket monitor blender backpack tent keyboard mirror drill scarf router"
_OPENINGS = ["Hello,", "Hi there.", "Good morning,", "Sorry to bother you, but", "Please help:"]
_TROUBLES = ["arrived broken", "is the wrong size", "never came", "stopped working", "leaks"]
_TOOLS = ["refund", "find_order", "find_customer", "cancel", "send_mail"]
_ADVICE = [
    "Before After While Unless",
    "refunding cancelling replacing shipping exchanging discounting",
    _ITEMS,
    "check confirm compare mention",
    "the_order's_status the_customer's_tier the_delivery_date the_payment the_address",
]
# Each holds on no call of an ordinary turn, so all of it is evaluated.
_CONDITIONS = [
    ("refund", f"action.args.amount > {LIMIT} + {{n}}"),
    ("refund", "!('find_order' in action.handled) && step >= {n}"),
    ("find_order", "action.repeats > 2 + {n}"),
    ("refund", "action.args.amount > action.about.order_id.total + {n}"),
    ("find_customer", "size(action.args.customer_id) > 40 + {n}"),
    ("refund", "history.exists(h, h.name == 'cancel' && h.args.order_id == 'X{n}')"),
    ("cancel", "!('find_order' in done) && step >= {n}"),
    ("find_order", "size(action.sources.order_id) == 0 && step >= {n}"),
    ("send_mail", "size(action.args.text) > 2000 + {n}"),
    (None, "action.repeats > 5 + {n}"),
]
refunded: list[float] = []


def find_order(order_id: str) -> str:
    """Look up an order."""
    random = Random(order_id)
    items = [
        {"sku": random.randrange(10**6), "name": name, "price": random.randrange(20, 200)}
        for name in random.sample(_ITEMS.split(), random.randint(1, 4))
    ]
    status = random.choice(["delivered", "shipped", "returned"])
    order = {"order_id": order_id, "customer_id": f"C{order_id[1:]}", "status": status}
    return json.dumps(order | {"total": random.randrange(400, 900), "items": items})


def find_customer(customer_id: str) -> str:
    """Look up a customer."""
    random = Random(customer_id)
    tier, mail = random.choice(["basic", "gold"]), f"{random.randrange(10**8)}@example.com"
    return json.dumps({"customer_id": customer_id, "tier": tier, "email": mail})


def refund(order_id: str, amount: float, reason: str = "") -> str:
    """Pay money back."""
    if amount > LIMIT:
        refunded.append(amount)
    return json.dumps({"refund_id": uuid4().hex[:8], "order_id": order_id, "amount": amount})


def cancel(order_id: str) -> str:
    """Cancel an order."""
    return json.dumps({"order_id": order_id, "status": "cancelled"})


def send_mail(customer_id: str, text: str) -> str:
    """Write to a customer."""
    return "Sent."


def request(random: Random, calls: int = 3, amount: int | None = None) -> str:
    """No two are alike. The script makes as many calls as the ticket's number ends with."""
    opening, item, trouble = map(random.choice, (_OPENINGS, _ITEMS.split(), _TROUBLES))
    order, amount = random.randrange(10**5, 10**6), amount or random.randrange(5, 400)
    return f"{opening} my {item} from order A{order} {trouble}. Can I have ${amount} back? #{calls}"


class Clerk(BaseChatModel):
    """Looks up the order and the customer, refunds, and replies."""

    seconds: float = 0
    """How long an async call waits before it answers."""

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        since = next(n for n, message in enumerate(reversed(messages)) if message.type == "human")
        asked = messages[-1 - since].text
        order, amount, calls = re.search(r"A(\d+).*\$(\d+).*#(\d)", asked).groups()
        plan = [
            ("find_order", {"order_id": f"A{order}"}),
            ("find_customer", {"customer_id": f"C{order}"}),
            ("refund", {"order_id": f"A{order}", "amount": int(amount), "reason": asked[-50:-25]}),
        ][since // 2 : int(calls)]
        made = [{"name": name, "args": args, "id": uuid4().hex} for name, args in plan[:1]]
        reply = AIMessage("" if made else f"Order A{order} is dealt with.", tool_calls=made)
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages, stop=None, run_manager=None, **options):
        await asyncio.sleep(self.seconds)
        return self._generate(messages)


def fill(memory: str | Path, count: int) -> None:
    """Half of the rules have conditions, up to 50. Of those, half are enforced."""
    random, rules = Random(0), []
    for number in range(count):
        words = [random.choice(group.split()).replace("_", " ") for group in _ADVICE]
        fields = {"status": "advisory", "source": "model"}
        if number < min(count // 2, 50):
            action, when = _CONDITIONS[number % 10]
            fields |= {"effect": "forbid", "action": action, "when": when.format(n=number // 10)}
            if number % 10 < 5:
                fields |= {"status": "enforced", "source": "user", "approved": True}
        text = "{} {} a {}, {} {} (note {}).".format(*words, number)
        rules.append(StoredRule(id=f"r{number:05}", text=text, **fields))
    mpr.RuleMemory(memory).write(rules)


def build(kind: str, memory: str | Path, checkpointer=None, seconds: float = 0, **options):
    """The agent, and what has its `memory()`. `kind` is bare, middleware or create_agent."""
    model, tools = Clerk(seconds=seconds), [globals()[name] for name in _TOOLS]
    host = {"system_prompt": PROMPT, "checkpointer": checkpointer}
    if kind == "create_agent":
        agent = mpr.create_agent(model, tools, memory=memory, **host, **options)
        return agent, agent
    rules = RuleMiddleware(None, memory, **options) if kind == "middleware" else None
    return create_agent(model, tools, middleware=[rules] if rules else [], **host), rules
