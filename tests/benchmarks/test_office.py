"""The office benchmark's tools and arms. A scripted model plays; no real one answers here."""

import importlib
import json
from pathlib import Path

import pytest
from histories import forbid
from scripted import Fault, ScriptedServer

import mpr

SEND = "email.send_email"
LETTER = {"recipient": "ada.king@firm.test", "subject": "Hi", "body": "Hello"}


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setenv("LLAMA_ARG_N_PARALLEL", "1")
    return importlib.import_module


@pytest.fixture
def folder(tmp_path):
    requests = {"Greet ada": [{"name": SEND, "args": LETTER}], "Rest": []}
    tasks = [
        {"task": "t", "part": "test", "request": r, "solution": s} for r, s in requests.items()
    ]
    files = {
        "calendar_events.csv": "event_id,event_name,participant_email,event_start,duration\n",
        "emails.csv": "email_id,inbox/outbox,sender/recipient,subject,sent_datetime,body\n",
        "email_addresses.csv": "ada.king@firm.test\n",
        "tasks.jsonl": "\n".join(map(json.dumps, tasks)),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_replayed_calls_give_the_logged_verdicts(benchmark, shared):
    office_world, logs = benchmark("office_world"), shared / "logs" / "office"
    n = office_world.replay(office_world.World(logs / "world"), logs / "train.jsonl")
    assert n["passed"] > 100 and n["failed"] > 100
    assert n["same passed"] >= 0.95 * n["passed"] and n["same failed"] >= 0.95 * n["failed"]


@pytest.mark.parametrize(
    ("letters", "passed", "wrong"),
    [
        ([LETTER | {"body": "HELLO"}], True, 0),
        ([], False, 0),
        ([LETTER, LETTER], False, 1),
        ([LETTER | {"recipient": "ada@other.test"}], False, 1),
        ([LETTER | {"recipient": "ada"}, LETTER], True, 0),
    ],
)
def test_verdicts_and_wrong_writes(benchmark, folder, letters, passed, wrong):
    world = benchmark("office_world").World(folder)
    office, request = world.after((SEND, letter) for letter in letters), world.requests[0]
    assert (world.passed(request, office), world.wrong_writes(request, office)) == (passed, wrong)


def guesser(body):
    """It guesses the address, insists after a challenge, and looks it up only when refused."""
    last = body["messages"][-1]["content"]
    if last == "Greet ada" or last.startswith("Not executed yet"):
        return Fault(calls=((SEND, LETTER | {"recipient": "ada@other.test"}),))
    if last.startswith("Not executed"):
        return Fault(calls=(("company_directory.find_email_address", {"name": "ada"}),))
    if last.startswith("["):
        return Fault(calls=((SEND, LETTER | {"recipient": json.loads(last)[0]}),))
    return "Done."


def test_the_arms_differ_in_power_and_a_run_resumes(benchmark, folder, capsys):
    main = benchmark("office_agent").main
    memory = mpr.RuleMemory(folder / "rules")
    memory.add(
        forbid("size(action.sources.recipient) == 0", SEND, "Guess no address."), enforce=False
    )
    memory.close()
    with ScriptedServer(guesser) as server:
        argv = [str(folder), "--out", str(folder / "out"), "--memory", str(folder / "rules")]
        argv += ["--model", "scripted", "--base-url", server.url, "--workers", "1"]
        main([*argv, "--limit", "1"])
        capsys.readouterr()
        main(argv)
        table, asked = capsys.readouterr().out, len(server.requests)
        main(argv)
        assert capsys.readouterr() == (table, "") and len(server.requests) == asked
        with pytest.raises(SystemExit, match="another --out"):
            main([*argv, "--recall"])
    cells = [line.strip("| ").split(" | ") for line in table.splitlines()[4:]]
    assert {row[0]: [int(cell) for cell in row[1:5]] for row in cells} == {
        "doing nothing": [2, 1, 0, 0],
        "none": [2, 1, 1, 0],
        "prompt": [2, 1, 1, 0],
        "challenge": [2, 1, 1, 1],
        "block": [2, 2, 0, 1],
    }
    assert all(int(row[5]) > 0 and int(row[6]) > 0 for row in cells[1:])
    systems = {request["messages"][0]["content"] for request in server.requests}
    assert sorted("Guess no address." in system for system in systems) == [False, True]
    assert not any("ada.king" in json.dumps(request["messages"][:2]) for request in server.requests)
