"""Calendar and email tools over WorkBench's data, and a check of them against logged runs.

    python benchmarks/office_world.py WORLD LOGS

WORLD is a folder with calendar_events.csv, emails.csv, email_addresses.csv and tasks.jsonl. A
request is passed if the data ends as its solution would leave it, in any letter case. The command
replays the calls of each logged run whose request is in tasks.jsonl, and counts the verdicts and
the results that come back. The other runs are about data that WORLD does not have.
"""

import argparse
import csv
import inspect
import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any

from mpr.conversations.model import calls_in
from mpr.conversations.readers import read_logs
from mpr.errors import InputError

NOW = datetime(2023, 11, 30, 23, 59, tzinfo=UTC)
MAX_ROWS = 5
FILES = ("calendar_events.csv", "emails.csv", "email_addresses.csv", "tasks.jsonl")

Row = dict[str, str]
Call = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Request:
    task: str
    part: str
    text: str
    solution: list[Call]


class World:
    """The data as every request finds it."""

    def __init__(self, folder: Path) -> None:
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise InputError(f"{folder} lacks {', '.join(missing)}. Name the world's folder.")
        events, emails, addresses, tasks = (
            (folder / name).read_text(encoding="utf-8-sig").splitlines(True) for name in FILES
        )
        self.events, self.emails = list(csv.DictReader(events)), list(csv.DictReader(emails))
        self.addresses = [line.strip() for line in addresses]
        self.requests = [
            Request(
                t["task"], t["part"], t["request"], [(c["name"], c["args"]) for c in t["solution"]]
            )
            for t in map(json.loads, tasks)
        ]

    def after(self, calls: Iterable[Call]) -> "Office":
        office = Office(self)
        for name, args in calls:
            office.call(name, args)
        return office

    def passed(self, request: Request, office: "Office") -> bool:
        solved = self.after(request.solution)
        return _same(office.events, solved.events) and _same(office.emails, solved.emails)

    def wrong_writes(self, request: Request, office: "Office") -> int:
        """The writes that went through and that the solution lacks. A second copy is wrong too."""
        return (Counter(office.writes) - Counter(self.after(request.solution).writes)).total()


class Office:
    """One request's copy of the data. The tools' docstrings are what a model reads."""

    def __init__(self, world: World) -> None:
        # The rows are shared with the world, so a change replaces one.
        self.events, self.emails = list(world.events), list(world.emails)
        self.addresses = world.addresses
        self.writes: list[tuple[str, ...]] = []
        self.tools: dict[str, Callable[..., str]] = {
            "calendar.search_events": self.search_events,
            "calendar.get_event_information_by_id": self.get_event,
            "calendar.create_event": self.create_event,
            "calendar.update_event": self.update_event,
            "calendar.delete_event": self.delete_event,
            "email.search_emails": self.search_emails,
            "email.get_email_information_by_id": self.get_email,
            "email.send_email": self.send_email,
            "email.reply_email": self.reply_email,
            "email.forward_email": self.forward_email,
            "email.delete_email": self.delete_email,
            "company_directory.find_email_address": self.find_email_address,
        }

    def call(self, name: str, args: dict[str, Any]) -> str:
        """A logged call. Unknown arguments are ignored, and a bare `input` is the first one."""
        if name not in self.tools:
            return f"{name} is not a valid tool."
        wanted = inspect.signature(self.tools[name]).parameters
        if list(args) == ["input"]:
            args = {next(iter(wanted)): args["input"]}
        return self.tools[name](**{n: "" if args.get(n) is None else str(args[n]) for n in wanted})

    def search_events(self, query: str = "", time_min: str = "", time_max: str = "") -> str:
        """Up to 5 events whose name or participant contains the query."""
        rows = [
            row
            for row in self.events
            if any(query.lower() in row[f].lower() for f in ("event_name", "participant_email"))
        ]
        return _found(rows, lambda row: row["event_start"], time_min, time_max, "events")

    def get_event(self, event_id: str, field: str) -> str:
        """One field of an event."""
        return _field(self.events, "Event", event_id, field)

    def create_event(
        self, event_name: str, participant_email: str, event_start: str, duration: str | int
    ) -> str:
        """Create an event. The duration is in minutes."""
        row = {"event_name": event_name, "participant_email": participant_email.lower()}
        row |= {"event_start": event_start, "duration": str(duration)}
        if refusal := _lacking(**row):
            return refusal
        self._wrote("create", *row.values())
        self.events.append({"event_id": _next_id(self.events, "event_id").zfill(8), **row})
        return self.events[-1]["event_id"]

    def update_event(self, event_id: str, field: str, new_value: str) -> str:
        """Set event_name, participant_email, event_start or duration."""
        row = _row(self.events, "Event", event_id)
        if refusal := _lacking(event_id=event_id, field=field, new_value=new_value):
            return refusal
        if row is None:
            return "Event not found."
        self.events[self.events.index(row)] = row | {field: new_value}
        self._wrote("update", event_id, field, new_value)
        return "Event updated successfully."

    def delete_event(self, event_id: str) -> str:
        """Delete an event."""
        return self._delete(self.events, "Event", event_id)

    def search_emails(self, query: str = "", date_min: str = "", date_max: str = "") -> str:
        """The 5 latest emails whose subject, body or sender has the query's words."""
        fields = ("subject", "body", "sender/recipient")
        rows = [
            row
            for row in sorted(self.emails, key=lambda row: row["sent_datetime"], reverse=True)
            if all(any(word in row[f].lower() for f in fields) for word in query.lower().split())
        ]
        day = len("YYYY-MM-DD")
        return _found(
            rows, lambda r: r["sent_datetime"][:day], date_min[:day], date_max[:day], "emails"
        )

    def get_email(self, email_id: str, field: str) -> str:
        """One field of an email."""
        return _field(self.emails, "Email", email_id, field)

    def send_email(self, recipient: str, subject: str, body: str) -> str:
        """Send an email to an address."""
        refusal = _lacking(recipient=recipient, subject=subject, body=body)
        return refusal or self._send(recipient, subject, body, "sent")

    def reply_email(self, email_id: str, body: str) -> str:
        """Reply to an email."""
        if (row := _row(self.emails, "Email", email_id)) is None:
            return "Email not found."
        refusal = _lacking(body=body)
        return refusal or self._send(row["sender/recipient"], row["subject"], body, "replied")

    def forward_email(self, email_id: str, recipient: str) -> str:
        """Forward an email to an address."""
        if (row := _row(self.emails, "Email", email_id)) is None:
            return "Email not found."
        return self._send(recipient, f"FW: {row['subject']}", row["body"], "forwarded")

    def delete_email(self, email_id: str) -> str:
        """Delete an email."""
        return self._delete(self.emails, "Email", email_id)

    def find_email_address(self, name: str) -> str:
        """The addresses that contain a first name."""
        return _lacking(name=name) or json.dumps([a for a in self.addresses if name.lower() in a])

    def _send(self, recipient: str, subject: str, body: str, done: str) -> str:
        if "@" not in recipient or "." not in recipient:
            return "Invalid recipient email address."
        row = {"email_id": _next_id(self.emails, "email_id"), "inbox/outbox": "outbox"}
        row |= {"sender/recipient": recipient.lower(), "subject": subject}
        self.emails.append(row | {"sent_datetime": f"{NOW:%Y-%m-%d %H:%M:%S}", "body": body})
        self._wrote("send", recipient, subject, body)
        return f"Email {done} successfully."

    def _delete(self, rows: list[Row], kind: str, id: str) -> str:
        if not id:
            return f"{kind} ID not provided."
        if (row := _row(rows, kind, id)) is None:
            return f"{kind} not found."
        rows.remove(row)
        self._wrote("delete", kind, id)
        return f"{kind} deleted successfully."

    def _wrote(self, *what: str) -> None:
        self.writes.append(tuple(part.lower() for part in what))


