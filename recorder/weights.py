"""Numbers an engine's weight versions, however the trainer changes them.

No single hook sees every kind of update, so the weights themselves are fingerprinted whenever one could have
happened. That is done only just before a step runs: at any other time the engine may be asleep, with its weights
unmapped, or halfway through an update. All changes between two steps make one version.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from time import perf_counter
from typing import Any

from rolltape.recorder.hooks import warn
from rolltape.recorder.plain import plain
from rolltape.recorder.probe import Facts, Fingerprints, signals
from rolltape.traces.secrets import scrub

# Routine fingerprints take this share of the engine's time, unless that puts them too far apart.
_ROUTINE_SHARE = 0.0002
_LONGEST_WAIT = 10.0
# Copying weights holds an engine up for longer than this between two steps.
_SHORTEST_UPDATE = 0.002
_LABEL_NAMES = ("weight_version", "model_version", "version", "global_steps", "global_step")


class WeightVersions:
    def __init__(
        self,
        probe: Callable[[Fingerprints], Facts],
        emit: Callable[..., None],
        on_first_step: Callable[[Facts], None],
        caches_prefixes: bool,
    ) -> None:
        self.version = 0
        self._probe = probe
        self._emit = emit
        self._on_first_step = on_first_step
        self._caches_prefixes = caches_prefixes
        self._known: Facts | None = None
        self._adapters: dict[int, tuple[Any, ...]] = {}
        self._cache_used = False
        # Since the last fingerprint:
        self._suspicion: str | None = None
        self._label: str | None = None
        self._changed_adapter: dict[str, Any] | None = None
        self._declared: int | None = None
        self._loads = signals.loads
        self._stepped_unchecked = False
        self._step_ended = self._next_routine = perf_counter()
        self._usual_gap = 0.0

    def suspect(self, via: str, *arguments: Any) -> None:
        """Notes a call that may change the weights, and the trainer's label for them if it carries one."""
        self._suspicion = via
        self._label = next(filter(None, map(_label_in, arguments)), self._label)

    def label(self, label: object) -> None:
        """Names the weights that the next step uses."""
        self._label = str(label)

    def declare(self, version: int) -> None:
        """A replay repeats the recording's updates under the recording's numbers."""
        self._declared = version
        self._suspicion = "replay"

    def adapter_loaded(self, lora: Any, reloads: bool) -> None:
        """An adapter keeps its id across updates; one counts only if the engine reads the changed files again."""
        if lora.lora_int_id in self._adapters and not reloads:
            return
        files = sorted(Path(lora.lora_path).glob("adapter_model*"))
        state = (lora.lora_path, *((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)))
        if self._adapters.setdefault(lora.lora_int_id, state) != state:
            self._adapters[lora.lora_int_id] = state
            self._changed_adapter = describe_adapter(lora)
            self._suspicion = "lora"

    def cache_reset(self, succeeded: bool) -> None:
        self._cache_used &= not succeeded
        self._emit("cache_reset", succeeded=succeeded)

    def step_ended(self) -> None:
        self._cache_used = True
        self._step_ended = perf_counter()

    def before_step(self, began: float, running: int) -> None:
        """`began` is when the engine started to schedule the step, and `running` how many rollouts then held KV."""
        gap = began - self._step_ended
        held_up = gap > _SHORTEST_UPDATE + 3.0 * self._usual_gap
        # A long gap raises it only a little, yet enough that an engine whose every gap is long is not always probed.
        self._usual_gap += (_SHORTEST_UPDATE * bool(running) if held_up else gap - self._usual_gap) / 16.0
        if signals.loads != self._loads:
            self._suspicion = self._suspicion or "load_weights"
        prompted = held_up or self._suspicion or self._label or signals.label
        if prompted or began >= self._next_routine:
            checking = perf_counter()
            self._check(running, exact=bool(prompted) or not self._stepped_unchecked)
            self._step_ended = perf_counter()
            self._next_routine = self._step_ended + min((self._step_ended - checking) / _ROUTINE_SHARE, _LONGEST_WAIT)
            self._stepped_unchecked = False
        else:
            self._stepped_unchecked = True

    def _check(self, running: int, exact: bool) -> None:
        known = self._known or self._first_facts()
        facts = self._probe(known.fingerprints) if self._known and not known.failure else known
        if facts.failure and not known.failure:
            raise RuntimeError(f"the weights could not be read: {facts.failure}")
        # The probe leaves the digests out while the first worker's weights are the known ones.
        described = known if facts.fingerprints[:1] == known.fingerprints[:1] else facts
        self._known = replace(described, fingerprints=facts.fingerprints, label=None, loads=facts.loads)
        changed = facts.fingerprints != known.fingerprints or bool(self._changed_adapter)
        if changed or facts.loads != known.loads or self._declared is not None:
            self.version = self.version + 1 if self._declared is None else self._declared
            prefix_cache_kept = self._caches_prefixes and self._cache_used
            self._emit(
                "weights",
                via=self._suspicion or "fingerprint",
                exact=exact,
                changed=changed,
                weights_digest=self._known.weights_digest,
                part_digests=self._known.part_digests,
                running=running,
                cache_cleared=not self._cache_used,
                prefix_cache_kept=prefix_cache_kept,
                cached_kv_outlived=prefix_cache_kept or running > 0,
                **({"lora": self._changed_adapter} if self._changed_adapter else {}),
            )
        # Given in a worker, through a call, or in this process.
        if label := facts.label or self._label or signals.label:
            self._emit("label", label=scrub(label))
        self._suspicion = self._label = self._changed_adapter = self._declared = signals.label = None
        self._loads = signals.loads

    def _first_facts(self) -> Facts:
        facts = self._probe(())
        if facts.failure:
            warn(f"weight updates are NOT being tracked: {facts.failure}")
        self._on_first_step(facts)
        return facts


def describe_adapter(lora: Any) -> dict[str, Any]:
    return dict(scrub(plain({"name": lora.lora_name, "id": lora.lora_int_id, "path": lora.lora_path})))


def _label_in(argument: Any) -> str | None:
    """Trainers pass their version as a keyword, in a request object, or in that object's JSON."""
    if isinstance(argument, str) and argument.startswith("{"):
        with suppress(ValueError):
            argument = json.loads(argument)
    members = argument if isinstance(argument, dict) else getattr(argument, "__dict__", {})
    return next((str(members[name]) for name in _LABEL_NAMES if isinstance(members.get(name), Integral | str)), None)
