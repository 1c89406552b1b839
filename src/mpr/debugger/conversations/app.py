"""`mpr debug` on conversations."""

from mpr.debugger.conversations.list_screen import ListScreen
from mpr.debugger.conversations.listing import ConversationsView
from mpr.debugger.conversations.sources import Row
from mpr.debugger.screens import Terminal


class Reviewer(Terminal):
    def __init__(self, view: ConversationsView, row: Row | None = None) -> None:
        super().__init__()
        self.view, self.row = view, row

    async def on_mount(self) -> None:
        first = ListScreen(self.view)
        await self.push_screen(first)
        if row := self.row:
            first.attempt(lambda: first.open(row))
