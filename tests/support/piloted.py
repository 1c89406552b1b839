"""Drives the terminal app, and reads its screen."""

import asyncio

from mpr.debugger.app import Debugger
from mpr.debugger.conversations.app import Reviewer
from mpr.debugger.opening import open_conversations
from mpr.debugger.run_view import RunView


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
            await self.app.workers.wait_for_complete()
            await self.pilot.pause()
        strips = self.app.screen._compositor.render_strips()
        return " ".join(" ".join(strip.text for strip in strips).split())


def drive(path, script, size=(140, 50), episode=None):
    view = RunView(path)
    _run(Debugger(view, episode and view.episode(episode)), script, size)


def review(path, script, size=(100, 40), **flags):
    _run(Reviewer(open_conversations(path, flags, by="ana")), script, size)


def _run(app, script, size):
    async def main():
        async with app.run_test(size=size) as pilot:
            await script(User(pilot))

    asyncio.run(main())
