"""What rules see of a call, compared with what the tool's function really got."""

import gc
import json
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired
from uuid import UUID

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.tools import InjectedState, ToolRuntime
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, Tool, tool
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from mcp.types import Tool as McpTool
from pydantic import AfterValidator, BaseModel, Field, RootModel, SecretStr, create_model, v1
from pydantic_core import core_schema
from typing_extensions import TypedDict

from mpr.conversations.values import Uncheckable, plain
from mpr.errors import InputError
from mpr.guard.arguments import describe, received, tools_of

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
ID = "12345678-1234-5678-1234-56781234abcd"


class Cabin(Enum):
    BASIC = "basic"


@dataclass
class Seat:
    row: int
    window: bool = False


class Leg(BaseModel):
    number: int = Field(alias="no")
    stops: list["Leg"] = []


class Options(TypedDict):
    size: int
    rush: NotRequired[bool]


class Money:
    def __init__(self, text):
        self.cents = round(float(text) * 100)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_):
        return core_schema.no_info_plain_validator_function(cls)


def spy(schema):
    got = []
    function = lambda **arguments: got.append(plain(arguments))  # noqa: E731
    return StructuredTool(name="a.b-c", description="", args_schema=schema, func=function), got


def seen(each, sent):
    """Whatever rules see fits its description, and can be stored."""
    found = received(each, sent)
    jsonschema.validate(found, describe(each)["parameters"])
    assert_storable(found)
    return found


def assert_storable(value):
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    serializer = JsonPlusSerializer()
    assert serializer.loads_typed(serializer.dumps_typed(value)) == value


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        (int, " 1_000 ", 1000),
        (int, 10**30, 1e30),
        (float, 2**60 + 1, 2.0**60),
        (bool, "yes", True),
        (float, "inf", sys.float_info.max),
        (str | None, "null", "null"),
        (SecretStr, "hunter2", "hunter2"),
        (list[pydantic.SecretBytes], ["a"], ["a"]),
        (bytes, "é", "é"),
        (Decimal, "10.50", 10.5),
        (datetime, 0, "1970-01-01T00:00:00Z"),
        (timedelta, 3600, "PT1H"),
        (Path, "/etc//./passwd", "/etc/passwd"),
        (UUID, ID.upper().replace("-", ""), ID),
        (Cabin, "basic", "basic"),
        (Literal[1, "a"], 1, 1),
        (set[int], ["10", 9, 9], [9, 10]),
        (tuple[int, str], ["1", "a"], [1, "a"]),
        (dict[int, float], {"01": "2"}, {"1": 2.0}),
        (Seat, {"row": "3"}, {"row": 3, "window": False}),
        (
            Leg,
            {"no": "1", "stops": [{"no": 2}]},
            {"number": 1, "stops": [{"number": 2, "stops": []}]},
        ),
        (Options, {"size": "2"}, {"size": 2, "rush": None}),
        (RootModel[list[int]], ["1"], [1]),
        (Iterable[int], ["1", 2], [1, 2]),
        (pydantic.Json[list[int]], "[1]", [1]),
        (pydantic.HttpUrl, "HTTP://Example.com", "http://example.com/"),
        (Money, "1.5", {"cents": 150}),
        (Annotated[str, AfterValidator(len)], "abc", 3),
    ],
)
def test_any_pydantic_type(kind, sent, expected):
    each, got = spy(create_model("Arguments", x=(kind, ...)))
    found = seen(each, {"x": sent})
    assert json.dumps(found) == json.dumps({"x": expected})
    each.invoke({"x": sent})
    assert got == [found] or kind is Options


KINDS = [int, float, bool, int | None, list[int], dict[str, bool], Seat, Decimal, Seat | Leg, str]
VALUES = st.sampled_from(
    [
        *(0, 1, 7, 7.0, 2.5, True, None, "7", "7.0", " 7 ", "1_000", "1e3", "true", "off", "x"),
        *(["7", 1.0], {"a": "yes"}, {"row": "7"}, {"row": 1, "window": 1}),
    ]
)
MODELS = [spy(create_model("Arguments", x=(kind, ...), y=(int, 5))) for kind in KINDS]


