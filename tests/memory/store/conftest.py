from uuid import uuid4

import pytest
from chroma_server import ChromaServer

from .test_store import memory_at


def serve(folder):
    running = ChromaServer(folder)
    running.start()
    yield running
    running.kill()


@pytest.fixture(scope="package")
def chroma(tmp_path_factory):
    yield from serve(tmp_path_factory.mktemp("server"))


@pytest.fixture
def own_chroma(tmp_path):
    """For a test that kills it."""
    yield from serve(tmp_path)


@pytest.fixture
def remote(chroma, tmp_path):
    """Opens one memory again and again, each time as a machine with a disk of its own."""
    name = uuid4().hex

    def open_memory(**options):
        options = {"namespace": name, "database": tmp_path / uuid4().hex, **options}
        return memory_at(chroma.url, **options)

    return open_memory


@pytest.fixture(params=["folder", "server"])
def shared_memory(request, tmp_path):
    if request.param == "server":
        return request.getfixturevalue("remote")
    return lambda **options: memory_at(tmp_path / "m", **options)
