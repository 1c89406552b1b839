import shutil

import pytest
from debugged import (
    HOSTILE,
    LEARNED,
    SHOWN,
    HostileVault,
    cli,
    logged,
    recorded,
    served,
    trained,
)
from playwright.sync_api import expect, sync_playwright

from mpr.errors import InputError

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def open_report(browser):
    """Opens a run's report. The test fails on any console message, dialog or other request."""
    page, events, opened = browser.new_page(), [], []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(str(error)))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: events.append(request.url))

    def open_(run, *flags):
        cli("report", run, *flags)
        opened.append(next(run.parent.glob("*.html")).as_uri())
        page.goto(opened[-1])
        return page

    yield open_
    page.close()
    assert events == opened


def test_the_report_is_stepped_through_and_filtered(open_report, tmp_path):
    page = open_report(trained(tmp_path / "run"))
    expect(page.locator("svg circle")).to_have_count(2)
    expect(page.locator("#overview-tab")).to_contain_text("opal1 of 1")
    expect(page.locator("#facts")).to_contain_text("cost unknown")

    page.click("nav >> text=Episodes")
    expect(page.locator("#about")).to_contain_text("Step 1 of 2")
    page.click("#next")
    expect(page.locator("#page")).to_contain_text("executedleave")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#page")).to_contain_text("blamedstep 2: leave")
    page.keyboard.press("L")
    page.keyboard.press("n")
    expect(page.locator("#page")).to_contain_text('becausestate.held = ""')
    page.keyboard.press("p")
    expect(page.locator("#page")).to_contain_text("raw replyThought: Out.")
    page.keyboard.press("p")

    page.select_option("#only", "lost")
    expect(page.locator("#rows a")).to_have_count(3)
    page.fill("#search", "Opal")
    expect(page.locator("#rows a")).to_have_count(1)

    page.locator("#page a", has_text=LEARNED["text"]).first.click()
    expect(page.locator("#rule")).to_contain_text("written by a model")
    page.locator("#rule a", has_text="003-2").first.click()
    expect(page.locator("#about")).to_contain_text("003-2")


def test_on_a_phone_the_step_is_in_view_and_the_lists_are_whole(open_report, tmp_path):
    page = open_report(recorded(tmp_path / "run"))
    page.set_viewport_size({"width": 390, "height": 700})
    page.click("nav >> text=Episodes")
    expect(page.locator("#page")).to_be_in_viewport()
    expect(page.locator("#steps")).to_be_hidden()
    page.click("summary >> text=Steps")
    page.click("#steps >> text=end")
    expect(page.locator("#about")).to_contain_text("Outcome")
    expect(page.locator("#steps")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_markup_and_escapes_are_shown_as_text(open_report, tmp_path):
    page = open_report(trained(tmp_path / "run", HostileVault(1)))
    page.click("nav >> text=Episodes")
    for place in ("#page", "#rows", "#title"):
        expect(page.locator(place)).to_contain_text(SHOWN)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_a_recorded_run_with_a_lost_file_still_has_a_report(open_report, tmp_path):
    run = recorded(tmp_path / "run")
    (run / "episodes" / "one.jsonl").unlink()
    page = open_report(run)
    page.click("nav >> text=Rules")
    expect(page.locator("#rule")).to_contain_text("no rules")
    page.click("nav >> text=Episodes")
    expect(page.locator("#page")).to_contain_text("Cannot read")
    page.keyboard.press("L")
    expect(page.locator("#page")).to_contain_text("Find x.")


def test_recorded_turns_have_charts_and_a_filter_for_holds(open_report, tmp_path):
    page = open_report(served(tmp_path))
    expect(page.locator("#overview-tab")).to_contain_text("Refunds over 500 need a manager.1 of 2")
    expect(page.locator("#overview-tab svg")).to_have_count(2)
    page.click("nav >> text=Conversations")
    page.fill("#search", '"gift card"')
    expect(page.locator("#rows a")).to_have_text("? unjudged · 2 held")
    page.fill("#search", "")
    page.select_option("#only", "held")
    page.click("#rows a")
    page.keyboard.press("n")
    expect(page.locator("#page .here")).to_contain_text("action.args.amount = 900")


def test_a_report_is_its_owners_alone_even_in_place_of_an_older_one(tmp_path):
    (out := tmp_path / "report.html").touch(0o644)
    cli("report", served(tmp_path), "--out", out)
    assert out.stat().st_mode & 0o077 == 0 and "Refund my order." in out.read_text()


def test_conversations_are_filtered_read_and_reviewed_as_text(open_report, tmp_path):
    log, memory = logged(tmp_path, request=f"Refund it. {HOSTILE}")
    page = open_report(log, "--memory", memory)
    page.click("nav >> text=Conversations")
    expect(page.locator("#page")).to_contain_text(SHOWN)
    page.select_option("#only", "failed")
    expect(page.locator("#rows a")).to_have_count(1)
    page.fill("#search", "no such word")
    expect(page.locator("#rows a")).to_have_count(0)
    page.click("nav >> text=Rules")
    expect(page.locator("#rule")).to_contain_text("1 of 1 that failed")
    page.locator("#rule a", has_text="amount=600").click()
    expect(page.locator("#page .here")).to_contain_text("would stop")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_a_report_overwrites_only_html(tmp_path):
    run = recorded(tmp_path / "run")
    for out in (run / "run.json", tmp_path / "missing" / "report.html"):
        with pytest.raises(InputError, match=r"Name a \.html file"):
            cli("report", run, "--out", out)
