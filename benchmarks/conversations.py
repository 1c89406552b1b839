"""How fast the debugger opens and searches many conversations.

    python benchmarks/conversations.py LOG [--conversations 10000] [--turns 1000000]

LOG is a log in the plain format. Its conversations are repeated under new ids, once as a log and
once as recorded turns. Each measurement is a new process, so starting Python and importing count.
"""

import argparse
import asyncio
import json
import os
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
    """Each conversation is saved once. Its row is then copied in SQL, which is much quicker."""
    import sqlalchemy as sa

    from mpr import sql
    from mpr.conversations.readers import read_logs
    from mpr.conversations.store import ConversationStore
    from mpr.conversations.tables import turns, uses

    store, saved = ConversationStore(root), 0
    for each in islice(read_logs(source), size):
        store.save("default", each)
        saved += 1
    with sql.writing(store.engine) as db:
        for first in range(saved, size, saved):
            for table, key in ((turns, turns.c.seq), (uses, uses.c.turn)):
                new = {name: turns.c[name] + f"-{first}" for name in ("id", "task", "branch")}
                new[key.name] = key + first
                copies = sa.select(*(new.get(column.name, column) for column in table.c))
                copies = copies.where(key <= min(saved, size - first))
                db.execute(table.insert().from_select(list(table.c), copies))
    store.close()
    return root


async def in_the_app(path: Path, began: float) -> None:
    import_module("mpr.cli")
    from debugger import drawn

    from mpr.debugger.app import Debugger
    from mpr.debugger.sources import open_conversations

    app = Debugger(open_conversations(path, {}))

    async def until(name: str, since: float, done: Callable[[], object]) -> None:
        while not done():
            await asyncio.sleep(0.01)
        await drawn(app)
        print(f"  {name}: {time.time() - since:.2f} s", flush=True)

    async with app.run_test(size=(120, 40)):
        screen = app.screen
        await until("mpr debug, to the first rows", began, lambda: screen.rows)
        await until("to the totals", began, lambda: screen.headline)
        for name, word in zip(("a search at once", "the next search"), WORDS, strict=True):
            start, screen.headline, screen.search.value = time.time(), "", word
            await until(name, start, lambda: screen.headline)


def measure(name: str, path: Path) -> None:
    print(name, flush=True)
    subprocess.run([sys.executable, __file__, path, "--app", str(time.time())], check=True)
    for words in (["show"], ["show", "--search", WORDS[0]], ["impact"]):
        began, command = time.time(), [sys.executable, "-m", "mpr", *words, path]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        cost = f"{time.time() - began:.2f} s, {usage.ru_maxrss / 1024:.0f} MB"
        print(f"  mpr {' '.join(words)}: {cost}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--conversations", type=int, default=10_000)
    parser.add_argument("--turns", type=int, default=10_000)
    parser.add_argument("--app", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.app:
        asyncio.run(in_the_app(options.log, options.app))
    else:
        with tempfile.TemporaryDirectory() as folder:
            size = options.conversations
            log = write_log(options.log, Path(folder, "log.jsonl"), size)
            measure(f"a log of {size:,} conversations, {log.stat().st_size / 1e6:.0f} MB", log)
            recorded = write_turns(options.log, Path(folder, "turns"), options.turns)
            measure(f"{options.turns:,} recorded turns", recorded)
