"""How fast the debugger opens and searches many conversations.

    python benchmarks/conversations.py LOG [--conversations 10000]

LOG is a log in the plain format. Its conversations are repeated under new ids, once as a log and
once as recorded turns. Each measurement is a new process, so starting Python and importing count.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path

WORDS = ("cancel", "no-such-word")


def write_log(source: Path, out: Path, size: int) -> Path:
    records = [json.loads(line) for line in source.read_bytes().splitlines()]
    with out.open("w", encoding="utf-8") as file:
        for number, record in enumerate(islice(cycle(records), size)):
            print(json.dumps(record | {"id": f"c{number}"}), file=file)
    return out


def write_turns(source: Path, root: Path, size: int) -> Path:
    """Only the files that listing and searching read."""
    from mpr.conversations.model import calls_in, request_of
    from mpr.conversations.readers import read_logs
    from mpr.conversations.recorded import FORMAT, RecordedTurn
    from mpr.conversations.store import Conversations

    store = Conversations(root)
    for each in islice(cycle(read_logs(source)), size):
        path, events = store.claim("default", None), each["events"]
        store.save(
            path, RecordedTurn(format=FORMAT, previous=None, gap=False, events=events, own=0)
        )
        listing = {"time": f"{path.parent.name}T12:00:00+00:00", "actor": "", "rules": []}
        listing |= {"request": request_of(each)[:300], "previous": None, "thread": None}
        listing |= {"tools": sorted({call["name"] for call in calls_in(events)})}
        store.add_to_index(path, listing | {"passed": each.get("passed")})
    return root


async def in_the_app(path: Path, began: float) -> None:
    from mpr.process import collect_less_often

    import_module("mpr.cli")
    collect_less_often()  # As the command does.
    from debugger import drawn

    from mpr.debugger.conversations.app import Reviewer
    from mpr.debugger.opening import open_conversations

    view = open_conversations(path, {})
    app = Reviewer(view)

    async def until(name: str, since: float, done: Callable[[], object]) -> None:
        while not done():
            await asyncio.sleep(0.01)
        await drawn(app)
        print(f"  {name}: {time.time() - since:.2f} s", flush=True)

    async with app.run_test(size=(120, 40)):
        screen = app.screen
        await until("mpr debug, to the first rows", began, lambda: screen.rows)
        await until(
            "to all rows", began, lambda: view.loaded and len(screen.rows) == len(view.rows)
        )
        for name, word in zip(("a search at once", "the next search"), WORDS, strict=True):
            before, start, screen.search.value = screen.rows, time.time(), word
            await until(name, start, lambda before=before: screen.rows is not before)


def measure(name: str, path: Path) -> None:
    print(name, flush=True)
    subprocess.run([sys.executable, __file__, path, "--app", str(time.time())], check=True)
    for flags in ([], ["--search", WORDS[0]]):
        began, command = time.time(), [sys.executable, "-m", "mpr", "show", path, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"  {' '.join(['mpr show', *flags])}: {time.time() - began:.2f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--conversations", type=int, default=10_000)
    parser.add_argument("--app", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.app:
        asyncio.run(in_the_app(options.log, options.app))
    else:
        with tempfile.TemporaryDirectory() as folder:
            size = options.conversations
            log = write_log(options.log, Path(folder, "log.jsonl"), size)
            measure(f"a log of {size:,} conversations, {log.stat().st_size / 1e6:.0f} MB", log)
            measure("as recorded turns", write_turns(options.log, Path(folder, "turns"), size))
