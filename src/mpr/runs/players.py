"""Playing jobs side by side in this process. Threads suffice: they wait for the model."""

import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from queue import SimpleQueue
from typing import cast

from mpr.graphs.agent import agent_graph
from mpr.nodes.context import Context
from mpr.nodes.state import Job, JobInput
from mpr.records import Episode


class Abandoned(Exception):
    """Nobody is waiting for this episode any more."""


def acts_locally(context: Context) -> bool:
    """The local model has one slot. Episodes that took turns in it would only wait for each other,
    and have their prompts read again."""
    return not isinstance(context.actor, str) and context.actor.local


class LocalPlayer:
    def __init__(
        self, context: Context, workers: int = 1, on_step: Callable[[], None] | None = None
    ):
        self._graph = agent_graph(lambda _: context, input_schema=JobInput, checkpointer=False)
        self._workers = 1 if acts_locally(context) else workers
        self._on_step = on_step
        self._abandoned = False
        context.on_step = self._stepped

    def play(self, job: Job) -> Episode:
        return cast(Episode, self._graph.invoke({"job": job})["episode"])

    def __call__(self, jobs: Iterable[Job]) -> Iterator[Episode]:
        ended: SimpleQueue[Episode | BaseException] = SimpleQueue()
        waiting, in_flight = iter(jobs), 0
        failure: BaseException | None = None
        self._abandoned = False
        try:
            while True:
                for job in islice(waiting, 0 if failure else self._workers - in_flight):
                    # A daemon, so that Ctrl-C does not wait for a model's reply.
                    threading.Thread(target=self._work, args=(job, ended), daemon=True).start()
                    in_flight += 1
                if not in_flight:
                    break
                result = ended.get()
                in_flight -= 1
                if isinstance(result, BaseException):
                    failure = failure or result
                else:
                    yield result
        finally:
            self._abandoned = in_flight > 0
        if failure:
            raise failure

    def _work(self, job: Job, ended: "SimpleQueue[Episode | BaseException]") -> None:
        try:
            ended.put(self.play(job))
        except BaseException as error:
            ended.put(error)

    def _stepped(self) -> None:
        if self._abandoned:
            raise Abandoned
        if self._on_step:
            self._on_step()
