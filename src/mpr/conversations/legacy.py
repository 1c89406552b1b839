"""Moving the turn folders of earlier releases, format 1, into the database.

They are NAMESPACE_KEY/DAY/RUN_ID, each a run folder of one episode. The later of the two releases
added a turn's events in conversation.json, a day's index.jsonl, and a namespace's feedback.jsonl.
A namespace's folder is deleted only once all of it is safely in the database, and taking a turn in
twice changes nothing. So a migration that is killed is simply run again.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock

from mpr import sql
from mpr.conversations import tables
from mpr.conversations.model import Conversation, Event, calls_in, request_of
from mpr.conversations.redaction import Redactor
from mpr.conversations.tables import turns
from mpr.errors import InputError, StorageError
from mpr.records import Episode, Json
from mpr.rule import key_of
from mpr.runs.folder import Run, read_header

NAMESPACE = "[0-9a-f]" * 24
DAY = "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]"
DAMAGED, DONE = "damaged", ".migrated"
_OLD_CUT = 20_000
_UNREADABLE = (InputError, OSError, ValueError, LookupError, TypeError, AttributeError)

log = logging.getLogger("mpr.conversations")


def old_folders(root: Path) -> list[Path]:
    found = sorted(root.glob(NAMESPACE))
    return [each for each in found if any(each.glob(DAY)) or (each / "feedback.jsonl").exists()]


def migrate(root: Path, engine: sa.Engine, redactor: Redactor) -> None:
    if not old_folders(root) and not (root / DONE).exists():
        return
    try:
        with FileLock(root / ".migration.lock"):
            shutil.rmtree(root / DONE, ignore_errors=True)
            for folder in old_folders(root):
                log.warning("Moving the turns in %s into %s.", folder, sql.name_of(engine))
                _take_in(folder, engine, redactor)
                _make_durable(engine)
                # One step, so that no later migration finds half of the folder.
                folder.rename(root / DONE)
                shutil.rmtree(root / DONE)
    except OSError as error:
        raise StorageError(
            f"Cannot move the turns of an earlier release in {root} into its database: "
            f"{error.strerror}. Make the folder writable, or use a copy of it."
        ) from error


def _take_in(folder: Path, engine: sa.Engine, redactor: Redactor) -> None:
    index: dict[str, Json] = {}
    for file in sorted(folder.glob(f"{DAY}/index.jsonl")):
        for line in _lines(file):
            index.setdefault(line.get("id", ""), {}).update(line)
    listed = []
    for path in folder.glob(f"{DAY}/*/"):
        created = ""
        with suppress(*_UNREADABLE):
            created = read_header(path)["created"]
        listed.append((index.get(path.name, {}).get("time", created), path))
    for time, path in sorted(listed):
        try:
            with sql.writing(engine) as db:
                _take_turn(db, path, index.get(path.name, {}) | {"time": time}, redactor)
        except _UNREADABLE as error:
            if any(path.iterdir()):
                _set_aside(path, folder, error)
    file = folder / "feedback.jsonl"
    with sql.writing(engine) as db:
        for number, line in enumerate(_lines(file)):
            try:
                given = {name: line[name] for name in ("passed", "by", "at")}
                given["comment"] = redactor.text(line["comment"])
                # In the file's order, and before any verdict that is given from now on.
                at = f"0 {number:09} {line['at']}"
                tables.put_log_verdict(db, folder.name, line["id"], line["request"], given, at)
            except _UNREADABLE as error:
                _set_aside(file, folder, error)


def _take_turn(db: sa.Connection, path: Path, listing: Json, redactor: Redactor) -> None:
    run, space = Run(path), path.parents[1].name
    namespace, episode = run.header["identity"]["label"], run.episode(path.name)
    if key_of(namespace) != space:
        raise InputError("It names another namespace than its folder does.")

    def row_of(run_id: str | None) -> tables.Row | None:
        return db.execute(sa.select(turns).filter_by(space=space, id=run_id or "")).first()

    if row_of(path.name):
        return
    turn = _read_turn(path, episode, run.header["created"])
    before, own = row_of(turn["previous"]), turn["events"][turn["own"] :]
    _mark_cuts(turn["events"])
    _add_shadows(own, episode)
    recalls = [step["recall"] for step in episode["steps"] if step["recall"]]
    body = Conversation(
        id=path.name,
        events=turn["events"],
        judged_from=turn["own"],
        actor=episode["actor"],
        recalled=sorted({hit["id"] for recall in recalls for hit in recall["injected"]}),
        partial=turn["gap"] or bool(turn["previous"] and not before),
    )
    if tools := turn.get("tools") or (before and tables.tools_of(db, before)):
        body["tools"] = tools
    if episode["outcome"] == "unjudged" and episode["stop"] != "not judged yet":
        body["stop"] = episode["stop"]
    masks = before.masks.split() if before else []
    redactor = redactor.knowing(body, masks)
    learned = dict(_learned(run.events, episode))
    columns = {
        "time": listing["time"],
        "thread": listing.get("thread"),
        "size": (before.size if before else 0) + len(body["events"]),
        "digest": "",
        "masks": " ".join(sorted({*redactor.masks, *masks})),
        "request": before.request if before else redactor.text(request_of(body)),
        "learned": json.dumps(redactor.value(learned)),
    }
    tables.put_turn(db, namespace, redactor.applied(body), before, columns)
    if episode["outcome"] in ("won", "lost") and (row := row_of(path.name)):
        late = any(event.get("late") for event in run.events) or "whole" in listing
        verdict: Any = {name: listing[name] for name in ("whole", "by", "at") if name in listing}
        verdict |= {"passed": episode["outcome"] == "won"}
        verdict |= {"judged_by": "person" if late else "evaluator"}
        if episode["stop"] != episode["outcome"]:
            verdict["comment"] = redactor.text(episode["stop"])
        tables.put_verdict(db, row, verdict)


def _read_turn(path: Path, episode: Episode, created: str) -> Json:
    from mpr.conversations.episodes import conversation_of

    if (path / "conversation.json").exists():
        turn: Json = json.loads((path / "conversation.json").read_bytes())
        return turn
    # The first release recorded the episode alone, with no results from earlier turns.
    conversation = conversation_of(episode)
    if conversation is None:
        raise InputError("It is not a recorded conversation.")
    for call in calls_in(conversation["events"]):
        call["time"] = created
    return {"previous": None, "gap": False, "own": conversation["judged_from"], **conversation}


def _mark_cuts(events: list[Event]) -> None:
    """Long texts were cut without a mark."""
    for event in events:
        if len((event["text"] if event["type"] == "said" else event["result"]) or "") == _OLD_CUT:
            event["cut"] = True
    for call in calls_in(events):
        args = call["args"].items()
        if cut := [
            name for name, value in args if isinstance(value, str) and len(value) == _OLD_CUT
        ]:
            call["cut_args"] = cut


def _add_shadows(events: list[Event], episode: Episode) -> None:
    """The episode has a step for each call that ran."""
    ran = [call for call in calls_in(events) if call["status"] in ("ok", "failed")]
    for call, step in zip(ran, episode["steps"], strict=False):
        if step["shadow"]:
            call["shadow"] = step["shadow"]


def _learned(events: list[Json], episode: Episode) -> Iterator[tuple[str, Json]]:
    """A commit for each verdict that was learned from, under the key that the learner gives it."""
    commits = [event for event in events if event["type"] == "commit"]
    for commit in commits:
        key = commit.get("feedback", "evaluator")
        if commit.get("late") and "feedback" not in commit:
            # The first release did not say which feedback a commit answered.
            comment = episode["stop"] if episode["stop"] != episode["outcome"] else ""
            key = tables.feedback_key(episode["outcome"] == "won", comment, whole=False)
        kept = {name: commit.get(name, []) for name in ("revisions", "evidence", "decisions")}
        yield key, kept | {"lesson": episode["lesson"] if commit is commits[-1] else None}


def _lines(file: Path) -> Iterator[Json]:
    """What follows the last newline is not whole. A full disk may have cut another line short."""
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    for line in lines:
        try:
            yield dict(json.loads(line))
        except (ValueError, TypeError) as error:
            _set_aside(file, next(p for p in file.parents if p.match(NAMESPACE)), error)


def _set_aside(path: Path, folder: Path, error: Exception) -> None:
    """Nothing that cannot be read is deleted, until its namespace is purged."""
    kept = folder.parent / DAMAGED / path.relative_to(folder.parent)
    (folder.parent / DAMAGED).mkdir(mode=0o700, exist_ok=True)
    kept.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        shutil.copytree(path, kept, dirs_exist_ok=True)
    else:
        shutil.copy(path, kept)
    log.warning("Cannot read all of %s (%s). It is kept as %s.", path, error, kept)


def _make_durable(engine: sa.Engine) -> None:
    """Commits are not flushed to the disk one by one, and the only other copy is about to go."""
    with suppress(FileNotFoundError), Path(f"{engine.url.database}-wal").open("r+b") as journal:
        os.fsync(journal.fileno())
