"""Conversations written out by hand, and what conditions say of their last call."""

import json

from mpr.memory.rules.call_facts import calls_of
from mpr.memory.rules.cel import Unknown, condition


def said(text, by="user", **more):
    return {"type": "said", "by": by, "text": text, **more}


def call(name, args, result=None, **more):
    text = result if result is None or isinstance(result, str) else json.dumps(result)
    status = "failed" if (text or "").startswith("Error") else "ok"
    made = {"type": "call", "id": name, "name": name, "args": args}
    return made | {"status": status, "result": text, **more}


def facts(args, *earlier, name="refund", partial=False, **more):
    """`earlier` holds events, the user's texts, and calls as (name, arguments, result)."""
    events = [said("Refunds go to account ACME-1.", "system")]
    for each in earlier:
        events.append(
            each if isinstance(each, dict) else said(each) if isinstance(each, str) else call(*each)
        )
    events.append(call(name, args, status="unanswered", **more))
    time = "2024-05-15T15:00:00-05:00"
    return list(calls_of({"id": "", "events": events, "time": time, "partial": partial}))[-1]


def answer(source, args, *earlier, **more):
    """The expression's value. None if it was not seen, and 'absent' for any other unknown."""
    value = condition(source).value(facts(args, *earlier, **more).facts)
    return value if not isinstance(value, Unknown) else None if value.unseen else "absent"
