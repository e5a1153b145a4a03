"""Shards a replay over a Ray cluster. Every node must see the two traces at the same paths."""

import heapq
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rolltape.replayer.plan import Task
from rolltape.replayer.process import POLL_SECONDS, Crash, run_task
from rolltape.replayer.selection import Selected
from rolltape.traces.errors import RolltapeError
from rolltape.traces.schema import REPORTS_FOLDER

# A local cluster listens on the loopback interface only, and reports to nobody.
_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_QUIET = {"logging_level": "error", "log_to_driver": False}


def shard(ids: list[str], selected: dict[str, Selected], count: int) -> list[list[str]]:
    """At most `count` shards of about equal tokens. A group stays together, since it shares a cached prompt."""
    sizes = defaultdict[str, int](int)
    for name in ids:
        sizes[selected[name].group] += selected[name].tokens
    loads = [(0, number) for number in range(count)]
    places = {}
    for group in sorted(sizes, key=lambda group: -sizes[group]):
        load, places[group] = loads[0]
        heapq.heapreplace(loads, (load + sizes[group], places[group]))
    shards: list[list[str]] = [[] for _ in range(count)]
    for name in ids:
        shards[places[selected[name].group]].append(name)
    return list(filter(None, shards))


class Cluster:
    def __init__(self, ray: Any, selected: dict[str, Selected], workers: int | None) -> None:
        self._ray, self._selected, self._workers = ray, selected, workers

    def run(self, tasks: list[Task], tick: Callable[[], None]) -> list[Crash]:
        running = dict(started for task in tasks for started in self._submit(task))
        crashes = []
        try:
            while running:
                finished, _ = self._ray.wait(list(running), timeout=POLL_SECONDS)
                crashes += [crash for one in finished if (crash := self._outcome(one, running.pop(one)))]
                tick()
        finally:
            for reference in running:
                self._ray.cancel(reference, force=True)
        return crashes

    def _submit(self, task: Task) -> Iterator[tuple[Any, Task]]:
        available = int(self._ray.cluster_resources().get("GPU", 0))
        gpus = _gpus_per_engine(task) if available else 0
        if gpus > available:
            raise RolltapeError(
                f"the engine needs {gpus} GPUs and the cluster has {available}. Pass --set tensor_parallel_size=N."
            )
        # Ray's own retry would write the shard's first rollouts twice.
        remote = self._ray.remote(num_gpus=gpus, max_retries=0)(_run_on_node)
        for ids in shard(task.job.ids, self._selected, self._workers or (available // gpus if gpus else 1)):
            yield remote.remote(task.only(ids)), task.only(ids)

    def _outcome(self, reference: Any, task: Task) -> Crash | None:
        try:
            outcome: Crash | RolltapeError | None = self._ray.get(reference)
        except self._ray.exceptions.RayTaskError as error:
            raise RolltapeError(f"a Ray worker failed: {error.cause!r}. Every node needs this rolltape.") from None
        except self._ray.exceptions.RayError as error:
            return Crash(task, f"a Ray worker was lost ({type(error).__name__}).", was_ready=True)
        if isinstance(outcome, RolltapeError):
            raise outcome
        return outcome


@contextmanager
def connected(selected: dict[str, Selected], workers: int | None) -> Iterator[Cluster]:
    """The cluster that this process is already on, or the one at RAY_ADDRESS, or a local one for this replay."""
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        os.environ.update(_LOCAL | dict(os.environ))
    try:
        import ray
    except ImportError:
        raise RolltapeError("--ray needs Ray. Install it beside rolltape: pip install ray") from None
    if ray.is_initialized():
        yield Cluster(ray, selected, workers)
        return
    try:
        if address:
            ray.init(address, **_QUIET)
        else:
            # Even with the dashboard and usage statistics off, this process would query the cloud's metadata service.
            with patch("ray._private.node.Node.start_api_server"):
                ray.init("local", include_dashboard=False, object_store_memory=2**28, num_cpus=workers, **_QUIET)
    except (ConnectionError, ValueError) as error:
        raise RolltapeError(f"cannot reach Ray: {error} Check RAY_ADDRESS.") from None
    try:
        yield Cluster(ray, selected, workers)
    finally:
        ray.shutdown()


def _gpus_per_engine(task: Task) -> int:
    if task.job.backend != "vllm_backend":
        return int(task.job.backend == "reference")
    tensor, pipeline = (task.job.arguments.get(f"{kind}_parallel_size") or 1 for kind in ("tensor", "pipeline"))
    return int(tensor) * int(pipeline)


def _run_on_node(task: Task) -> Crash | RolltapeError | None:
    if not (Path(task.job.output) / REPORTS_FOLDER).is_dir():
        return RolltapeError(f"{os.uname().nodename} cannot see {task.job.output}. Write to a shared file system.")
    try:
        return run_task(task)
    except RolltapeError as error:
        return error