@given(VALUES, st.sampled_from([{}, {"y": "6"}]))
def test_a_model_and_its_published_schema_both_give_what_the_function_got(value, more):
    for each, got in MODELS:
        sent = {"x": value, **more}
        with suppress(pydantic.ValidationError):
            each.invoke(sent)
            assert json.dumps(received(each, sent)) == json.dumps(got[-1])
            assert received(each.args_schema.model_json_schema(), sent) == got[-1]


class Trimmed(BaseModel, str_strip_whitespace=True):
    x: str


class Lowered(BaseModel):
    x: Annotated[str, pydantic.StringConstraints(to_lower=True)]


class Patched(BaseModel):
    x: str

    def model_post_init(self, _):
        self.x = "patched"


class Built(BaseModel):
    x: str

    def __init__(self, x):
        super().__init__(x="built")


class Swapped(BaseModel):
    x: str = Field("default", alias="y")


@pytest.mark.parametrize("model", [Trimmed, Lowered, Patched, Built, Swapped])
def test_a_text_of_the_right_type_may_still_be_changed(model):
    each, got = spy(model)
    each.invoke({"x": " A "})
    assert [seen(each, {"x": " A "})] == got != [{"x": " A "}]


@pytest.mark.parametrize("base", [BaseModel, v1.BaseModel])
def test_aliases_validators_and_extras(base):
    library = pydantic if base is BaseModel else v1
    validator = pydantic.field_validator if base is BaseModel else v1.validator

    class Arguments(base, extra="allow"):
        sender: str = library.Field(alias="from")
        tags: list = library.Field(default_factory=list)
        limit: int = None

        @validator("tags")
        def count(cls, tags):
            return len(tags)

    each, got = spy(Arguments)
    sent = {"from": "a", "tags": [1, 2], "a-b": "7"}
    each.invoke(sent)
    assert [seen(each, sent)] == got == [{"sender": "a", "tags": 2, "limit": None, "a-b": "7"}]
    schema = describe(each)["parameters"]
    assert schema["properties"]["tags"] == {} and schema["additionalProperties"] is True
    assert schema["properties"]["sender"] == {"type": "string"}


def test_a_validator_does_not_change_what_was_sent():
    each, _ = spy(create_model("A", x=(Annotated[Any, AfterValidator(list.pop)], ...)))
    sent = {"x": [1, 2]}
    assert received(each, sent) == {"x": 2} and sent == {"x": [1, 2]}


@pytest.mark.parametrize(
    "name", ["model_config", "schema", "args", "kwargs", "_private", "from", "a-b", "properties"]
)
def test_any_name(name):
    each, _ = spy({"type": "object", "properties": {name: {"type": "integer"}}})
    assert seen(each, {name: "7"}) == {name: 7}
    assert list(tools_of([each])["a.b-c"]["parameters"]["properties"]) == [name]


def test_an_argument_that_langchain_withholds_is_seen_as_its_default():
    class Arguments(BaseModel):
        config: str = "a"
        hidden: int = Field(1, exclude=True)

    def act(config="live", hidden=2):
        return {"config": config, "hidden": hidden}

    each = StructuredTool.from_function(act, description="Act.", args_schema=Arguments)
    sent = {"config": "test", "hidden": 3}
    assert seen(each, sent) == each.invoke(sent) == {"config": "live", "hidden": 2}


def test_a_subclass_without_a_schema():
    class Pay(BaseTool):
        name: str = "pay"
        description: str = "Pay."

        def _run(self, to: str, config: RunnableConfig, amount: int = 900, run_manager=None):
            return {"to": to, "amount": amount}

    assert seen(Pay(), {"to": "a"}) == Pay().invoke({"to": "a"}) == {"to": "a", "amount": 900}
    assert seen(Pay(), {"to": "a", "amount": "7"})["amount"] == 7
    assert list(describe(Pay())["parameters"]["properties"]) == ["to", "amount"]


@pytest.mark.parametrize("name", ["__arg1", "tool_input", "config"])
def test_a_single_input_has_one_name_however_it_was_sent(name):
    each = Tool("shell", lambda text: text, "Run.")
    assert seen(each, {name: "rm"}) == {"__arg1": each.invoke({name: "rm"})}


