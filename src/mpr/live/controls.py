"""What a host can ask of a guarded agent outside its runs."""

from collections.abc import Iterable
from pathlib import Path
from uuid import UUID

from langchain_core.tools import BaseTool

from mpr.live.arguments import tools_of
from mpr.live.offload import offload
from mpr.live.supervisor import Supervisor
from mpr.memory.store.memory import RuleMemory
from mpr.records import Decision, Json


class Controls:
    supervisor: Supervisor

    def feedback(
        self,
        run_id: str | UUID,
        *,
        passed: bool,
        comment: str = "",
        namespace: str | None = None,
        thread: bool = False,
    ) -> list[Decision]:
        """Judge a recorded turn, and learn from it if it failed. A repeat is harmless.

        With `thread`, the verdict is about all turns up to that one, and the id may be a thread's.
        """
        return self.supervisor.feedback(run_id, passed, comment, namespace, thread)

    async def afeedback(
        self,
        run_id: str | UUID,
        *,
        passed: bool,
        comment: str = "",
        namespace: str | None = None,
        thread: bool = False,
    ) -> list[Decision]:
        return await offload(self.supervisor.feedback, run_id, passed, comment, namespace, thread)

    def memory(self, namespace: str | None = None) -> RuleMemory:
        """The rules, to list, add, approve or retire."""
        tenants = self.supervisor.tenants
        return tenants.memory(tenants.named(namespace))

    def misfits(
        self, tools: Iterable[BaseTool | Json], namespace: str | None = None
    ) -> dict[str, str]:
        """By rule id: why a rule does not fit these tools, such as a misspelt argument."""
        tenants = self.supervisor.tenants
        rulebook = tenants.rules(tenants.named(namespace), fresh=True)[1]
        return {rule.id: fault for rule, fault in rulebook.misfits(tools_of(tools))}

    def conversation(self, run_id: str | UUID, namespace: str | None = None) -> Path:
        """A turn's run folder, for `mpr show`, `mpr debug` and `mpr report`."""
        supervisor = self.supervisor
        supervisor.expire_if_due()
        return supervisor.conversations.find(supervisor.tenants.named(namespace), str(run_id))

    def expire(self) -> None:
        """Delete the conversations, of every namespace, that are past the retention period."""
        self.supervisor.conversations.expire(self.supervisor.options.retention_days)

    def purge(self, namespace: str | None = None) -> None:
        """Delete a namespace's conversations, rules and evidence. There is no way back."""
        self.supervisor.purge(namespace)
