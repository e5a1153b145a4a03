"""Asks an engine's workers about their weights, whether or not they can import rolltape."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from rolltape.recorder import hooks, status
from rolltape.recorder.worker import digests, kernels, probe
from rolltape.traces import identity

# Workers on other machines may lack rolltape, so these travel as code. They import nothing else of ours at run time.
_SENT_MODULES = [probe, digests, kernels, hooks, status, identity]


@dataclass
class UpdateHints:
    """What this process was told about its weights since it began. A probe that runs here reads and writes it."""

    loads: int = 0
    label: str | None = None


hints = UpdateHints()


@dataclass(frozen=True)
class WorkerReport:
    # One for each worker, of all its tensors. They are comparable only within one engine.
    fingerprints: tuple[int, ...] = ()
    loads: int = 0
    label: str | None = None
    adapters: dict[int, str] = field(default_factory=dict)  # digests, by id
    head_dtype: str | None = None  # known once a step has run
    weights_digest: str | None = None
    part_digests: str | None = None
    runner: str | None = None
    device: str | None = None
    kernels: dict[str, str] = field(default_factory=dict)
    failure: str | None = None


class Workers:
    def __init__(self, call: Callable[..., list[Any]], hold_whole_model: bool) -> None:
        """`call(method, args=...)` gives each worker's reply."""
        self._call = call
        self._hold_whole_model = hold_whole_model
        self._replies: list[dict[str, Any]] = []
        self._has_probe = False

    def run(self, function: Callable[[Any], object]) -> str | None:
        """Runs a function of one of the sent modules on each worker, and returns the first error if there is one."""

        # Nested, so that it is sent as code too. An exception would leave other workers' replies in vLLM's queues.
        def contained(worker: Any, code: bytes) -> str | None:
            try:
                pickle.loads(code)(worker)
            except Exception as error:
                return repr(error)
            return None

        return next(filter(None, self._call(contained, args=(_as_code(function),))), None)

    def report(self) -> WorkerReport:
        if not self._has_probe and (failure := self.run(probe.install)):
            return WorkerReport(failure=failure)
        self._has_probe = True

        known = [[reply["fingerprint"], reply["loads"]] for reply in self._replies]
        replies = self._call(probe.METHOD, args=(known,))
        if failure := _first(replies, "failure"):
            return WorkerReport(failure=failure)

        # A worker leaves out the costlier part of its reply while its weights are the known ones.
        self._replies = [old | new for old, new in zip(self._replies or replies, replies, strict=True)]
        return self._merged(self._replies)

    def _merged(self, replies: list[dict[str, Any]]) -> WorkerReport:
        """The first worker describes the engine, but an update may reach only a later pipeline stage or expert."""
        first = replies[0]
        shards = [reply["shard_sums"] for reply in replies] if self._hold_whole_model else []
        return WorkerReport(
            fingerprints=tuple(reply["fingerprint"] for reply in replies),
            loads=first["loads"],
            label=_first(replies, "label"),
            adapters=first["adapters"],
            head_dtype=_first(replies, "head_dtype"),
            weights_digest=first["weights_digest"],
            part_digests=identity.join_parts(first["corners"] | digests.of_shards(shards)),
            runner=first["runner"],
            device=first["device"],
            kernels=first["kernels"],
        )


def workers_of(executor: Any, config: Any) -> Workers:
    # Data-parallel engines divide the experts among them.
    is_divided = runs_in_lockstep(config) or config.parallel_config.data_parallel_size > 1
    return Workers(executor.collective_rpc, hold_whole_model=not is_divided)


def runs_in_lockstep(config: Any) -> bool:
    """Under torchrun each rank has a scheduler and an executor of its own, and all must come to the same tokens."""
    parallel = config.parallel_config
    return bool(parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1)


def _first(replies: list[dict[str, Any]], name: str) -> Any:
    return next((reply[name] for reply in replies if reply.get(name)), None)


def _as_code(function: Callable[[Any], object]) -> bytes:
    cloudpickle = import_module("cloudpickle")  # vLLM brings it
    for module in _SENT_MODULES:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    finally:
        for module in _SENT_MODULES:
            cloudpickle.unregister_pickle_by_value(module)
