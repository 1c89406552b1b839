"""Crashes, signals and full disks, against real `mpr` processes. The model is scripted."""

import os
import signal
import time
from collections import Counter
from random import Random

import psutil
import pytest
from faulty import VAULT, learned, lines, played, served, teacher
from forked import Command, wait_for
from scripted import Fault, ScriptedServer

from mpr.runs.folder import Run

PRACTICE = ["--env", "practice", "--no-memory", "--tasks", 2, "--max-steps", 4, "--json"]
POST = ["eval", "--env", "faulty:Post", "--model", "lexical", "--no-memory", "--out=run", "--json"]
KILLS = 20


def train(folder, server, **options):
    roles = [*served(server), "--actor-model", "lexical"]
    schedule = ["--rounds", 4, "--trials", 90, "--workers", 3]
    places = ["--memory", "memory", "--out", "run"]
    return Command(folder, "train", *VAULT, *roles, *schedule, *places, **options)


@pytest.fixture(scope="module")
def server():
    with ScriptedServer(teacher) as running:
        yield running


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, server):
    folder = tmp_path_factory.mktemp("undisturbed")
    summary = train(folder, server).summary()
    assert summary["trial_episodes"] and summary["usage"]["distiller"]["calls"]
    assert {rule.source for rule in Run(folder / "run").rules().values()} >= {"model", "mined"}
    return folder, summary


def assert_goes_on_to_the_same_end(folder, server, undisturbed):
    other, summary = undisturbed
    assert train(folder, server).summary() == summary
    assert played(folder / "run") == played(other / "run")
    assert Run(folder / "run").commits == Run(other / "run").commits
    assert learned(folder / "memory") == learned(other / "memory")
    run = Run(folder / "run")
    written = Counter(event["type"] for event in run.events)
    assert (written["episode"], written["commit"]) == (len(run.rows), len(run.commits))


def test_twenty_kills_change_nothing(tmp_path, server, undisturbed):
    random, run = Random(0), tmp_path / "run"
    kinds = [event.get("kind") for event in Run(undisturbed[0] / "run").events][:-12]
    # Trials are most of the log, so they get only their share of the moments.
    trials = [line for line, kind in enumerate(kinds) if kind == "trial"]
    others = [line for line, kind in enumerate(kinds) if kind != "trial"]
    moments = [0, *random.sample(others[1:], KILLS - 7), *random.sample(trials, 6)]
    finished = {}
    for moment in sorted(moments):
        with train(tmp_path, server) as command:
            wait_for(lambda: "tasks of vault" in command.err and lines(run) >= moment)  # noqa: B023
            time.sleep(random.uniform(0, 0.03))
        assert command.wait().code == -signal.SIGKILL
        assert finished.items() <= Run(run).rows.items()
        finished = Run(run).rows
    assert_goes_on_to_the_same_end(tmp_path, server, undisturbed)


def test_a_memory_that_has_no_room_stops_the_run_with_the_cause(tmp_path, server, undisturbed):
    with train(tmp_path, server):
        wait_for(lambda: lines(tmp_path / "run") > 3)
    command = train(tmp_path, server, limits={"RLIMIT_FSIZE": 10_000}).wait()
    assert command.code == 1 and "free space" in command.err
    assert_goes_on_to_the_same_end(tmp_path, server, undisturbed)


@pytest.mark.parametrize("room", [1000, 6000], ids=["for the header", "for the event log"])
def test_a_run_folder_that_has_no_room_loses_nothing(tmp_path, room):
    flags = ["eval", *VAULT, "--env=faulty:Vaults", "--model=lexical", "--no-memory", "--out=run"]
    # No file may grow past this, so a write is cut off in the middle.
    command = Command(tmp_path, *flags, limits={"RLIMIT_FSIZE": room}).wait()
    assert command.code == 1 and "Make room" in command.err
    assert bool(lines(tmp_path / "run")) == (room == 6000)
    assert Command(tmp_path, *flags).summary()["episodes"] == 45 == lines(tmp_path / "run") - 1


def test_ctrl_c_stops_at_once_and_leaves_no_child(tmp_path):
    with (
        ScriptedServer(lambda _: Fault(kind="hang")) as server,
        Command(tmp_path, "eval", *PRACTICE, *served(server), "--workers=2", "--out=run") as first,
    ):
        wait_for(lambda: len(server.requests) == 2)
        second = Command(tmp_path, "eval", *PRACTICE, *served(server), "--out=run").wait()
        assert second.code == 2 and "Another process is writing to run" in second.err

        children = psutil.Process(first.pid).children(recursive=True)
        assert first.signal(signal.SIGINT).wait(seconds=10).code == 130
    assert children and not any(child.is_running() for child in children)
    assert "repeat the command with --out run" in first.err and not Run(tmp_path / "run").rows


def test_a_dead_engine_worker_costs_no_episode(tmp_path):
    killed = []

    def reply(body):
        if len(body["messages"]) > 4 and not killed:
            killed.extend(psutil.Process(command.pid).children())
            for worker in killed:
                os.kill(worker.pid, signal.SIGKILL)
        return "Action: inventory" if len(body["messages"]) % 4 else "Action: look"

    with ScriptedServer(reply) as server:
        command = Command(tmp_path, "eval", *PRACTICE, *served(server), "--tasks=1")
        summary = command.summary()
    assert killed and (summary["episodes"], summary["steps"], summary["errors"]) == (1, 4, 0)


def test_what_is_not_replay_safe_never_runs_twice_after_a_kill(tmp_path):
    outbox = tmp_path / "outbox"
    with Command(tmp_path, *POST, env={"OUTBOX": str(outbox), "HANGS": "letter-1"}) as command:
        wait_for(lambda: outbox.exists() and "letter-1" in outbox.read_text())
    command.wait()
    summary = Command(tmp_path, *POST, env={"OUTBOX": str(outbox)}).summary(code=1)
    assert (summary["won"], summary["errors"]) == (3, 1) and "never played again" in summary["stop"]
    assert sorted(outbox.read_text().split()) == [f"letter-{n}" for n in range(4)]


def test_nor_after_an_error_whose_key_is_kept_out_of_the_log(tmp_path):
    env = {"OUTBOX": str(tmp_path / "outbox"), "POST_KEY": "hunter2hunter2"}
    for raising in ({"RAISES": "letter-1"}, {}):
        summary = Command(tmp_path, *POST, env=env | raising).summary(code=1)
        assert (summary["won"], summary["errors"]) == (3, 1)
    assert (tmp_path / "outbox").read_text().count("letter-1") == 1
    assert "refused the key ***" in summary["stop"]
    assert not any(b"hunter2" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())
