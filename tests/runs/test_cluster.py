"""A real Ray cluster of two nodes and a real Chroma server, on loopback. The model is scripted."""

import socket
import threading
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from chroma_server import ChromaServer
from faulty import RULES, VAULT, learned, lines, played, served, teacher
from forked import Command, wait_for
from ray_nodes import OFFLINE, Nodes
from scripted import ScriptedServer

from mpr import Rule, RuleMemory
from mpr.runs.folder import Run

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ray(cluster, folder, *flags):
    env = OFFLINE | {"TEST_KEY": "key-of-the-driver", "RAY_TMPDIR": str(cluster.home)}
    return Command(folder, *flags, "--ray", cluster.address, env=env)


@pytest.fixture(scope="module")
def nodes():
    # A short path, since Ray puts sockets in it.
    with (
        TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home,
        closing(Nodes(Path(home))) as started,
    ):
        yield started


@pytest.fixture
def cluster(nodes):
    while nodes.count < 2:
        nodes.add()
    return nodes


@pytest.fixture(scope="module")
def chroma(tmp_path_factory):
    running = ChromaServer(tmp_path_factory.mktemp("chroma"))
    running.start()
    yield running
    running.kill()


def training(server):
    return ["train", *VAULT, *served(server), "--rounds=2", "--workers=2", "--out=run"]


@needs_ray
def test_a_node_dies_and_chroma_restarts_and_the_result_is_that_of_one_machine(
    tmp_path, cluster, chroma
):
    alone, spread = tmp_path / "alone", tmp_path / "spread"
    go_on, held = threading.Event(), []

    def reply(body):
        # Two waves are over, so each node has just begun an episode.
        if lines(spread / "run") and len(Run(spread / "run").commits) == 4 and not go_on.is_set():
            held.append(body)
            go_on.wait(120)
        return teacher(body)

    spread.mkdir()
    (spread / "mpr.toml").write_text('[actor]\napi_key_env = "TEST_KEY"\n')
    with ScriptedServer(reply) as server:
        expected = Command(alone, *training(server), "--memory=memory").summary()
        with on_ray(cluster, spread, *training(server), "--memory", chroma.url) as command:
            wait_for(lambda: len(held) == 2 or command.ended)
            cluster.kill_last()
            chroma.kill()
            go_on.set()
            chroma.start()
            assert command.summary() == expected
    keys = {headers["Authorization"] for headers in server.headers} - {"Bearer no-key"}
    assert keys == {"Bearer key-of-node-0", "Bearer key-of-node-1"}
    assert played(spread / "run") == played(alone / "run")
    assert expected["rules"] and learned(chroma.url) == learned(alone / "memory")


@needs_ray
def test_an_experiment_gives_the_results_of_one_machine(tmp_path, cluster, chroma):
    (tmp_path / "protocol.toml").write_text(
        "one_pool = true\ntrain_tasks = 3\ntest_tasks = 2\nrounds = 1\n"
        'methods = ["ours", "given"]\n'
        '[arms.given]\nrules = "pack"\npath = "pack.yaml"\nenforce_pack = true\n'
    )
    pack = RuleMemory()
    pack.add(Rule(**RULES[1]))
    pack.export_pack(tmp_path / "pack.yaml")
    with ScriptedServer(teacher) as server:
        flags = ["experiment", "protocol.toml", *VAULT, *served(server), "--workers=2"]
        alone = Command(tmp_path, *flags, "--out=alone").summary()
        shared = [*flags, "--memory", chroma.url]
        spread = on_ray(cluster, tmp_path, *shared, "--out=spread").summary()
        calls = len(server.requests)
        assert Command(tmp_path, *shared, "--out=spread").summary() == spread
        assert len(server.requests) == calls
        refusals = {
            "was begun with --ray": Command(tmp_path, *flags, "--out=spread"),
            "Go on without --ray": on_ray(cluster, tmp_path, *shared, "--out=alone"),
            "Pass --memory http": on_ray(cluster, tmp_path, *flags, "--out=new"),
        }
        for fix, command in refusals.items():
            assert command.wait().code == 2 and fix in command.err
    assert alone["rules"] and not (tmp_path / "new").exists()
    for run in ("training/ours", "test/ours", "test/given"):
        assert played(tmp_path / "spread/seed-0" / run) == played(tmp_path / "alone/seed-0" / run)


@needs_ray
def test_a_cap_holds_across_nodes(tmp_path, cluster):
    flags = ["eval", *VAULT, "--no-memory", "--workers=2", "--max-tokens=1"]
    with ScriptedServer(teacher) as server:
        summary = on_ray(cluster, tmp_path, *flags, *served(server)).summary(code=1)
    assert summary["stop"].startswith("The cap of 1 tokens is reached")
    assert summary["model_calls"] == len(server.requests) <= 2


@needs_ray
def test_a_dead_nodes_episode_is_not_played_again_unless_it_is_replay_safe(tmp_path, cluster):
    flags = ["eval", "--env=faulty:Post", "--model=lexical", "--no-memory", "--workers=2", "--json"]
    outbox = cluster.home / "outbox"
    with on_ray(cluster, tmp_path, *flags) as command:
        wait_for(lambda: command.ended or (outbox.exists() and outbox.read_text().count("\n") == 4))
        cluster.kill_last()
        summary = command.summary(code=1)
    assert (summary["won"], summary["errors"]) == (3, 1)
    assert sorted(outbox.read_text().split()) == [f"letter-{n}" for n in range(4)]


@needs_ray
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path):
    for flags, fix in [
        (["train", "--memory=memory", f"--ray=127.0.0.1:{free_port()}"], "on a Chroma server"),
        (["eval", "--no-memory", f"--ray=127.0.0.1:{free_port()}"], "No Ray cluster answers"),
        (["eval", "--no-memory", "--ray=nonsense"], "HOST:PORT"),
    ]:
        command = Command(tmp_path, *flags, *VAULT, "--model=lexical", env=OFFLINE).wait()
        assert command.code == 2 and fix in command.err
    assert [each.name for each in tmp_path.iterdir()] == [".commands"]
