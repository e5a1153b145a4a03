"""Numbers an engine's weight versions, however the trainer changes them.

No hook sees every kind of update, and on a GPU a write takes no time that could be noticed. So the weights themselves
are fingerprinted on both sides of any call in which the program can run code of its own. Always right before or after
a step: at any other time the engine may be asleep, with its weights unmapped, or halfway through an update. All
changes between two steps make one version.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from time import perf_counter
from typing import Any

from rolltape.recorder.status import REPORT, warn
from rolltape.recorder.vllm.settings import plain
from rolltape.recorder.worker.rpc import WorkerReport, hints
from rolltape.traces.secrets import scrub

# Routine fingerprints find writes by other threads and processes. They take this share of the engine's time, unless
# that puts them too far apart.
_ROUTINE_SHARE = 0.0002
_LONGEST_WAIT = 10.0
_LABEL_NAMES = ("weight_version", "model_version", "version", "global_steps", "global_step")


class LoraAdapters:
    """Notices when a LoRA adapter gets other weights: by its files before it is loaded, or by its digest afterwards."""

    def __init__(self) -> None:
        self.changed: dict[str, Any] | None = None  # since the last version
        self._described: dict[int, dict[str, Any]] = {}
        self._latest: dict[str, tuple[int, tuple[Any, ...]]] = {}  # each name's id and files
        self._digests: dict[int, str] = {}
        self._announced = set[int]()  # ids whose next digest is the change that their files showed
        self._reported: dict[int, str] = {}

    def requested(self, lora: Any, reloads: bool) -> bool:
        """Says whether it may have other weights. Under a known id, workers read the files only if it `reloads`."""
        number, name = int(lora.lora_int_id), str(lora.lora_name)
        if number in self._described and not reloads:
            return False

        stats = map(Path.stat, sorted(Path(lora.lora_path).glob("adapter_model*")))
        files = (str(lora.lora_path), *((stat.st_size, stat.st_mtime_ns) for stat in stats))

        is_new = number not in self._described
        last_number, last_files = self._latest.get(name, (number, files))
        self._described[number] = describe_adapter(lora)
        self._latest[name] = number, files

        if files != last_files:
            self.changed = self._described[number]
            self._announced.add(number)
        elif is_new and last_number in self._digests:
            # A new id takes an old name's place, so it is held against the weights that the name had.
            self._digests[number] = self._digests[last_number]
        return is_new or files != last_files

    def compare(self, digests: dict[int, str], after_step: bool) -> None:
        for number, digest in digests.items():
            if self._digests.get(number, digest) != digest and number not in self._announced:
                self.changed = self._described.get(number, {"id": number})
        self._digests |= digests
        if after_step:
            self._announced.clear()

    def unreported(self) -> list[dict[str, Any]]:
        """Those whose digest the trace does not have yet."""
        ready = self._digests.keys() & self._described.keys() - self._announced
        new = {number: self._digests[number] for number in ready if self._reported.get(number) != self._digests[number]}
        self._reported |= new
        return [self._described[number] | {"digest": digest} for number, digest in new.items()]


class WeightVersions:
    def __init__(
        self,
        probe: Callable[[], WorkerReport],
        emit: Callable[..., None],
        describe: Callable[[WorkerReport], None],
        caches_prefixes: bool,
    ) -> None:
        self.version = 0
        self._probe = probe
        self._emit = emit
        self._describe = describe
        self._caches_prefixes = caches_prefixes

        self._first: WorkerReport | None = None
        self._known = WorkerReport()
        self._adapters = LoraAdapters()
        self._cache_used = False
        self._running = 0
        # The head's dtype, and an adapter that a request brings, show only once a step has run.
        self._looks_after_step = True

        # Since the last fingerprint:
        self._steps = 0
        self._was_called = False
        self._via: str | None = None
        self._label: str | None = None
        self._declared: int | None = None
        self._loads = hints.loads
        self._next_routine = 0.0

    def before_call(self) -> None:
        """The program is about to run code of its own. What the steps so far ran on is settled first."""
        if self._steps > 1 and not self._was_called:
            self._check()
        self._was_called = True

    def after_call(self, via: str | None, *arguments: Any) -> None:
        """Notes code that may have changed the weights, and the trainer's label for them if its call carries one."""
        self._was_called = True
        self._via = via or self._via
        self._label = next(filter(None, map(_label_in, arguments)), self._label)

    def label(self, label: object) -> None:
        """Names the weights that the next step uses."""
        self._label = str(label)

    def declare(self, version: int) -> None:
        """A replay repeats the recording's updates under the recording's numbers."""
        self._declared = version
        self.after_call("replay")

    def adapter_requested(self, lora: Any, reloads: bool) -> None:
        if self._adapters.requested(lora, reloads):
            self._looks_after_step = True
            self.after_call("lora" if self._adapters.changed else None)

    def cache_reset(self, succeeded: bool) -> None:
        self._cache_used &= not succeeded
        self._emit("cache_reset", succeeded=succeeded)

    def before_step(self, running: int) -> None:
        """`running` is how many rollouts held KV when the engine began to schedule the step."""
        self._running = running
        # After an idle spell there is no pipeline to drain, and another process may have written meanwhile.
        prompted = self._was_called or not running or self._label or hints.label or hints.loads != self._loads
        if prompted or perf_counter() >= self._next_routine:
            self._check()
            # Given through a call, in a worker, or in this process.
            if label := self._label or hints.label:
                self._emit("label", label=scrub(label))
            self._was_called = False
            self._via = self._label = hints.label = None
        self._steps += 1

    def after_step(self) -> None:
        self._cache_used = True
        if self._looks_after_step and self._first and not self._was_called:
            self._looks_after_step = False
            self._check(after_step=True)

    def _check(self, after_step: bool = False) -> None:
        began = perf_counter()
        report = self._known if self._known.failure else self._probe()
        if not self._first:
            self._begin(report)
        elif report.failure and not self._known.failure:
            raise RuntimeError(f"the weights could not be read: {report.failure}")
        elif report.head_dtype and not self._first.head_dtype:
            self._first = replace(self._first, head_dtype=report.head_dtype)
            self._describe(self._first)

        self._adapters.compare(report.adapters, after_step)
        self._count_version(report)
        for adapter in self._adapters.unreported():
            self._emit("adapter", **adapter)

        self._known = report
        self._label = report.label or self._label
        self._steps = 0
        self._loads = hints.loads

        ended = perf_counter()
        self._next_routine = ended + min((ended - began) / _ROUTINE_SHARE, _LONGEST_WAIT)

    def _begin(self, report: WorkerReport) -> None:
        if report.failure:
            warn(f"weight updates are NOT being tracked: {report.failure}. {REPORT}")
        self._first = self._known = report
        self._describe(report)

    def _count_version(self, report: WorkerReport) -> None:
        known, adapter = self._known, self._adapters.changed
        written = (report.fingerprints, report.part_digests) != (known.fingerprints, known.part_digests)
        changed = written or bool(adapter)
        loaded = report.loads != known.loads
        if not (changed or loaded or self._declared is not None):
            return

        self.version = self.version + 1 if self._declared is None else self._declared
        prefix_cache_kept = self._caches_prefixes and self._cache_used
        # The step before this one began on the old weights, or the change comes with this step's own requests.
        is_exact = self._steps <= 1 or self._declared is not None or (self._was_called and not (written or loaded))

        self._emit(
            "weights",
            via=self._via or ("load_weights" if loaded else "fingerprint"),
            exact=is_exact,
            changed=changed,
            weights_digest=report.weights_digest,
            part_digests=report.part_digests,
            running=self._running,
            cache_cleared=not self._cache_used,
            prefix_cache_kept=prefix_cache_kept,
            cached_kv_outlived=prefix_cache_kept or self._running > 0,
            **({"lora": adapter} if adapter else {}),
        )
        self._adapters.changed = self._declared = None


def describe_adapter(lora: Any) -> dict[str, Any]:
    return dict(scrub(plain({"name": lora.lora_name, "id": lora.lora_int_id, "path": lora.lora_path})))


def _label_in(argument: Any) -> str | None:
    """Trainers pass their version as a keyword, in a request object, or in that object's JSON."""
    if isinstance(argument, str) and argument.startswith("{"):
        with suppress(ValueError):
            argument = json.loads(argument)

    members = argument if isinstance(argument, dict) else getattr(argument, "__dict__", {})
    return next((str(members[name]) for name in _LABEL_NAMES if isinstance(members.get(name), Integral | str)), None)
