"""Real Ray nodes on loopback, started and killed by a process that ends when its stdin does."""

import os
import secrets
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

OFFLINE = {
    # Ray then stays on loopback, and does not look for a route to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head node reports that statistics are off, unless this is no address.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    # Ray lowers its workers' priority, and on a busy machine they take minutes to start.
    "RAY_worker_niceness": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


class Nodes:
    def __init__(self, home):
        self.home, self.count = home, 0
        # Without this file, a head node asks the metadata service which cloud it is in.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        env = {"HF_HOME": str(Path.home() / ".cache" / "huggingface")} | os.environ | OFFLINE
        env |= {"HOME": str(home), "RAY_TMPDIR": str(home), "OUTBOX": str(home / "outbox")}
        env["PYTHONPATH"] = str(Path(__file__).parent)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, __file__], text=True, env=env, **pipes)

    def add(self):
        self._order("add")
        self.count += 1

    def kill_last(self):
        self._order("kill")
        self.count -= 1

    def close(self):
        self._process.communicate(timeout=120)

    def _order(self, order):
        print(order, file=self._process.stdin, flush=True)
        self.address = self._process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), []
    options = {"node_ip_address": "127.0.0.1", "include_log_monitor": False, "no_monitor": True}
    try:
        for order in sys.stdin:
            if order == "add\n":
                # Each node has a key of its own, and `faulty.Post` hangs on all but the head.
                os.environ.update(TEST_KEY=f"key-of-node-{len(nodes)}", HANGS="all" * bool(nodes))
                nodes.append(cluster.add_node(include_dashboard=False, **options))
            else:
                raylet = psutil.Process(nodes[-1].all_processes["raylet"][0].process.pid)
                workers = raylet.children(recursive=True)
                cluster.remove_node(nodes.pop(), allow_graceful=False)
                _kill(workers)
            print(cluster.address, file=answers, flush=True)
    finally:
        _kill(psutil.Process().children(recursive=True))


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _serve()
