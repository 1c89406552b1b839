import json
from pathlib import Path

import pytest
import typer
from scripted import ScriptedServer, in_turn
from typer.testing import CliRunner

from mpr.cli.doctor import EXTRAS, doctor

app = typer.Typer()
app.command()(doctor)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPR_CACHE_DIR", str(tmp_path))


def run(*arguments):
    result = CliRunner().invoke(app, ["--json", *arguments], catch_exceptions=False)
    rows = {row["check"]: f"{row['status']}: {row['detail']}" for row in json.loads(result.stdout)}
    return result.exit_code, rows


def test_a_fresh_install_has_no_problem_even_without_an_extra(monkeypatch):
    monkeypatch.setitem(EXTRAS, "ray", ("no_such_module",))
    code, rows = run()
    assert code == 0
    assert "meta-policy-reflexion[ray]" in rows["extra ray"]
    assert "python" in CliRunner().invoke(app).stdout


def test_each_problem_comes_with_its_fix():
    Path("file").touch()
    code, rows = run("--model", "openai:gpt-4.1", "--data", "nowhere", "--memory", "file")
    assert code == 1
    assert "Set the variable OPENAI_API_KEY" in rows["actor"]
    assert "nowhere is not a folder" in rows["data"]
    assert "Name a folder" in rows["memory"]


def test_a_bad_settings_file_is_a_finding():
    Path("mpr.toml").write_text("modle = 'local'")
    code, rows = run()
    assert code == 1
    assert "Did you mean model" in rows["settings"]


def test_a_key_is_reported_but_never_shown(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    with ScriptedServer(in_turn("unused")) as server:
        url = server.url.replace("//", "//me:hunter2@")
        code, rows = run("--model", "openai:scripted", "--base-url", url, "--memory", url)
    assert code == 1
    assert "OPENAI_API_KEY is set" in rows["actor"]
    assert "hunter2" not in str(rows)


def test_a_named_server_is_reached_without_calling_the_model():
    with ScriptedServer(in_turn("unused")) as server:
        _, rows = run("--model", "other", "--actor-model", "scripted", "--base-url", server.url)
        _, short = run("--model", "scripted", "--base-url", server.url.removesuffix("/v1"))
    assert rows["actor"].startswith("ok")
    assert "Try: scripted" in rows["distiller"]
    assert "ends in /v1" in short["actor"]
    assert server.requests == []
    code, rows = run("--model", "scripted", "--base-url", server.url, "--memory", server.url)
    assert code == 1
    assert "Cannot reach" in rows["actor"]
    assert "chroma run" in rows["memory"]