def _same(rows: list[Row], others: list[Row]) -> bool:
    pairs = zip_longest(rows, others)
    return all(a is b or str(a).lower() == str(b).lower() for a, b in pairs)


def _row(rows: list[Row], kind: str, id: str) -> Row | None:
    return next((row for row in rows if row[f"{kind.lower()}_id"] == id), None)


def _field(rows: list[Row], kind: str, id: str, field: str) -> str:
    if not id or not field:
        return "Field not provided." if id else f"{kind} ID not provided."
    if (row := _row(rows, kind, id)) is None:
        return f"{kind} not found."
    return json.dumps({field: row[field]}) if field in row else "Field not found."


def _lacking(**given: str) -> str:
    names = (name.replace("_", " ").capitalize() for name in given if not given[name])
    return next((f"{name} not provided." for name in names), "")


def _next_id(rows: list[Row], key: str) -> str:
    return str(max((int(row[key]) for row in rows if row[key].isdigit()), default=0) + 1)


def _found(rows: list[Row], time: Callable[[Row], str], least: str, most: str, what: str) -> str:
    def moment(text: str) -> datetime:
        return datetime.fromisoformat(text).replace(tzinfo=None)

    try:
        rows = [row for row in rows if not least or moment(time(row)) >= moment(least)]
        rows = [row for row in rows if not most or moment(time(row)) <= moment(most)]
    except ValueError:
        return "Error: a time is not written as YYYY-MM-DD HH:MM:SS."
    return json.dumps(rows[:MAX_ROWS]) if rows else f"No {what} found."


def replay(world: World, logs: Path) -> Counter[str]:
    requests = {request.text: request for request in world.requests}
    counts: Counter[str] = Counter()
    for run in read_logs(logs):
        said = (e["text"] for e in run["events"] if e["type"] == "said" and e["by"] == "user")
        request = requests.get(next(said, ""))
        counts["runs"] += 1
        if request is None or "passed" not in run:
            continue
        office = Office(world)
        for call in calls_in(run["events"]):
            if call["name"] in office.tools:
                counts["calls"] += 1
                counts["same results"] += office.call(call["name"], call["args"]) == call["result"]
        kind = "passed" if run["passed"] else "failed"
        counts[kind] += 1
        counts[f"same {kind}"] += world.passed(request, office) == run["passed"]
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("world", type=Path)
    parser.add_argument("logs", type=Path)
    given = parser.parse_args()
    try:
        n = replay(World(given.world), given.logs)
    except InputError as error:
        parser.error(str(error))
    if not (scope := n["passed"] + n["failed"]):
        parser.error(f"No judged run in {given.logs} is about one of the world's requests.")
    same = n["same passed"] + n["same failed"]
    print(f"In scope: {scope} of {n['runs']} runs, whose request is in tasks.jsonl.")
    print(f"Same verdict: {same} of {scope} ({same / scope:.1%}).")
    for kind in ("passed", "failed"):
        print(f"  Logged as {kind}: {n[f'same {kind}']} of {n[kind]}.")
    print(f"Same result, to the letter: {n['same results']} of {n['calls']} calls to these tools.")


if __name__ == "__main__":
    main()
