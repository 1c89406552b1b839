"""Every fenced block and every link of the manual. A script answers in place of OpenAI's models."""

import json
import logging
import re
import shutil
from urllib.parse import unquote, urlsplit

import pytest
from pages import PAGES, anchors, blocks, links
from places import ROOT
from scripted import ScriptedServer

from .reader import Reader

LESSON = "Ask a manager first."
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def scripted_reply(body):
    if "JSON" not in json.dumps(body["messages"]):
        return "It is done."
    return json.dumps({"step": 1, "cause": "Haste.", "lesson": LESSON, "edits": [{"text": LESSON}]})


@pytest.fixture
def follow(tmp_path, monkeypatch, caplog):
    """Follows a page in a folder that has the examples, and one of them as `logs.jsonl`."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "examples/logs/generated-shop.jsonl", tmp_path / "logs.jsonl")
    monkeypatch.chdir(tmp_path)

    def follow(page):
        reader = Reader()
        for block in blocks(page):
            try:
                reader.follow(block)
                # A live agent logs its faults, and does not raise them.
                assert not [each.message for each in caplog.records if _is_a_fault(each)]
            except (Exception, SystemExit) as error:
                raise AssertionError(f"{page.name}, line {block.line}: {error}") from error
        return reader

    with ScriptedServer(scripted_reply) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "scripted")
        yield follow


def _is_a_fault(record):
    notice = re.search("No rule is in force|does not fit this agent's tools", record.message)
    return record.name.split(".")[0] == "mpr" and record.levelno >= logging.WARNING and not notice


def broken_links(page):
    for link in links(page):
        parts = urlsplit(unquote(link))
        if not parts.scheme:
            target = page.parent / parts.path if parts.path else page
            if not target.exists() or (parts.fragment and parts.fragment not in anchors(target)):
                yield link


@each_page
def test_a_page_can_be_followed(page, follow):
    reader = follow(page)
    if page.stem == "tutorial":
        assert all("--model" in command for command in reader.shell.only_parsed)


@each_page
def test_its_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


@pytest.mark.parametrize(
    ("kind", "text", "fault"),
    [
        ("ruby", "puts 1", "nothing covers"),
        ("", "curl example.com", "nothing checks"),
        ("sh", "mpr train --modle local", "--modle"),
        ("sh", "uv run mpr rules lsit", "no command"),
        ("sh", "uv run --extra al mpr demo", "no extra"),
        ("sh", "mpr rules list --memory nowhere", "nowhere"),
        ("sh", "mpr experiment examples/none.toml", "does not exist"),
        ("sh", "python benchmarks/worlds.py billing --fast", "2"),
        ("console", "$ mpr show logs.jsonl generated-0-1\n... verdict passed ...", "it printed"),
        ("text output", "Done.", "did not run"),
        ("python", "import mpr\nmpr.teach()", "teach"),
        ("yaml", "text: No.\neffect: forbid\nwhen: acton.repeats > 0", "acton"),
        ("json", '{"command": "mpr", "args": ["proxy", "--rules", "r"]}', "--rules"),
        ("toml", "modle = 'local'", "modle"),
        ("cel", "size(done)", "true or false"),
    ],
)
def test_a_wrong_block_is_found(kind, text, fault, follow, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"# A page\n\n```{kind}\n{text}\n```\n")
    with pytest.raises(AssertionError, match=f"(?s)page.md, line 3: .*{re.escape(fault)}"):
        follow(page)


def test_a_wrong_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `mpr` and you\n[a](#mpr-and-you) [b](page.md#you) ![c](none.png)")
    assert list(broken_links(page)) == ["page.md#you", "none.png"]
