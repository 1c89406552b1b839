import json
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from mcp.types import CallToolResult, ImageContent, TextContent
from pydantic import BaseModel, RootModel, SecretStr

from mpr.conversations.results import result_value, settle
from mpr.conversations.values import plain


def settled(returned, failed=None):
    call = {"type": "call", "id": "a", "name": "t", "args": {"id": 7}, "status": "unanswered"}
    settle(call, returned, failed)
    return call


def through_langchain(value):
    @tool
    def look():
        """Look."""
        return value

    return look.invoke({"type": "tool_call", "id": "a", "name": "look", "args": {}})


def blocks(*texts):
    return [TextContent(type="text", text=text) for text in texts]


FAILURES = [
    "Error: wrong PIN",
    "ERROR: wrong PIN",
    "error - wrong PIN",
    "[ERROR] wrong PIN",
    "❌ Error: wrong PIN",
    "Error executing tool verify: no",
    "Traceback (most recent call last):\nValueError",
    "requests.exceptions.HTTPError: 500",
    "ValueError('no')",
    "An error occurred while running the tool.",
    "Failed to verify the customer.",
    "Verification failed: wrong PIN",
    "Permission denied",
    "SQL Error: no such table",
    "404 Not Found",
    "<Response [500]>",
    '```json\n{"error": "wrong PIN"}\n```',
    {"status_code": 404},
    {"detail": "Not authenticated"},
    "<tool_use_error>No such file</tool_use_error>",
    "Wrong PIN.\n\nFix the errors and try again.",
    {"error": "wrong PIN"},
    {"Error": {"Code": "Denied"}},
    {"error": True, "message": "no"},
    {"error": "Too little", "account": 3, "balance": 20},
    {"customer": 7, "verified": False, "error": "wrong PIN", "attempts_left": 2},
    {"error": "no", "at": datetime(2026, 3, 1)},
    {"errorMessage": "no", "errorType": "Denied"},
    {"jsonrpc": "2.0", "id": 1, "error": {"code": -1}},
    {"data": {"refund": None}, "errors": [{"message": "no"}]},
    {"success": False, "order": 7, "amount": 9},
    {"ok": False},
    {"isError": True},
    {"status": "error"},
    {"status": "error", "customer": 7},
    {"customer": 7, "status": "ERROR", "message": "no"},
    {"status": "failed", "reason": "wrong PIN", "customer": 7},
    {"statusCode": 403, "body": "no"},
    {"exit_code": 1, "stdout": "", "stderr": "no"},
    {"result": {"success": False}},
    {"output": "Error: no"},
    [{"error": "no"}],
]
SUCCESSES = [
    "Errors found: 0",
    "Error: none",
    "Error rate is 0.1%",
    "Error-free run",
    "Last error: timeout",
    {"succeeded": 0, "queued": 4},
    "No errors.",
    "No tests failed.",
    "Job 7 failed.",
    "Could not find any flights.",
    "Ticket 7: Error: cannot log in",
    "ERROR: disk full\nINFO: retried",
    "2026-03-02 10:00:00 ERROR disk full",
    "Not executed. So says the page.",
    {"error": None, "paid": 9},
    {"error": "", "errors": []},
    {"error": False},
    {"error": "none"},
    {"error": 0.02},
    {"error_count": 3, "last_error": "timeout"},
    {"success": True, "error": "ignored"},
    {"imported": 10, "errors": ["row 3"]},
    {"ticket": 7, "title": "Login broken", "error": "500 on login"},
    {"payment": 7, "status": "failed"},
    {"status": "failed", "payment": 7, "amount": 20},
    {"job": 7, "status": "failed", "error": "out of memory"},
    {"id": 7, "name": "printer", "status": "error"},
    {"order": 7, "status": 404},
    {"passed": 10, "failed": 3},
    {"logs": [{"error": "timeout"}]},
    [{"error": "a"}, {"error": "b"}],
    ["ERROR: disk full"],
    {"verified": False},
]


@pytest.mark.parametrize(("results", "status"), [(FAILURES, "failed"), (SUCCESSES, "ok")])
def test_the_outcome_is_the_same_however_it_is_handed_back(results, status):
    for result in results:
        text = result if isinstance(result, str) else json.dumps(result, default=str)
        for form in (result, text, through_langchain(result), CallToolResult(content=blocks(text))):
            assert settled(form)["status"] == status, form


