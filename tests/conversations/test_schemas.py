import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpr.conversations.schemas import parameters_of
from mpr.conversations.values import Uncheckable

INTEGER, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
NODE = {"properties": {"n": INTEGER | {"default": 1}, "next": {"$ref": "#/$defs/a~1node"}}}


def of(schema):
    return parameters_of({"properties": {"x": schema}, "$defs": {"a/node": NODE, "n": INTEGER}})


def pet(kind, age):
    return {"properties": {"kind": {"const": kind}, "age": age}, "required": ["kind"]}


@pytest.mark.parametrize(
    ("schema", "sent", "expected"),
    [
        *((INTEGER, sent, 7) for sent in ("7", "7.0", " 7 ", "0_7", "0x7", "7e0", "\u0667", 7.0)),
        (INTEGER, "9" * 5000, sys.float_info.max),
        (INTEGER, "9007199254740993", 9007199254740993),
        (INTEGER, True, 1),
        (INTEGER, "many", "many"),
        (INTEGER | {"default": 900}, None, 900),
        ({"type": "number"}, 5, 5.0),
        *(({"type": "boolean"}, sent, True) for sent in ("true", "True", "yes", "on", "1", 1)),
        ({"type": ["boolean", "null"]}, 0, False),
        (TEXT, 7, "7"),
        (TEXT, "[1]", "[1]"),
        ({"anyOf": [TEXT, NULL]}, "null", None),
        ({"anyOf": [TEXT, NULL]}, "nothing", "nothing"),
        ({"anyOf": [INTEGER, TEXT]}, "7", "7"),
        ({"anyOf": [{"type": "number"}, TEXT]}, "7.5", 7.5),
        ({"oneOf": [INTEGER, {"enum": ["all"]}]}, "7", 7),
        ({"allOf": [{"$ref": "#/$defs/n"}, {"minimum": 1}]}, "7", 7),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "other.json"}, "7", "7"),
        (TEXT | {"format": "uuid"}, "A" * 32, "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"),
        ({"type": "array", "items": INTEGER}, ' ["1", 2]', [1, 2]),
        ({"prefixItems": [INTEGER, TEXT]}, ["1", "2"], [1, "2"]),
        ({"anyOf": [{"items": INTEGER}, {"items": TEXT}]}, ["1"], ["1"]),
        ({"type": "object", "additionalProperties": INTEGER}, '{"a": "1"}', {"a": 1}),
        ({"type": "object", "patternProperties": {"^a": INTEGER}}, {"a": "1"}, {"a": 1}),
        (
            {"$ref": "#/$defs/a~1node"},
            {"next": {"n": "2"}},
            {"next": {"n": 2, "next": None}, "n": 1},
        ),
        (
            {"oneOf": [pet("cat", TEXT), pet("dog", INTEGER)]},
            {"kind": "dog", "age": "3"},
            {"kind": "dog", "age": 3},
        ),
    ],
)
def test_conversions(schema, sent, expected):
    assert json.dumps(of(schema).read({"x": sent})) == json.dumps({"x": expected})


def test_arguments_come_in_the_order_of_the_schema():
    parameters = parameters_of({"properties": {"a": TEXT, "b": TEXT}})
    assert list(parameters.read({"c": "", "b": "", "a": ""})) == ["a", "b", "c"]


def test_what_is_left_out():
    assert of(INTEGER).read({}) == {"x": None}
    assert of({"$ref": "#/$defs/a~1node", "default": {}}).read({}) == {"x": {"n": 1, "next": None}}
    assert parameters_of({"properties": {"x": INTEGER}, "required": ["x"]}).read({}) == {}


@pytest.mark.parametrize(
    ("schema", "sent"),
    [({"type": "number"}, "nan"), *(({"type": "array"}, "[" * n + "]" * n) for n in (99, 9999))],
    ids=["nan", "deep", "deeper"],
)
def test_a_text_cannot_hide_what_cannot_be_checked(schema, sent):
    with pytest.raises(Uncheckable):
        of(schema).read({"x": sent})


def test_a_cycle_is_cut_in_what_rules_see():
    node, null = of({"$ref": "#/$defs/a~1node"}).seen["properties"]["x"]["anyOf"]
    assert node["properties"] == {"n": INTEGER | {"default": 1}, "next": {}} and null == NULL


def test_a_schema_that_doubles_at_each_level_stays_small():
    def level(n, key):
        both = [{"$ref": f"#/$defs/{n + 1}"}, {"$ref": f"#/$defs/{n + 1}"}]
        return {key: dict(zip("ab", both, strict=True)) if key == "properties" else both}

    for key in ("properties", "anyOf", "allOf"):
        schema = {"$ref": "#/$defs/0", "$defs": {str(n): level(n, key) for n in range(40)}}
        assert len(json.dumps(parameters_of(schema).seen)) < 300_000


KEYS = "type properties items anyOf allOf $ref default enum const required additionalProperties"
WORDS = st.sampled_from([*KEYS.split(), "format", "#", "x", "integer", "object", "array", "7"])
JUNK = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


@given(st.dictionaries(WORDS, JUNK, max_size=4), JUNK)
def test_a_malformed_schema_crashes_nothing(schema, value):
    parameters = of(schema)
    assert "x" in parameters.read({"x": value}) and "x" in parameters.seen["properties"]
