"""A real PostgreSQL server on loopback. The `postgres` fixture is an empty database's URL."""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psycopg
import pytest

PASSWORD = "test-only-password"


def program(name):
    found = shutil.which(name) or max(
        Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None
    )
    if found is None:
        pytest.skip("needs PostgreSQL's server programs")
    return found


class PostgresServer:
    """It can be killed and started again with its data. PostgreSQL refuses to run as root."""

    def __init__(self):
        initdb = program("initdb")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        # Not under pytest's folder, which another user cannot enter.
        self.home = Path(tempfile.mkdtemp(prefix="mpr-postgres-"))
        self.process, self._as = None, {"cwd": self.home}
        if os.geteuid() == 0:
            self._as["user"] = "nobody"
            shutil.chown(self.home, "nobody")
        (self.home / "password").write_text(PASSWORD)
        (self.home / "password").chmod(0o644)
        options = [
            "-U",
            "mpr",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run(
            [initdb, "-D", "data", *options], check=True, capture_output=True, **self._as
        )

    def url(self, database="postgres"):
        return f"postgresql://mpr:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def start(self):
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-c", "fsync=off"]
        command = [program("postgres"), "-D", "data", *options]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as)
        for _ in range(600):
            with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
                return self
            time.sleep(0.1)
        pytest.fail("The PostgreSQL server did not start.")

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def kill(self):
        """As a crash would: nothing is flushed, and the next start recovers from the log."""
        if self.process:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()

    def remove(self):
        self.kill()
        shutil.rmtree(self.home)


@cache
def shared_server():
    server = PostgresServer()
    atexit.register(server.remove)
    return server.start()


@pytest.fixture
def postgres():
    return shared_server().new_database()
