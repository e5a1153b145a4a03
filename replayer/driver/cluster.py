"""Shards a replay over a Ray cluster. Every node must see the two traces at the same paths."""

import heapq
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rolltape.recorder.worker.kernels import kernel_variables
from rolltape.replayer.driver.plan import Task
from rolltape.replayer.driver.process import POLL_SECONDS, Crash, run_task
from rolltape.replayer.driver.selection import Selected
from rolltape.traces.errors import RolltapeError
from rolltape.traces.storage.layout import REPORTS_FOLDER

# A local cluster listens on the loopback interface only, and reports to nobody.
_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# What steers an engine and its build. A cluster that is already up has not inherited these from the user's shell.
_FORWARDED = re.compile(r"(VLLM_(?!HOST_IP$|PORT$)|HF_|UV_|ROLLTAPE_CACHE$|ROLLTAPE_GROUP$).*")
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
        self._ray = ray
        self._selected = selected
        self._workers = workers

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

    def call(self, function: Callable[..., Any], *arguments: Any, seconds: float | None) -> Any:
        """On a node with a GPU, if there is any."""
        gpus = int("GPU" in self._ray.cluster_resources())
        remote = self._ray.remote(num_gpus=gpus, max_retries=0, max_calls=1)(_call_on_node)
        reference = remote.remote(_variables(), function, *arguments)
        try:
            return self._ray.get(reference, timeout=seconds)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
        finally:
            self._ray.cancel(reference, force=True)

    def _submit(self, task: Task) -> Iterator[tuple[Any, Task]]:
        available = int(self._ray.cluster_resources().get("GPU", 0))
        gpus = _gpus_per_engine(task) if available else 0
        nodes = [int(node["Resources"].get("GPU", 0)) for node in self._ray.nodes() if node["Alive"]]
        if gpus > max(nodes):
            raise RolltapeError(
                f"the engine needs {gpus} GPUs on one node, and the cluster's largest has {max(nodes)}. Lower "
                "tensor_parallel_size or pipeline_parallel_size with --set. To span nodes with one engine, leave out "
                "--ray and pass --set distributed_executor_backend=ray."
            )

        room = sum(count // gpus for count in nodes) if gpus else 1
        # Ray's own retry would write the shard's first rollouts twice.
        remote = self._ray.remote(num_gpus=gpus, max_retries=0, max_calls=1)(_run_on_node)
        for ids in shard(task.job.ids, self._selected, self._workers or room):
            yield remote.remote(task.only(ids), _variables()), task.only(ids)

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


def is_already_up() -> bool:
    """Otherwise `connected` starts a cluster on this machine."""
    return bool(os.environ.get("RAY_ADDRESS") or ("ray" in sys.modules and sys.modules["ray"].is_initialized()))


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _FORWARDED.fullmatch(name)} | kernel_variables()


def _call_on_node(variables: dict[str, str], function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ.update(variables)
    return function(*arguments)


def _gpus_per_engine(task: Task) -> int:
    if task.job.backend != "vllm":
        return int(task.job.backend == "reference")
    tensor, pipeline = (task.job.arguments.get(f"{kind}_parallel_size") or 1 for kind in ("tensor", "pipeline"))
    return int(tensor) * int(pipeline)


def _run_on_node(task: Task, variables: dict[str, str]) -> Crash | RolltapeError | None:
    os.environ.update(variables)
    if not (Path(task.job.output) / REPORTS_FOLDER).is_dir():
        return RolltapeError(f"{os.uname().nodename} cannot see {task.job.output}. Write to a shared file system.")
    try:
        return run_task(task)
    except RolltapeError as error:
        return error
