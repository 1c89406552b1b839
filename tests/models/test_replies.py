import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage

from mpr.models.replies import call_as_text, incomplete, read_action, read_json
from mpr.syntax import Syntax, tool_action

GAME = Syntax(
    {
        "go": ["go to {place}"],
        "take": ["take {object} from {place}"],
        "put": ["move {object} to {place}", "put {object} in/on {place}"],
        "look": ["look"],
    }
)
FREE = Syntax({})
PIECES = ["Action:", "Thought:", "<think>", "</think>", "<action>", "```", "\n", " ", "{", "}"]
PIECES += ['"action"', '{"', ":", "go to ", "take ", " from ", "Observation:", "*", "\ud800", ". "]
noise = st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=20).map("".join)
objects = st.dictionaries(st.text(max_size=8), st.integers() | st.text(max_size=20), max_size=4)


def test_recorded_replies_read_as_stated(shared):
    cases = [json.loads(line) for line in (shared / "cases/replies.jsonl").read_text().splitlines()]
    assert cases
    for offered in (None, ["go to desk 1", "go to shelf 2", "look"]):
        read = [read_action(case["reply"], GAME, offered).action for case in cases]
        assert read == [case["action"] for case in cases]


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("Action: put the pen 1 in/on desk 1", "move pen 1 to desk 1"),
        ("Action: dance wildly.", "dance wildly"),
        ("Action 3: go to dsk 1", "go to dsk 1"),
        ("Action:\n```text\nlook\n```", "look"),
        ("Thought: It is near. Action: look", "look"),
        ("Observation: A room.\nThought: hm\nAction: look", "look"),
        ("Thought:\ngo to desk 1 or not?\nAction: look", "look"),
        ("1. go to desk 1\n2. look", "go to desk 1"),
        ("Action: go to Room B", "go to Room B"),
        ("Action:\nThought: unsure", None),
        ("I might go to desk 1.", None),
        ("Go to desk 1 first, since the pen may be there. Then I will look.", None),
    ],
)
def test_commands(reply, action):
    assert read_action(reply, GAME).action == action


def test_the_offer_settles_spelling_but_never_meaning():
    offered = ["go to The Hague", "go to desk 1"]
    assert read_action("Action: GO TO THE HAGUE.", GAME, offered).action == "go to The Hague"
    assert read_action("Action: go to desk 11", GAME, offered).action == "go to desk 11"
    assert read_action("I pick:\n> Left.", FREE, ["left", "right"]).action == "left"


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("The Hague, NL.", "The Hague, NL."),
        ("Thought: easy\nAction: It's -3.5!", "It's -3.5!"),
        ("-3", "-3"),
        ("```python\ndef f():\n    return 1\n```", "def f():\n    return 1"),
        ('Action: send {\n "to": "Al",\n "cc": []\n}\nDone.', 'send {"cc": [], "to": "Al"}'),
        ('Action: send\nAction Input: {"to": "Al"}', 'send {"to": "Al"}'),
        ('Action: send {"text": "Hi. Action: none"}', 'send {"text": "Hi. Action: none"}'),
        ('send {"text": "Hi. Action: none"}', 'send {"text": "Hi. Action: none"}'),
        ('{"action": "send", "args": {"to": "Al"}}', 'send {"to": "Al"}'),
        ('{"total": 3}', '{"total": 3}'),
        ("Thought: still thinking", None),
    ],
)
def test_free_form_keeps_case_and_punctuation(reply, action):
    assert read_action(reply, FREE).action == action


@pytest.mark.parametrize("action", ["find[the red hat]", 'say "I am a cat"', "say Yes, it is 3.5"])
def test_free_text_in_a_template_is_left_alone(action):
    syntax = Syntax({"find": ["find[{words}]"], "say": ["say {words}"]})
    assert read_action(f"Action: {action}", syntax).action == action


def test_the_thought_is_kept():
    assert read_action("**Thought:** Near.\nAction: look", GAME).thought == "Near."
    assert read_action("<think>Far.</think>look", GAME).thought == "Far."


