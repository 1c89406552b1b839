"""Playing jobs on a Ray cluster. The driver alone writes to the run folder and the memory."""

import logging
import os
import socket
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from importlib.util import find_spec
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

from mpr.errors import EpisodeError, InputError, MprError, StorageError
from mpr.models.budget import Budget
from mpr.nodes.context import Context
from mpr.nodes.state import Job
from mpr.records import Episode, Usage, calls_of
from mpr.runs.runner import LocalPlayer, acts_locally

CORES_A_PROCESS = 4
"""One for the episodes' threads, and the rest for an environment's own processes."""
KNOCK_SECONDS = 5
# No CPU, so that a busy cluster cannot leave it waiting. With no resource at all, Ray would route
# its start through a random node, which may just have died.
_SMALL: dict[str, Any] = {"num_cpus": 0, "memory": 2**20}


class RayPlayer:
    """Keeps `workers` episodes in flight, spread over the nodes that are up when it starts."""

    def __init__(self, address: str, context: Context, workers: int) -> None:
        if context.memory is not None and "://" not in str(context.memory.location):
            raise InputError(
                "With --ray, the memory must be on a Chroma server, since a folder is not safe to "
                "share between machines. Start one with `chroma run`, and pass --memory "
                "http://HOST:PORT. `mpr rules export` and `mpr rules import` move rules there."
            )
        self._context, self._workers = context, workers
        self._budget = context.budget or Budget()
        with ExitStack() as stack:
            # Ray prints its warnings to stdout, where they would spoil --json.
            stack.enter_context(redirect_stdout(sys.stderr))
            self._ray = _connect(address)
            stack.callback(self._ray.shutdown)  # Which ends this driver's actors.
            self.close = stack.pop_all().close
        self._hosts: list[Any] | None = None
        self._version: str | None = None

    def __call__(self, jobs: Iterable[Job]) -> Iterator[Episode]:
        # Before any job is taken, since taking one that is not replay-safe uses it up.
        hosts = self._ready_hosts()
        waiting, again = iter(jobs), deque[Job]()
        flying: dict[Any, tuple[Job, Any]] = {}
        failure: Exception | None = None
        while True:
            limit = len(hosts) if acts_locally(self._context) else self._workers
            free = max(0, limit - len(flying)) if hosts and not failure else 0
            for job in islice(_first(again, waiting), free):
                load = Counter(host for _, host in flying.values())
                host = min(hosts, key=load.__getitem__)
                flying[host.play.remote(job)] = job, host
            if not flying:
                break
            [ready], _ = self._ray.wait(list(flying))
            job, host = flying.pop(ready)
            try:
                episode = self._answer(ready, host)
            except MprError as error:
                failure = failure or error
                continue
            if episode is not None:
                for call in calls_of(episode):
                    self._budget.spend(call["usage"])
                yield episode
            elif self._context.traits.replay_safe:
                again.append(job)
        if failure or not hosts:
            raise failure or _no_hosts()

    def _ready_hosts(self) -> list[Any]:
        """The living hosts, each of which sees the memory as the driver does."""
        if self._hosts is None:
            self._hosts = self._start_hosts()
        while (version := self._context.snapshot().version) != self._version:
            asked = [(host.version.remote(), host) for host in self._hosts]
            seen = {self._answer(*each) for each in asked} - {None}
            if seen <= {version}:
                self._version = version
            elif self._context.snapshot().version == version:  # Else someone wrote meanwhile.
                raise StorageError(
                    "A Ray node sees another version of the memory than this machine. Give "
                    "--memory an address that means the same server on every node, and do not "
                    "change a memory while it is being evaluated."
                )
        if not self._hosts:
            raise _no_hosts()
        return self._hosts

    def _start_hosts(self) -> list[Any]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

        ray, budget, shared = self._ray, self._budget, None
        if budget.max_tokens is not None or budget.max_cost is not None:
            here = OnNode(ray.get_runtime_context().get_node_id(), soft=True)
            tally = ray.remote(Budget).options(scheduling_strategy=here, **_SMALL)
            shared = tally.remote(budget.max_tokens, budget.max_cost)
            spent = Usage(calls=0, input_tokens=budget.tokens, output_tokens=0, cost=budget.cost)
            _SharedBudget(shared).spend(spent)
        places = []
        for node in ray.nodes():
            if node["Alive"] and (cores := int(node["Resources"].get("CPU", 0))):
                count = 1 if acts_locally(self._context) else max(1, cores // CORES_A_PROCESS)
                places += [(number, node["NodeID"]) for number in range(count)]
        host = ray.remote(max_concurrency=self._workers + 1, **_SMALL)(_Host)
        hosts = self._hosts = [
            host.options(scheduling_strategy=OnNode(node, soft=False)).remote()
            for _, node in sorted(places)[: self._workers]
        ]
        for each in [(host.open.remote(self._context.reopen, shared), host) for host in hosts]:
            self._answer(*each)
        return hosts

    def _answer(self, promise: Any, host: Any) -> Any:
        """What a host returned, or None if it has died. Then it gets no more work."""
        errors = self._ray.exceptions
        try:
            return self._ray.get(promise)
        except errors.RayTaskError as error:
            cause = error.cause
            if isinstance(cause, InputError):
                raise InputError(f"On a Ray node: {cause}") from None
            raise EpisodeError(f"On a Ray node: {type(cause).__name__}: {cause}", True) from None
        except errors.RayError:
            assert self._hosts is not None
            with suppress(ValueError):
                self._hosts.remove(host)
            return None


class _Host:
    """A process on a node. It reads keys and tokens from that node's own environment."""

    def open(self, reopen: Callable[..., Context], budget: Any) -> None:
        self._context = reopen(budget=_SharedBudget(budget) if budget else None)
        self._player = LocalPlayer(self._context)

    def version(self) -> str:
        return self._context.snapshot().version

    def play(self, job: Job) -> Episode:
        return self._player.play(job)


class _SharedBudget(Budget):
    """Passes each call on to the cluster's one `Budget`, so that a cap holds as on one machine."""

    def __init__(self, actor: Any) -> None:
        super().__init__()
        self._actor = actor

    def admit(self, model: str, prices: tuple[float, float] | None) -> None:
        self._wait(self._actor.admit.remote(model, prices))

    def spend(self, usage: Usage) -> None:
        self._wait(self._actor.spend.remote(usage))

    def check(self) -> None:
        self._wait(self._actor.check.remote())

    def _wait(self, promise: Any) -> None:
        import ray

        try:
            ray.get(promise)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError:
            message = "The process that counts tokens has died. Repeat the command to go on."
            raise EpisodeError(message, final=True) from None


def _first(again: deque[Job], waiting: Iterator[Job]) -> Iterator[Job]:
    while job := (again.popleft() if again else next(waiting, None)):
        yield job


def _no_hosts() -> EpisodeError:
    return EpisodeError(
        "No Ray node with a CPU is left to play on. Check `ray status`, and that each node has "
        "this package. Finished episodes are safe: repeat the command to go on.",
        final=True,
    )


def _connect(address: str) -> Any:
    if find_spec("ray") is None:
        raise InputError("--ray needs: pip install 'meta-policy-reflexion[ray]'")
    if address != "auto":
        _knock(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Under `uv run`, Ray would upload the working folder, with any .env in it, to every node.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(
            f"Cannot join the Ray cluster at {address}: {error} "
            "Run the command on one of its nodes, with the same versions of Python and Ray."
        ) from error
    return ray


def _knock(address: str) -> None:
    """Ray itself retries a dead address for minutes, and takes `local` as an order to start."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port) or "@" in address:
        raise InputError("Write --ray as HOST:PORT, as `ray start --head` prints it, or as auto.")
    try:
        socket.create_connection((host, port), KNOCK_SECONDS).close()
    except OSError as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error.strerror or 'no answer'}). "
            "Start one with `ray start --head`, or correct --ray."
        ) from error
