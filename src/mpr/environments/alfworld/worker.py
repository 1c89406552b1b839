"""The worker process: `python -m mpr.environments.alfworld.worker HOST_PID GAMES_TO_KEEP`.

Only this process imports the engine, which is not thread-safe and rewrites `sys.argv`.
"""

import gc
import json
import os
import signal
import sys
import threading
import time
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpr.environments.alfworld.games import parse_id, read_game
from mpr.errors import InputError
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.environments.alfworld.engine import Engine


def main() -> None:
    # The engine makes many objects and few cycles, and looking for cycles slows its start.
    gc.set_threshold(50_000, 10, 10)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(int(sys.argv[1]),), daemon=True).start()
    # The engine prints, from C++ too, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    handlers = _handlers(int(sys.argv[2]))
    for line in sys.stdin.buffer:
        request = json.loads(line)
        try:
            reply = handlers[request.pop("op")](**request)
        except InputError as error:
            reply = {"refused": str(error)}
        except Exception as error:
            reply = {"failed": one_line(f"{type(error).__name__}: {error}", 300)}
        replies.write(json.dumps(reply) + "\n")
        replies.flush()


def _handlers(capacity: int) -> dict[str, Any]:
    """Each imports only what it needs."""

    @cache
    def engine() -> "Engine":
        from mpr.environments.alfworld.engine import Engine

        return Engine(capacity)

    def play(path: str, version: str, history: list[str], command: str | None) -> dict[str, Any]:
        return engine().game(Path(path), version).play(tuple(history), command)

    def practice(task: str) -> dict[str, Any]:
        from mpr.environments.alfworld.generator import generate

        return generate(parse_id(task), engine()).as_json()

    def translate(path: str) -> dict[str, Any]:
        from mpr.environments.alfworld.translation import prepare

        prepare(read_game(Path(path)))
        return {}

    return {"play": play, "practice": practice, "translate": translate}


def _exit_with(host: int) -> None:
    """A closed pipe is not enough: a fork of the host may hold it open, or the engine be busy."""
    while os.getppid() == host:
        time.sleep(0.5)
    os._exit(0)


if __name__ == "__main__":
    main()