@pytest.mark.parametrize(
    ("reply", "found"),
    [
        ('<think>{"a": 0}</think>Use {this}:\n```json\n{"a": "}"}\n```', {"a": "}"}),
        ('{"a": "<think>"}', {"a": "<think>"}),
        ('Like {"a": ...}. So: {"a": 1}', {"a": 1}),
        ('{"edits": [{"op": "add"}, {"op": ', None),
        ('<think>{"a": 0}', None),
        ("nothing", None),
    ],
)
def test_json(reply, found):
    assert read_json(reply) == found


@given(objects, st.sampled_from(["{}", "Sure:\n```json\n{}\n```\nOK", "<think>x</think>{}"]))
def test_any_object_survives_its_wrapping(value, wrapping):
    assert read_json(wrapping.format(json.dumps(value))) == value


@given(objects)
def test_any_tool_call_survives(args):
    reply = f"Thought: go\nAction: tool {json.dumps(args, indent=1)}"
    assert read_action(reply, FREE).action == tool_action("tool", args)


@given(noise, st.sampled_from([GAME, FREE]))
def test_noise_gives_an_action_or_none(reply, syntax):
    action = read_action(reply, syntax).action
    assert action is None or action.strip()
    assert isinstance(read_json(reply), dict | None)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("piece", [*PIECES, '{"a":', "take a from ", "look\n", "{ ", "{}"])
def test_the_longest_repetitive_reply_is_read_without_stalling(piece):
    reply = piece * (200_000 // len(piece))
    assert read_json(reply) in (None, {})
    for syntax in (GAME, FREE):
        assert len(read_action(reply, syntax).thought) <= len(reply)


@pytest.mark.parametrize(
    ("metadata", "why"),
    [
        ({}, None),
        ({"finish_reason": None, "status": 200}, None),
        ({"finish_reason": "stopstop"}, None),
        ({"finish_reason": "stop", "stop_reason": "\nObservation"}, None),
        ({"finish_reason": "tool_calls", "stop_reason": 128008}, None),
        ({"finish_reason": "STOP", "prompt_feedback": {"block_reason": 0}}, None),
        ({"stop_reason": "end_turn"}, None),
        ({"stopReason": "tool_use"}, None),
        ({"status": "completed"}, None),
        ({"finish_reason": "length"}, "cut short"),
        ({"stop_reason": "model_context_window_exceeded"}, "cut short"),
        ({"done_reason": "length"}, "cut short"),
        ({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, "cut"),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "filtered"),
        ({"stop_reason": "refusal"}, "filtered"),
        ({"stopReason": "guardrail_intervened"}, "filtered"),
        ({"finish_reason": "SPII"}, "filtered"),
        ({"prompt_feedback": {"block_reason": "OTHER"}}, "filtered"),
        ({"finish_reason": "error"}, "gave up"),
        ({"finish_reason": "MALFORMED_FUNCTION_CALL"}, "gave up"),
        ({"finish_reason": "something_new"}, "something_new"),
        ({"status": "failed"}, "gave up"),
    ],
)
def test_only_an_ordinary_ending_makes_a_whole_reply(metadata, why):
    found = incomplete(AIMessage("Never refund", response_metadata=metadata))
    assert found is None if why is None else why in found


def test_a_refusal_field_is_no_answer():
    assert "filtered" in incomplete(AIMessage("", additional_kwargs={"refusal": "I cannot."}))


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "refund", "arguments": {"order": 7}}',
        "I will do that.\n```json\n{'arguments': {'order': 7}, 'name': 'refund'}\n```",
        '<tool_call>\n{"name": "refund", "argu',
        '{"name": "refund"}',
        '{"refund": {"order": 7}}',
        'refund(order=7, reason="late")',
        "[refund(7)]",
        'Action: refund {"order": 7}',
        "Action: refund\nAction Input: 7",
        '<refund order="7"/>',
    ],
)
def test_a_call_that_is_written_out_is_noticed(text):
    assert call_as_text(text, ["look_up", "refund"])
    assert not call_as_text(text, [])


@pytest.mark.parametrize(
    "text",
    [
        "Your refund (60 euros) is on its way.",
        "refund (60 euros): done",
        "I called refund(order=7), and it worked.",
        '{"name": "Ada", "arguments": 3}',
        '{"action": "refund", "status": "done"}',
        "<think>\nrefund(order=7)\n</think>\nIt is refunded.",
    ],
)
def test_an_answer_that_mentions_a_tool_is_an_answer(text):
    assert not call_as_text(text, ["look_up", "refund"])
