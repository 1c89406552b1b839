import json
import time

import pytest
from pydantic import SecretStr

from mpr.conversations.redaction import MASK, MAX_KEPT, Redactor
from mpr.guard.arguments import tools_of

MASKING = Redactor(key=b"one key")


def call(result=None, **args):
    return {"type": "call", "id": "1", "name": "t", "args": args, "status": "ok", "result": result}


def said(text):
    return {"type": "said", "by": "user", "text": text}


def masked(*events, redactor=MASKING, **fields):
    return redactor.conversation({"id": "c", "events": list(events), **fields})


# Put together here, so that no scanner takes this file for a leak.
@pytest.mark.parametrize(
    ("before", "secret", "after"),
    [
        ("Key ", "sk-" + "proj-" + "A1b2C3d4" * 6, "."),
        ("é ", "sk-" + "ant-api03-" + "x_Y9" * 20, " é"),
        ("(", "AKIA" + "ABCDEFGH" * 2, ")"),
        ("\n", "ghp_" + "a1" * 18, ""),
        ("", "xoxb-" + "1234-5678-AbCdEf", ""),
        ("", "eyJhbGciOiJIUzI1NiJ9" + ".eyJzdWIiOiIxIn0.c2lnbmF0dXJl", " ok"),
        ("", "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIB\n-----END RSA PRIVATE KEY-----", "\nBye"),
        ("postgresql://me:", "swordfish", "@db/shop"),
        ("Authorization: Bearer ", "abcdefghijklmnop1", ""),
        ("My password is ", "hunter2", ", thanks"),
        ("{'dbPassword': '", "open sesame", "'}"),
        ("Card ", "4111 1111 1111 1111", " 12/29"),
        ("Amex ", "378282246310005", "."),
    ],
)
def test_a_secret_is_masked_in_a_message_an_argument_and_a_result(before, secret, after):
    text = before + secret + after
    for event in (said(text), call(note=[text]), call(text), call(json.dumps({"note": text}))):
        found = json.dumps(masked(event), ensure_ascii=False)
        assert len(set(MASK.findall(found))) == 1
        assert secret[-6:] not in found
    assert MASK.sub("#", masked(said(text))["events"][0]["text"]) == f"{before}#{after}"


def test_ordinary_values_are_left_as_they_are():
    result = '{"order":"#W2378156", "at": 1767225600000, "ratio": 0.4111111111111111, "ok": true}'
    ordinary = call(result, max_tokens=4096, has_password=True, shipping="task-" + "ab" * 20)
    events = [said("The token is expired. Password: required. Order 4111111111111112."), ordinary]
    assert masked(*events)["events"] == events


def test_equal_values_get_equal_masks_wherever_they_appear_but_only_under_one_key():
    events = said("It is Zebra, PIN 8642"), call('{"echo": 8642}', newPassword="Zebra", pin=8642)
    first, second = masked(*events, comment="Zebra!")["events"]
    word, number = second["args"].values()
    assert word != number and MASK.fullmatch(word) and MASK.fullmatch(number)
    assert first["text"] == f"It is {word}, PIN {number}"
    assert json.loads(second["result"]) == {"echo": number}
    assert word not in str(masked(*events, redactor=Redactor(key=b"another")))
    assert masked(first, second)["events"] == [first, second]
    assert MASKING.comment("Why say 'Zebra'?", masked(*events)) == f"Why say '{word}'?"


def test_an_argument_that_is_declared_secret_is_masked_whatever_its_name():
    def unlock(door: str, word: SecretStr | None = None) -> str:
        """Open a door."""

    found = masked(call("Said mellon.", door="west", word="mellon"), tools=tools_of([unlock]))
    assert "mellon" not in str(found) and "west" in str(found)


def test_what_is_cut_or_hidden_by_the_hook_is_marked():
    long = "x" * (MAX_KEPT + 1)
    message, cut, whole = masked(said(long), call(long, a=long, b=1), call(long[1:]))["events"]
    assert (message["cut"], cut["cut"], cut["cut_args"], "cut" in whole) == (
        True,
        True,
        ["a"],
        False,
    )
    hook = Redactor(lambda text: text.replace("pat", "someone"), key=b"key")
    assert masked(call(to="pat", pin=1234), redactor=hook)["events"][0]["cut_args"] == ["to"]


@pytest.mark.parametrize("piece", ["sk-", "eyJ", "4", "password=1", "://a:", "\ud800"])
def test_hostile_text_takes_linear_time(piece):
    began = time.process_time()
    masked(said(piece * (100_000 // len(piece))))
    assert time.process_time() - began < 3
