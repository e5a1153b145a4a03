"""The reference as a third opinion on a small part of the sample."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.predict import Logits, predict
from rolltape.diagnosis.repeats import occurrences
from rolltape.diagnosis.subgroups import levels
from rolltape.replayer.backends.reference import ModelSettings
from rolltape.replayer.backends.reference.client import Reference
from rolltape.replayer.backends.reference.sketch import Sketch
from rolltape.replayer.backends.sampling import NEUTRAL
from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError

SCORED_TOKENS = 800
CONTEXT_TOKENS = 6000
_PER_ROLLOUT = 128
_LEAD = 32
_LEAST_ROLLOUTS = 2
# Settings that change the logits themselves, so that each value costs a pass through the model.
MODEL_SETTINGS = ("version", "version_offset", "hf_overrides", "prefix")


class Witness:
    def __init__(self, case: Case, reference: Reference, model: ModelSettings, checkpoints: dict[int, str]) -> None:
        self._windows = _choose(case)
        if not self._windows:
            raise RolltapeError("no rollout in the sample is fit to be rescored.")
        self.indices = np.concatenate([np.arange(window.start, window.stop) for window in self._windows])
        self.case = case.without(~np.isin(np.arange(len(case.rows)), self.indices))
        self.checkpoints = checkpoints
        self._reference, self._model = reference, model
        self.facts = reference.facts(model)
        self._logits: dict[str, Logits] = {}
        temperatures = case.temperatures[self.indices]
        is_greedy = case.by_token([r.sampling.get("temperature") == 0 for r in case.baseline.rollouts])[self.indices]
        self.declared = {name: case.declared(name, neutral)[self.indices] for name, neutral in NEUTRAL.items()}
        self.declared |= {n: np.where(is_greedy, NEUTRAL[n], self.declared[n]) for n in ("top_k", "top_p", "min_p")}
        self.declared["temperature"] = temperatures

    def predict(self, side: Scores, settings: dict[str, Any]) -> Array:
        """What `side` would report on the witnessed tokens, if it departed from its declaration by `settings`."""
        versions = np.maximum(side.versions if (side.versions >= 0).any() else self.case.other(side).versions, 0)
        versions = versions[self.indices] + settings.get("version_offset", 0)
        versions = np.full_like(versions, settings["version"]) if "version" in settings else versions
        versions = np.where(np.isin(versions, list(self.checkpoints)), versions, -1)
        overrides, prefix = settings.get("hf_overrides", {}), [settings["prefix"]] if "prefix" in settings else []
        key = repr((versions.tobytes(), overrides, prefix))
        if key not in self._logits:
            model = replace(self._model, hf_overrides=self._model.hf_overrides | overrides)
            self._logits[key] = self._fetch(versions, model, prefix)
        return predict(self._logits[key], self.declared | settings)

    def spread(self, values: Array) -> Array:
        """From the witnessed tokens to all the sample's, with NaN for the others."""
        spread = np.full(len(self.case.rows), np.nan)
        spread[self.indices] = values
        return spread

    def _fetch(self, versions: Array, model: ModelSettings, prefix: list[int]) -> Logits:
        case, columns = self.case, dict[str, Array]()
        for version in np.unique(versions).tolist():
            wanted = self.indices[versions == version]
            windows = [window for window in self._windows if ((window.start <= wanted) & (wanted < window.stop)).any()]
            settings = replace(model, checkpoint=self.checkpoints.get(version))
            sketches = self._reference.sketches(settings, [self._span(window, prefix) for window in windows])
            found = np.isin(np.concatenate([np.arange(window.start, window.stop) for window in windows]), wanted)
            for field in fields(Sketch):
                values = np.concatenate([getattr(sketch, field.name) for sketch in sketches])[found]
                columns.setdefault(field.name, np.empty((len(versions), *values.shape[1:]), values.dtype))
                columns[field.name][versions == version] = values
        sketch = Sketch(**columns)
        ids = np.column_stack([case.token_ids[self.indices], sketch.ids])
        generated, in_prompt = occurrences(case, ids, self.indices)
        values = np.column_stack([sketch.own, sketch.logits])
        return Logits(values, sketch.counts, generated.astype(np.float32), (generated > 0) | in_prompt)

    def _span(self, window: slice, prefix: list[int]) -> tuple[Array, int]:
        rollout, start = self.case.baseline.rollouts[self.case.rows[window.start]], self.case.positions[window.start]
        generated = rollout.token_ids[: start + window.stop - window.start]
        ids = np.concatenate([prefix, rollout.prompt_token_ids, generated]).astype(np.int64)
        return ids, int(len(prefix) + len(rollout.prompt_token_ids) + start)


def _choose(case: Case) -> list[slice]:
    """Stretches around the first divergence of the worst rollouts, with a sound rollout after every two."""
    by_level = levels(case, case.usable)
    rows = [row for row in sorted(by_level, key=by_level.__getitem__) if _is_plain(case, row)]
    windows, scored, context = list[slice](), 0, 0
    while rows and scored < SCORED_TOKENS:
        tokens = case.tokens_of(rows.pop(0 if len(windows) % 3 == 2 else -1))
        start = tokens.start + max(0, int(np.argmax(case.divergent[tokens])) - _LEAD)
        start = max(tokens.start, min(start, tokens.stop - _PER_ROLLOUT))
        window = slice(int(start), int(min(tokens.stop, start + _PER_ROLLOUT)))
        depth = case.depths[window.stop - 1]
        if context + depth <= CONTEXT_TOKENS or len(windows) < _LEAST_ROLLOUTS:
            windows.append(window)
            scored, context = scored + window.stop - window.start, context + depth
    return sorted(windows, key=lambda window: window.start)


def _is_plain(case: Case, row: int) -> bool:
    rollout = case.baseline.rollouts[row]
    return len(rollout.prompt_token_ids) > 0 and not rollout.unreplayable
