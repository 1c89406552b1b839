"""One HTML file. The source is embedded as data, of which its script only ever makes text."""

import base64
import hashlib
import json
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from string import Template

from mpr.debugger.views import MARKS, Document, Filter, Line, Row, Section, Source, line, section
from mpr.errors import InputError, MprError, StorageError
from mpr.records import Json

ASSETS = Path(__file__).with_name("assets")
MAX_CONVERSATIONS, MAX_PLACES = 2000, 200


class Lines(dict[Line, int]):
    """Each distinct line is stored once. Prompts and observations repeat at almost every step."""

    def pack(self, sections: Iterable[Section]) -> list[tuple[str, list[int]]]:
        return [(title, list(map(self.number, lines))) for title, lines in sections]

    def number(self, each: Line) -> int:
        return self.setdefault(each, len(self))


def write_report(source: Source, chosen: Filter, out: Path | None = None) -> tuple[Path, str]:
    """Gives the file, and a note on what it leaves out."""
    home = source.path
    out = out or home.with_name(f"{home.stem if home.is_file() else home.name}.html")
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir() or not out.parent.is_dir():
        fix = "Name a .html file in an existing folder."
        raise InputError(f"Cannot write a report to {out}. {fix}")
    data = _data(source, chosen)
    try:
        # It holds whatever users wrote, so it is its owner's alone, even in place of an older one.
        with tempfile.TemporaryDirectory(dir=out.parent) as private:
            draft = Path(private, out.name)
            draft.touch(mode=0o600)
            draft.write_bytes(_html(data).encode())
            draft.replace(out)
    except OSError as error:
        raise StorageError(f"Cannot write the report {out}: {error.strerror}.") from error
    return out, data["note"]


def _html(content: Json) -> str:
    page, style, script = (
        (ASSETS / f"report.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")
    )
    policy = (
        f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'; "
        "base-uri 'none'; form-action 'none'"
    )
    # With no `<` in it, the data can neither end its element nor open a comment.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return Template(page).substitute(policy=policy, style=style, script=script, data=data)


def _data(source: Source, chosen: Filter) -> Json:
    lines, listed, note = Lines(), source.rows(chosen), ""
    rows = list(islice(listed, MAX_CONVERSATIONS if source.noun == "conversation" else None))
    if next(listed, None):
        note = f"It holds the first {len(rows):,} conversations. Filters choose others."
    try:
        rules = source.rules()
        rules_heading = source.rules_heading(rules)
    except MprError as error:
        rules, rules_heading = [], str(error)
    places = {rule.id: rule.places()[:MAX_PLACES] for rule in rules}
    wanted: dict[str, set[int]] = {}
    for place in (place for each in places.values() for place in each):
        wanted.setdefault(place.document, set()).add(place.at)
    documents: list[Json] = []
    links: dict[tuple[str, int], tuple[str, int]] = {}
    for row in rows:
        try:
            document = source.open(row)
        except InputError as error:
            unreadable = line("unreadable", error, "bad")
            page = ("", lines.number(unreadable), lines.pack([section("", [unreadable])]), ())
            documents.append(_row(row) | {"pages": [page]})
            continue
        for id_ in {row.id, *document.aliases}:
            links |= {(id_, at): (row.id, document.page_of(at)) for at in wanted.get(id_, ())}
        shown = _row(row) | {"aliases": document.aliases, "pages": _pages(document, lines)}
        if document.continuous:
            named = (id_ for page in range(1, document.end + 1) for id_ in document.rules_on(page))
            shown |= {"continuous": True, "rules": sorted({*named, *shown["rules"]})}
        documents.append(shown)
    overview = source.overview(chosen)
    return {
        "name": source.name,
        "headline": source.headline(),
        "noun": source.noun,
        "note": note,
        "facts": lines.pack(overview.sections),
        "charts": [chart._asdict() for chart in overview.charts],
        "filters": [each for each in source.filters if each != "trial"],
        "documents": documents,
        "rulesHeading": rules_heading,
        "rules": [
            {
                "id": rule.id,
                "entry": lines.number(rule.entry()),
                "sections": lines.pack(rule.summary()),
                "title": rule.places_title,
                "more": len(rule.places()) - len(places[rule.id]),
                "places": [
                    (lines.number(each.entry), links.get((each.document, each.at)))
                    for each in places[rule.id]
                ],
            }
            for rule in rules
        ],
        "lines": list(lines),
    }


def _row(row: Row) -> Json:
    data, filters = row.data, ["all", row.outcome]
    if data.get("rejections") or data.get("held"):
        filters += ["rejected", "held"]
    found = {name: value for name, value in row._asdict().items() if name != "data"}
    found |= {name: data.get(name, []) for name in ("tools", "rules", "aliases")}
    found["days"] = [data["time"][:10]] if data.get("time") else []
    return found | {"mark": MARKS[row.outcome], "filters": filters}


def _pages(document: Document, lines: Lines) -> list[tuple[object, ...]]:
    return [
        (
            document.heading(page),
            lines.number(document.entry(page)),
            lines.pack(document.page(page)),
            lines.pack(document.prompts(page)),
        )
        for page in range(1, document.end + 1)
    ]


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
