"""A real Chroma server on loopback."""

import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest


class ChromaServer:
    def __init__(self, path):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.path, self.url = path, f"http://127.0.0.1:{self.port}"

    def start(self):
        options = ["--path", self.path, "--host", "127.0.0.1", "--port", str(self.port)]
        command = [Path(sys.executable).with_name("chroma"), "run", *options]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        with httpx.Client() as client:
            for _ in range(1800):
                with suppress(httpx.TransportError):
                    return client.get(f"{self.url}/api/v2/heartbeat")
                time.sleep(0.1)
        pytest.fail("The Chroma server did not start.")

    def kill(self):
        self.process.kill()
        self.process.wait()