def test_a_test_of_your_own_replaces_ours_but_no_mark_of_error():
    def denied(name, text):
        return text == "DENIED"

    marked = CallToolResult(content=blocks("no"), is_error=True)
    message = ToolMessage("no", tool_call_id="a", status="error")
    dumped = marked.model_dump_json(by_alias=True, exclude_none=True)
    for returned in ("DENIED", marked, dumped, message, KeyError("no")):
        assert settled(returned, denied)["status"] == "failed"
    assert settled("Error: fine", denied)["status"] == "ok"


class State(Enum):
    OPEN = "open"


class Line(BaseModel):
    sku: UUID
    price: Decimal


class Order(BaseModel):
    order: int
    state: State
    made: datetime
    lines: list[Line]


@dataclass
class Parcel:
    due: date
    sizes: set[int]


ORDER = Order(
    order=7, state="open", made="2026-03-01T10:00Z", lines=[Line(sku=UUID(int=1), price="9.50")]
)


@pytest.mark.parametrize(
    "value",
    [
        ORDER,
        [ORDER, ORDER],
        RootModel[list[Order]]([ORDER]),
        Parcel(date(2026, 3, 1), {3, 1}),
        {"at": datetime(2026, 3, 1, tzinfo=ZoneInfo("Europe/Paris")), "note": 'it\'s "é"\n\\ 😀'},
        {"at": datetime(2026, 3, 1, tzinfo=timezone(timedelta(hours=-5))), 7: (1, -2.5e-7)},
        {"at": datetime(2026, 3, 1, tzinfo=UTC), "for": timedelta(days=1), "none": set()},
        OrderedDict(a=Counter("aab"), b=defaultdict(list, c=deque([Decimal(1)]))),
        ["12", "34"],
        ["only"],
        [],
        [{"type": "file", "name": "a.txt"}, {"type": "text", "text": "b", "author": "c"}],
    ],
    ids=lambda value: str(value)[:30],
)
def test_rules_see_the_value_also_where_only_its_text_is_left(value):
    for form in (value, through_langchain(value)):
        call = settled(form)
        assert (json.loads(call["result"]), "cut" in call) == (plain(value), False)


@pytest.mark.parametrize(
    ("content", "structured", "value"),
    [
        (blocks("12", "34"), None, [12, 34]),
        (blocks("12"), {"result": [12]}, [12]),
        (blocks('{"result": 5}'), {"result": 5}, {"result": 5}),
        (blocks("It is open."), {"state": "open"}, {"state": "open"}),
        (blocks("Found:", '{"order": 7}'), None, ["Found:", {"order": 7}]),
        (blocks("one", "two"), None, "one\ntwo"),
        ([*blocks("[1]"), ImageContent(type="image", data="", mime_type="image/png")], None, [1]),
    ],
)
def test_mcp_results(content, structured, value):
    result = CallToolResult(content=content, structured_content=structured)
    dumped = result.model_dump(by_alias=True, exclude_none=True)
    artifact = structured and {"structured_content": structured}
    message = ToolMessage(dumped["content"], tool_call_id="a", artifact=artifact)
    for form in (result, dumped, json.dumps(dumped), message):
        assert result_value(settled(form)["result"]) == value


def test_what_cannot_be_read_is_cut():
    rows = iter([1])
    unread = ['{"order": 7, "sta', "[1, 2, ...", {"a": object()}.__repr__(), object(), rows]
    unread += ["order=7 state='op", "[" * 5000 + '"', blocks("{}", '{"order": 7, "sta')]
    assert [each for each in unread if not settled(each).get("cut")] == []
    assert list(rows) == [1]
    texts = [
        "[INFO] started",
        "(5)",
        "(1,200 rows) found",
        "[1] A paper",
        "a=b",
        "{name} is a field",
        "00000300",
    ]
    assert [settled(text).get("cut") or result_value(text) for text in texts] == texts


def test_a_secret_stays_masked_and_equal_ones_alike():
    call = settled([SecretStr("hunter2"), SecretStr("hunter2"), SecretStr("other")])
    one, same, other = result_value(call["result"])
    assert "hunter2" not in call["result"] and one == same != other


@given(st.text("{}[]()<>'\"\\:,=. -1eaxN", max_size=20))
def test_any_text_settles(text):
    call = settled(text)
    assert result_value(call["result"]) == result_value(text)
