"""Drives the terminal app, and reads its screen."""

import asyncio
import time

from mpr.debugger.app import Debugger
from mpr.debugger.runs import RunView
from mpr.debugger.sources import open_conversations


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    def paste(self, text):
        """Into the field that has the focus, in place of what it holds. Keys are slow."""
        field = self.app.focused
        setattr(field, "value" if hasattr(field, "value") else "text", text)

    async def press(self, *keys):
        """What the screen then shows, with its spaces squeezed."""
        await self.pilot.press(*keys)
        for _ in range(2):  # Finished work may open a screen that starts more.
            while any(not each.is_finished for each in self.app.workers):
                await asyncio.sleep(0.01)
            await self.pilot.pause()
        strips = self.app.screen._compositor.render_strips()
        return " ".join(" ".join(strip.text for strip in strips).split())

    async def wait_for(self, text, seconds=60):
        """For what the app does on a timer, which skips ticks on a busy machine."""
        deadline = time.monotonic() + seconds
        while text not in (shown := await self.press()):
            assert time.monotonic() < deadline, shown
            await asyncio.sleep(0.05)


def drive(path, script, size=(140, 50), episode=None):
    view = RunView(path)
    _run(Debugger(view, episode and view.episode(episode)), script, size)


def review(path, script, size=(100, 40), **flags):
    _run(Debugger(open_conversations(path, flags, by="ana")), script, size)


def _run(app, script, size):
    async def main():
        async with app.run_test(size=size) as pilot:
            await script(User(pilot))

    asyncio.run(main())