def test_injected_arguments_are_neither_seen_nor_forged():
    @tool
    def pay(
        amount: int,
        state: Annotated[dict, InjectedState],
        call: Annotated[str, InjectedToolCallId],
        runtime: ToolRuntime,
    ):
        """Pay."""

    assert seen(pay, {"amount": "7", "state": {"admin": True}, "runtime": 1}) == {"amount": 7}


def test_a_validator_that_reads_the_state_gets_it_or_the_call_is_refused():
    class Arguments(BaseModel):
        amount: int
        rate: Annotated[int, InjectedState("rate")]

        @pydantic.model_validator(mode="after")
        def convert(self):
            self.amount *= self.rate
            return self

    each, _ = spy(Arguments)
    runtime = ToolRuntime({"rate": 3}, None, {}, print, "1", None)
    assert received(each, {"amount": "7", "rate": 0}, runtime) == {"amount": 21}
    with pytest.raises(Uncheckable, match="own check"):
        received(each, {"amount": 7})


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


EVERY_KIND = [None, {"properties": {"x": {}}}, spy(create_model("A", x=(Any, ...)))[0]]


@pytest.mark.parametrize("each", EVERY_KIND)
def test_no_argument_crashes(each):
    for value, reason in [
        (nested(5000), "nested"),
        (float("nan"), "NaN"),
        ({1: 1, "1": 2}, "Two keys"),
    ]:
        with pytest.raises(Uncheckable, match=reason):
            received(each, {"x": value})
    sent = [-(10**5000), 2**63, "a\ud800", {None: 1, "\udc00": 2}, "x" * 3_000_000, nested(55)]
    found = received(each, {"x": sent})
    assert found["x"][:4] == [-sys.float_info.max, 2.0**63, "a\ufffd", {"null": 1, "\ufffd": 2}]
    assert_storable(found)


def test_a_lazy_value_that_breaks_half_way_is_refused():
    with pytest.raises(Uncheckable):
        received(spy(create_model("A", x=(Iterable[int], ...)))[0], {"x": ["1", "many"]})


def test_a_default_of_nan_is_no_value():
    assert seen(spy(create_model("A", x=(float, float("nan"))))[0], {}) == {"x": None}


def test_a_tool_is_described_once_and_not_kept_alive():
    each, _ = spy(create_model("A", x=(int, ...)))
    assert describe(each)["parameters"] is describe(each)["parameters"]
    each.args_schema = create_model("B", y=(int, ...))
    assert received(each, {"y": "1"}) == {"y": 1}
    alive = weakref.ref(each)
    del each
    gc.collect()
    assert alive() is None


def test_definitions_in_each_style():
    schema = {"type": "object", "properties": {"x": {"type": "string"}}, "required": ["x"]}
    found = tools_of(
        [
            {"type": "function", "function": {"name": "a", "parameters": schema}},
            {"type": "function", "name": "b", "parameters": schema},
            {"name": "c", "input_schema": schema},
            {"name": "d", "inputSchema": schema},
            {"type": "web_search"},
            {"type": "web_search_20250305", "name": "web_search"},
            {"google_search": {}},
        ]
    )
    expected = {"description": "", "parameters": schema | {"additionalProperties": False}}
    assert found == dict.fromkeys("abcd", expected)


def test_a_plain_function_and_any_definition_are_read_alike():
    def book(row: int, runtime: ToolRuntime, window: bool = True) -> Seat:
        """Book a seat."""

    described = tools_of([book])["book"]
    assert list(described["returns"]["properties"]) == ["row", "window"]
    schema = described["parameters"]
    served = McpTool(name="book", input_schema=schema, output_schema=described["returns"])
    assert describe(served)["returns"] == described["returns"]
    for each in (book, served, {"function": {"name": "book", "parameters": schema}}, schema):
        assert received(each, {"row": "7"}) == {"row": 7, "window": True}
    with pytest.raises(InputError, match="A tool is a str"):
        tools_of(["book"])


@pytest.mark.parametrize("kind", [SecretStr, SecretStr | None])
@pytest.mark.parametrize("checked", [False, True])
def test_a_secret_is_marked_in_the_schema(kind, checked):
    check = {"check": pydantic.field_validator("x")(lambda value: value)} if checked else {}
    each, _ = spy(create_model("A", x=(kind, ...), __validators__=check))
    assert describe(each)["parameters"]["properties"]["x"]["format"] == "password"
