"""One HTML file. The run is embedded as data, and the page's script only ever makes text of it."""

import base64
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from string import Template

from mpr.debugger.episode_view import EpisodeView
from mpr.debugger.lines import Line, Section, ending, line, section
from mpr.debugger.rule_view import Use, uses_in
from mpr.debugger.run_view import FILTERS, RunView
from mpr.errors import InputError, StorageError
from mpr.files import write_whole
from mpr.records import Json
from mpr.runs.folder import Row
from mpr.text import one_line

ASSETS = Path(__file__).with_name("assets")


class Lines(dict[Line, int]):
    """Each distinct line is stored once. Prompts and observations repeat at almost every step."""

    def pack(self, sections: Iterable[Section]) -> list[tuple[str, list[int]]]:
        return [(title, list(map(self.number, lines))) for title, lines in sections]

    def number(self, each: Line) -> int:
        return self.setdefault(each, len(self))


def write_report(view: RunView, out: Path | None = None) -> Path:
    home = view.run.path.resolve()
    return write_page("run", lambda: _data(view), out or home.with_name(f"{home.name}.html"))


def write_page(kind: str, data: Callable[[], Json], out: Path) -> Path:
    """`kind` names the page's own HTML and script among the assets."""
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir() or not out.parent.is_dir():
        raise InputError(
            f"Cannot write a report to {out}. Name a .html file in an existing folder."
        )
    page = _html(kind, data())
    try:
        write_whole(out, page.encode())
    except OSError as error:
        raise StorageError(f"Cannot write the report {out}: {error.strerror}.") from error
    return out


def _html(kind: str, content: Json) -> str:
    names = ("report.html", "report.css", "report.js", f"{kind}.html", f"{kind}.js")
    page, style, shared, body, own = ((ASSETS / n).read_text(encoding="utf-8") for n in names)
    script = f"{shared}\n{own}"
    policy = (
        f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'; "
        "base-uri 'none'; form-action 'none'"
    )
    # With no `<` in it, the data can neither end its element nor open a comment.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return Template(page).substitute(
        policy=policy, style=style, script=script, body=body, data=data
    )


def _data(view: RunView) -> Json:
    lines, summary, curve = Lines(), view.summary, view.curve()
    episodes: list[Json] = []
    uses: dict[str, list[Use]] = {}
    for row in view.rows():
        try:
            episode = view.episode(row["id"])
        except InputError as error:
            damaged = lines.pack([section("Unreadable", [line("", error, "bad")])])
            entry = lines.number(line("", "unreadable", "bad"))
            episodes.append(_row(row) | {"pages": [("Outcome", entry, damaged, [])]})
            continue
        episodes.append(_row(row) | {"pages": _pages(episode, lines)})
        for id_, use in uses_in(episode.episode):
            uses.setdefault(id_, []).append(use)
    rules = [
        {
            "id": id_,
            "text": one_line(each.rule.text),
            "status": each.rule.status,
            "confidence": each.confidence[-1],
            "sections": lines.pack(each.sections(uses.get(id_, []))),
            "uses": [(use.episode, use.how, use.steps[0]) for use in uses.get(id_, [])],
        }
        for id_, each in view.rules.items()
    ]
    return {
        "name": view.name,
        "headline": view.headline(),
        "trials": summary.trial_episodes,
        "facts": lines.pack(view.facts()),
        "curve": curve._asdict() | {"shares": [round(share, 4) for share in curve.shares]},
        "groups": view.groups(),
        "filters": [name for name in FILTERS if name != "trial"],
        "rules": rules,
        "rounds": lines.pack(view.rounds()),
        "episodes": episodes,
        "lines": list(lines),
    }


def _row(row: Row) -> Json:
    words = {name: one_line(str(row[name])) for name in ("task", "goal", "outcome")}
    words["ending"] = ending(row["outcome"], row["stop"])
    filters = [name for name, passes in FILTERS.items() if passes(row)]
    return {"id": row["id"], "attempt": row["attempt"], "filters": filters, **words}


def _pages(episode: EpisodeView, lines: Lines) -> list[tuple[object, ...]]:
    return [
        (
            episode.title(page),
            lines.number(episode.entry(page)),
            lines.pack(episode.page(page)),
            lines.pack(episode.prompts(page)),
        )
        for page in range(1, episode.end + 1)
    ]


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
