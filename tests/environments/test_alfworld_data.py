"""Finding, checking and downloading games. No engine runs here."""

import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from mpr.cli.doctor import data_app
from mpr.environments.alfworld import AlfWorld, download, find_data, pool
from mpr.errors import InputError, StorageError

GAME = json.dumps({"pddl_domain": "", "grammar": "", "pddl_problem": "", "solvable": True})
MEMBER = "json_2.1.1/valid_seen/some_type-A-None-B-1/trial_1/game.tw-pddl"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MPR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def game(tmp_path):
    path = tmp_path / "data" / MEMBER
    path.parent.mkdir(parents=True)
    path.write_text(GAME)
    return path


def test_the_official_splits_have_their_known_sizes(shared):
    assert len(AlfWorld(shared / "alfworld").tasks()) == 134
    assert len(AlfWorld(shared / "alfworld", "valid_train").tasks()) == 200


@pytest.mark.parametrize("level", [2, 3, 4])
def test_any_level_of_the_layout_may_be_named(game, level, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(game.parents[level]))
    (task,) = AlfWorld(split="valid_seen").tasks()
    assert (task.id, task.group) == ("valid_seen/some_type-A-None-B-1/trial_1", "some_type")


def test_missing_data_names_the_fix(game, tmp_path):
    assert find_data() is None
    (tmp_path / "empty").mkdir()
    for data in (None, tmp_path / "absent", tmp_path / "empty", game):
        with pytest.raises(InputError, match="mpr data download"):
            AlfWorld(data)
    with pytest.raises(InputError, match="Choose one of: valid_seen"):
        AlfWorld(tmp_path / "data", "nope")
    with pytest.raises(InputError, match="has no game"):
        AlfWorld(tmp_path / "data", "valid_seen").open("../x/y")


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"{}", GAME[:30].encode(), b"\xff\x00\xfe", b"[" * 10**5]
)
def test_a_corrupt_game_is_named(game, content):
    game.write_bytes(content)
    with pytest.raises(InputError, match=r"trial_1/game\.tw-pddl is corrupt.*Delete it"):
        AlfWorld(game.parents[2]).tasks()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_game_saved_by_an_editor_still_reads(game, encoding):
    game.write_text(GAME + "\r\n", encoding=encoding)
    assert len(AlfWorld(game.parents[2]).tasks()) == 1


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setattr(pool, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install 'meta-policy-reflexion\[alfworld\]'"):
        AlfWorld.practice("test")


def archive(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, text in members.items():
            zipped.writestr(name, text)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.asked.append(wanted := self.headers["Range"])
        start = int(wanted[6:-1]) if wanted and server.ranges else 0
        body = server.body[start:]
        self.send_response(server.status or (416 if not body else 206 if start else 200))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.cut])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        http.body = archive({MEMBER: GAME, "json_2.1.1/notes.txt": "not needed"})
        http.asked, http.cut, http.status, http.ranges = [], None, None, True
        http.url = f"http://127.0.0.1:{http.server_port}/games.zip"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.shutdown()


def fetch(server, *options):
    arguments = ["download", "--url", server.url, *options]
    return CliRunner().invoke(data_app, arguments, catch_exceptions=False)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_resumes_and_is_then_found(server, ranges):
    server.cut, server.ranges = 100, ranges
    with pytest.raises(StorageError, match="it resumes"):
        fetch(server)
    assert find_data() is None
    server.cut = None
    assert "Saved 1 game files" in fetch(server).stdout
    assert "already holds valid_seen" in fetch(server).stdout
    assert server.asked == [None, "bytes=100-"]
    checked = json.loads(CliRunner().invoke(data_app, ["check", "--json"]).stdout)
    assert checked == {"folder": str(find_data()), "splits": {"valid_seen": 1}}
    assert not list(find_data().rglob("notes.txt"))


def test_force_restores_a_corrupt_game_and_keeps_other_files(server, game):
    game.write_text("{")
    game.with_name("traj_data.json").write_text("mine")
    fetch(server, "--data", str(game.parents[4]), "--force")
    assert (game.read_text(), game.with_name("traj_data.json").read_text()) == (GAME, "mine")


@pytest.mark.parametrize(
    "body",
    [b"<html>", archive({"a.txt": ""}), archive({MEMBER: GAME, "a/../../b/game.tw-pddl": GAME})],
    ids=["not a zip", "no games", "escapes"],
)
def test_an_unsound_archive_is_discarded_whole(server, tmp_path, body):
    server.body = body
    with pytest.raises(StorageError, match="discarded"):
        fetch(server)
    assert not list(tmp_path.rglob("*.tw-pddl")) + list(tmp_path.rglob("*.part"))


def test_an_oversized_download_and_an_http_error_are_refused(server, monkeypatch):
    monkeypatch.setattr(download, "MAX_BYTES", 50)
    with pytest.raises(StorageError, match="over the limit"):
        fetch(server)
    server.status = 404
    with pytest.raises(StorageError, match="HTTP 404"):
        fetch(server)
