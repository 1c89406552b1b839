"""What a model server's faults, the caps and oversized input do to a whole run."""

import json
from itertools import count

import pytest
from faulty import VAULT, learned, played, served, teacher
from forked import Command
from scripted import OVERFLOW, Fault, ScriptedServer

from mpr.runs.folder import Run

KEY = "hunter2-hunter2-hunter2"
MEMORY_CAP = {"RLIMIT_DATA": 2 * 1024**3}


def train(folder, server, *more, retries=4, **options):
    table = f'api_key_env = "TEST_KEY"\nretries = {retries}\ninput_price = 1\noutput_price = 1\n'
    roles = ("actor", "reflector", "distiller")
    (folder / "mpr.toml").write_text("".join(f"[{role}]\n{table}" for role in roles))
    flags = [*VAULT, *served(server), "--tasks=6", "--rounds=1", "--memory=memory", "--out=run"]
    return Command(folder, "train", *flags, *more, env={"TEST_KEY": KEY}, **options)


def lessons(folder):
    """What a run taught, whatever its calls cost."""
    outcomes = {id: (e["outcome"], len(e["steps"])) for id, e in played(folder / "run").items()}
    return outcomes, learned(folder / "memory")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    with ScriptedServer(teacher) as server:
        summary = train(folder, server).summary()
    assert 0 < summary["won"] < summary["tasks"] and summary["rules"]
    return lessons(folder)


def test_passing_faults_leave_no_mark(tmp_path, undisturbed):
    passing = [Fault(429, retry_after="0.1"), Fault(500), Fault(kind="hang"), Fault(kind="cut")]
    faults = dict(zip(range(1, 99, 4), [*passing, Fault(text="")], strict=False))
    calls = count()
    with ScriptedServer(lambda b: faults.pop(next(calls), Fault(reasoning=teacher(b)))) as server:
        assert train(tmp_path, server, "--timeout=1.5").summary()["errors"] == 0
    assert not faults and lessons(tmp_path) == undisturbed


@pytest.mark.parametrize(
    ("fault", "cause", "episodes"),
    [
        (Fault(401, f"bad key {KEY}"), "refused the key", 1),
        (OVERFLOW, "Even one step does not fit", 1),
        (Fault(500, KEY), "answered 500", 5),
        (Fault(kind="endless"), "over the limit", 5),
    ],
)
def test_a_lasting_fault_stops_early_and_teaches_nothing(
    tmp_path, undisturbed, fault, cause, episodes
):
    with ScriptedServer(lambda _: fault) as server:
        command = train(tmp_path, server, retries=0, limits=MEMORY_CAP)
        summary = command.summary(code=1)
        assert cause in command.err and cause in summary["stop"]
        assert (summary["episodes"], summary["errors"], summary["rules"]) == (0, episodes, 0)
        assert learned(tmp_path / "memory") == {}
        assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
        assert not any(KEY.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())
        server.reply = teacher
        assert train(tmp_path, server).summary()["errors"] == 0
    assert lessons(tmp_path) == undisturbed


def test_a_fault_of_the_distiller_is_no_loss(tmp_path):
    def reply(body):
        return Fault(401) if "You maintain" in body["messages"][0]["content"] else teacher(body)

    with ScriptedServer(reply) as server:
        summary = train(tmp_path, server).summary(code=1)
    assert (summary["errors"], summary["rules"]) == (1, 0) and summary["episodes"] == summary["won"]


def test_an_overflow_shortens_the_history_and_goes_on(tmp_path):
    rooms = count()

    def reply(body):
        return (
            OVERFLOW if len(body["messages"]) > 8 else f"Action: enter room {next(rooms) % 3 + 1}"
        )

    with ScriptedServer(reply) as server:
        flags = [*VAULT, *served(server), "--no-memory", "--tasks=1"]
        summary = Command(tmp_path, "eval", *flags).summary()
    assert (summary["steps"], summary["errors"]) == (6, 0)
    last = json.dumps(server.requests[-1])
    assert "steps are left out" in last and "Fetch the" in last


@pytest.mark.parametrize(("flag", "cap"), [("--max-tokens", 2500), ("--max-cost", 0.0025)])
def test_a_cap_stops_cleanly_and_a_higher_one_goes_on(tmp_path, undisturbed, flag, cap):
    with ScriptedServer(teacher) as server:
        assert f"Raise {flag}" in train(tmp_path, server, flag, cap).summary(code=1)["stop"]
        asked, finished = len(server.requests), played(tmp_path / "run")
        train(tmp_path, server, flag, cap).summary(code=1)
        assert finished and len(server.requests) == asked
        assert train(tmp_path, server, flag, cap * 100).summary()["errors"] == 0
    assert lessons(tmp_path) == undisturbed


def pack_with(when):
    return json.dumps({"format": 1, "rules": [{"text": "No.", "effect": "forbid", "when": when}]})


ALIASES = "a: &a [x]\n" + "".join(
    f"{c}: &{c} [{f'*{chr(ord(c) - 1)},' * 9}]\n" for c in "bcdefghijk"
)
IMPORT = ["rules", "import", "--memory=memory"]
PLAY = ["eval", "--no-memory", "--model=lexical", "--env"]
OVERSIZED = {
    "nesting": (IMPORT, "a.yaml", pack_with("(" * 400 + "true" + ")" * 400), "nests over"),
    "loops": (IMPORT, "a.yaml", pack_with("words.all(w, " * 9 + "true" + ")" * 9), "nests over"),
    "operators": (IMPORT, "a.yaml", pack_with("!" * 900 + "true"), "operators"),
    "aliases": (IMPORT, "a.yaml", ALIASES, "line"),
    "deep pack": (IMPORT, "a.yaml", "[" * 100_000, "line"),
    "huge pack": (IMPORT, "a.yaml", None, "over the limit"),
    "huge task file": (PLAY, "a.jsonl", None, "over the limit"),
    "deep task file": (PLAY, "a.jsonl", '{"a":' * 100_000, "line 1"),
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path, case):
    flags, name, text, cause = OVERSIZED[case]
    with (tmp_path / name).open("w") as file:
        file.write(text) if text else file.truncate(8 * 1024**3)  # Sparse, so it takes no room.
    command = Command(tmp_path, *flags, name, limits=MEMORY_CAP | {"RLIMIT_CPU": 10}).wait()
    (tmp_path / name).unlink()
    assert command.code == 2 and cause in command.err, command.err
    assert [each.name for each in tmp_path.iterdir()] == [".commands"]


def test_a_reply_cache_makes_a_second_run_free(tmp_path):
    flags = [*VAULT, "--tasks=3", "--rounds=2", "--reply-cache", tmp_path / "replies"]
    with ScriptedServer(teacher) as server:
        for name in "ab":
            server.requests.clear()
            places = ["--memory", f"{name}/memory", "--out", f"{name}/run"]
            summary = Command(tmp_path, "train", *flags, *served(server), *places).summary()
            assert bool(server.requests) == bool(summary["model_calls"]) == (name == "a")
    assert Run(tmp_path / "a/run").rules() and lessons(tmp_path / "a") == lessons(tmp_path / "b")
