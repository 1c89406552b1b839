"""Runs `mpr` commands as real processes, each forked from one that has paid for the imports."""

import gc
import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from uuid import uuid4


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.003)
    return found


class Command:
    """`mpr ARGUMENTS`, started in `folder`. `limits` maps an RLIMIT name to its value."""

    def __init__(self, folder, *arguments, env=(), limits=()):
        self._files = Path(folder) / ".commands" / uuid4().hex
        self._files.mkdir(parents=True)
        order = [str(self._files), str(folder), list(map(str, arguments)), dict(env), dict(limits)]
        parent = _parent()
        print(json.dumps(order), file=parent.stdin, flush=True)
        self.pid = int(parent.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        wait_for(lambda: self.ended)

    @property
    def ended(self):
        return (self._files / "result").exists()

    @property
    def err(self):
        return (self._files / "2").read_text() if (self._files / "2").exists() else ""

    def signal(self, number):
        """To the whole group, as a terminal sends it."""
        if not self.ended:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)
        return self

    def wait(self, seconds=120):
        with self:
            wait_for(lambda: self.ended, seconds)
        self.code = int((self._files / "result").read_text())
        assert "Traceback" not in self.err, self.err
        return self

    def summary(self, code=0):
        assert self.wait().code == code, self.err
        return json.loads((self._files / "1").read_text())


@cache
def _parent():
    """It ends when its stdin does, which is when the tests end."""
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, __file__], text=True, env=env, **pipes)


def _become(files, folder, arguments, env, limits):
    os.setsid()
    os.write(1, b"%d\n" % os.getpid())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (1, 2):
        os.dup2(os.open(f"{files}/{number}", os.O_WRONLY | os.O_CREAT), number)
    os.chdir(folder)
    os.environ.update(env)
    for name, value in limits.items():
        resource.setrlimit(getattr(resource, name), (value, value))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["mpr", *arguments]


def _serve():
    import chromadb  # noqa: F401
    import openai.resources.chat  # noqa: F401

    import mpr.cli.progress
    import mpr.runs.runner

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork():
            continue
        # This child stays to record how the command ended.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        order = json.loads(line)
        if not (pid := os.fork()):
            _become(*order)
            return mpr.cli.main()
        _, status = os.waitpid(pid, 0)
        draft = Path(order[0], "draft")
        draft.write_text(str(os.waitstatus_to_exitcode(status)))
        draft.replace(draft.with_name("result"))
        os._exit(0)
    return None


if __name__ == "__main__":
    _serve()
