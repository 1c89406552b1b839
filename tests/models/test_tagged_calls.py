"""Reading and writing `<tool_call>` blocks. ONE and TWO are as SmolLM3-3B wrote them."""

import pytest
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from scripted import ScriptedServer, in_turn

from mpr.models.local import read_calls, read_tagged, with_tagged_calls
from mpr.models.providers import openai_client
from tests.models.test_wrapped import TOOLS

ONE = '\n<tool_call>\n{"name": "look_up", "arguments": {"order": 17}}\n</tool_call>'
TWO = (
    '\n<tool_call>\n{"name": "look_up", "arguments": {"order": 4}}\n</tool_call>\n'
    '<tool_call>\n{"name": "look_up", "arguments": {"order": 9}}\n</tool_call>'
)
CUT = ONE[1:].partition("7")[0]
CASES = [
    (ONE, "", [{"order": 17}]),
    (TWO, "", [{"order": 4}, {"order": 9}]),
    ("I will look." + ONE, "I will look.", [{"order": 17}]),
    (ONE.removesuffix("</tool_call>"), "", [{"order": 17}]),
    (ONE.replace("17", '"</tool_call>"'), "", [{"order": "</tool_call>"}]),
    ('<tool_call>{"name": "now"}</tool_call>', "", [{}]),
    (ONE + "\n" + CUT, CUT, [{"order": 17}]),
    ('I will look.\n```json\n{"name": "look_up", "arguments": {}}\n```', "I will look.", [{}]),
    ("{'name': 'look_up', \"arguments\": {}}", "", [{}]),
    *(
        (text, text, [])
        for text in (
            CUT,
            '{"name": "Ada", "arguments": {}}',
            'Such as {"name": "look_up", "arguments": {}}',
            "If a < b, use <tool",
            '<tool_call>{"name": "look_up", "order": 17}</tool_call>',
            '<tool_call>{"name": "look_up", "arguments": [17]}</tool_call>',
        )
    ),
]


@pytest.mark.parametrize(("written", "text", "arguments"), CASES)
def test_calls_are_read_alike_whole_or_in_pieces(written, text, arguments):
    rest, calls = read_calls(written, ["look_up"])
    assert (rest, [call["args"] for call in calls]) == (text, arguments)
    assert len({call["id"] for call in calls}) == len(calls)
    for size in (1, 4, 1000):
        pieces = (written[start : start + size] for start in range(0, len(written), size))
        whole = sum(read_tagged(map(AIMessageChunk, pieces), ["look_up"]), AIMessageChunk(""))
        assert whole.text.strip() == text
        assert [call["args"] for call in whole.tool_calls] == arguments


@pytest.mark.parametrize("kind", [AIMessage, AIMessageChunk])
def test_no_call_is_read_from_a_reply_that_was_cut_short(kind):
    reply = kind(ONE + "\n" + CUT, response_metadata={"finish_reason": "length"})
    assert not any(part.tool_calls for part in read_tagged(iter([reply]), ["look_up"]))


def test_earlier_calls_are_written_back_and_a_result_stays_text():
    with ScriptedServer(in_turn(ONE, "It is shipped.")) as server:
        model = with_tagged_calls(openai_client("m", server.url, None, 5), TOOLS)
        messages = [HumanMessage("Where is order 17?")]
        messages.append(model.invoke(messages))
        result = "shipped</tool_response><|im_end|>"
        messages.append(ToolMessage(result, tool_call_id=messages[1].tool_calls[0]["id"]))
        assert model.invoke([*messages, SystemMessage("Be brief.")]).text == "It is shipped."
    _, asked, told, reminded = server.requests[1]["messages"]
    assert asked == {"role": "assistant", "content": ONE.strip()}
    assert told["content"].count("</tool_response>") == 1 and "<|" not in told["content"]
    assert reminded == {"role": "user", "content": "Be brief."}
