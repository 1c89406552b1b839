"""Drives the terminal app, and reads its screen."""

import asyncio

from mpr.debugger.app import Debugger
from mpr.debugger.run_view import RunView


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    async def press(self, *keys):
        """What the screen then shows, with its spaces squeezed."""
        await self.pilot.press(*keys)
        await self.app.workers.wait_for_complete()
        await self.pilot.pause()
        await self.pilot.pause()
        strips = self.app.screen._compositor.render_strips()
        return " ".join(" ".join(strip.text for strip in strips).split())


def drive(path, script, size=(140, 50), episode=None):
    async def main():
        view = RunView(path)
        async with Debugger(view, episode and view.episode(episode)).run_test(size=size) as pilot:
            await script(User(pilot))

    asyncio.run(main())
