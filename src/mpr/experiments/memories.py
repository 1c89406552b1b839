"""Where an experiment keeps its memories: in its folder, or on a Chroma server for Ray."""

from pathlib import Path
from uuid import uuid4

from mpr.errors import InputError
from mpr.experiments.folder import memory_path, write_file
from mpr.experiments.plan import Plan
from mpr.memory.store.memory import RuleMemory
from mpr.spec import MemorySpec

NAMESPACE = "namespace.txt"
"""Holds the start of its namespaces' names, in an experiment whose memories are on a server."""


class Memories:
    def __init__(self, plan: Plan, out: Path) -> None:
        """Refuses now what would otherwise stop the experiment hours later. It writes nothing."""
        self._plan, self._out, self._file = plan, out, out / NAMESPACE
        methods = [part.method for part in plan.parts]
        trains = any(method.training for method in methods)
        needed = any(method.rules != "none" or method.placebo_for for method in methods)
        on_server = bool(plan.ray and needed) or (trains and self._file.exists())
        self._server = (plan.config.memory or "") if on_server else None
        if self._server is not None and "://" not in self._server:
            why = "With --ray" if plan.ray else f"{out} was begun with --ray, so"
            raise InputError(
                f"{why} the experiment keeps its memories on a Chroma server. "
                "Pass --memory http://HOST:PORT; `chroma run` starts one."
            )
        if plan.ray and needed and any(out.glob("seed-*/memory")):
            raise InputError(
                f"{out} keeps its memories in folders, which Ray's nodes cannot share. "
                "Go on without --ray, or use another --out."
            )
        for method in methods:
            if plan.ray and method.rules == "memory" and "://" not in (method.path or "://"):
                raise InputError(
                    f"Ray's nodes cannot share the folder {method.path}. Move its rules to the "
                    "server with `mpr rules export` and `mpr rules import`, and name its URL."
                )

    def trained(self, seed: int, training: str, frozen: bool) -> MemorySpec:
        if self._server is None:
            path = memory_path(self._out, seed, training)
            return MemorySpec(str(path), embedder=self._plan.config.embedder, frozen=frozen)
        return self._on_server(f"seed-{seed}/{training}", frozen)

    def reachable(self, memory: RuleMemory) -> RuleMemory | MemorySpec:
        """A given memory, a pack or a placebo, in a form that every player can open."""
        if not self._plan.ray:
            return memory
        if memory.location is not None:
            embedder = self._plan.config.embedder
            return MemorySpec(str(memory.location), memory.namespace, embedder, frozen=True)
        name = f"given/{memory.snapshot().version}"
        self._on_server(name, frozen=False).open().write(memory.rules())
        return self._on_server(name, frozen=True)

    def _on_server(self, name: str, frozen: bool) -> MemorySpec:
        assert self._server
        if not self._file.exists():
            write_file(self._file, f"experiment-{uuid4().hex[:12]}\n")
        namespace = f"{self._file.read_text(encoding='utf-8').strip()}/{name}"
        return MemorySpec(self._server, namespace, self._plan.config.embedder, frozen)
