"""Rescores a small part of the sample with the reference, as a sampler with any settings would report it."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.signals.ids import Repeats, repeats_of
from rolltape.diagnosis.signals.subgroups import levels
from rolltape.replayer.backends.reference import ModelSettings
from rolltape.replayer.backends.reference.client import Reference
from rolltape.replayer.backends.reference.sketch import EXACT, Sketch
from rolltape.replayer.backends.sampling import NEUTRAL
from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError

_SCORED_TOKENS = 800
_CONTEXT_TOKENS = 6000
_PER_ROLLOUT = 128
_LEAD = 32
_LEAST_ROLLOUTS = 2

# Settings that change the logits themselves, so that each value costs a pass through the model.
MODEL_SETTINGS = ("version", "version_offset", "hf_overrides", "prefix")


@dataclass(frozen=True)
class Logits:
    """A sketch of each token's distribution. Column 0 is the generated token, which another column counts as well."""

    values: Array  # [tokens, 1 + columns]
    counts: Array  # [tokens, columns]; how many tokens of the vocabulary each column stands for
    repeats: Repeats  # [tokens, 1 + EXACT]


class Rescorer:
    def __init__(self, case: Case, reference: Reference, model: ModelSettings, checkpoints: dict[int, str]) -> None:
        self._windows = _choose_windows(case)
        if not self._windows:
            raise RolltapeError("no rollout in the sample is fit to be rescored.")

        self.tokens = np.concatenate(self._windows)
        self.case = case.without(~np.isin(np.arange(len(case.rows)), self.tokens))
        self.checkpoints = checkpoints
        self.facts = reference.facts(model)

        self._reference = reference
        self._model = model
        self._declared = {name: values[self.tokens] for name, values in _declared_sampling(case).items()}
        self._logits: dict[str, Logits] = {}

    def rescore(self, side: Scores, settings: dict[str, Any]) -> Array:
        """What `side` would report for `tokens`, if it used `settings` in place of those that it declares."""
        versions = self._versions(side, settings)
        overrides = settings.get("hf_overrides", {})
        prefix = [settings["prefix"]] if "prefix" in settings else []

        key = repr((versions.tobytes(), overrides, prefix))
        if key not in self._logits:
            model = replace(self._model, hf_overrides=self._model.hf_overrides | overrides)
            self._logits[key] = self._fetch(versions, model, prefix)
        return reported_logprobs(self._logits[key], self._declared | settings)

    def _versions(self, side: Scores, settings: dict[str, Any]) -> Array:
        """The checkpoint for each token; -1 for the model itself."""
        declared = side.versions if (side.versions >= 0).any() else self.case.other(side).versions
        versions = np.maximum(declared[self.tokens], 0) + settings.get("version_offset", 0)
        if "version" in settings:
            versions[:] = settings["version"]
        return np.where(np.isin(versions, list(self.checkpoints)), versions, -1)

    def _fetch(self, versions: Array, model: ModelSettings, prefix: list[int]) -> Logits:
        columns: dict[str, Array] = {}
        for version in np.unique(versions).tolist():
            wanted = self.tokens[versions == version]
            windows = [window for window in self._windows if np.isin(window, wanted).any()]
            settings = replace(model, checkpoint=self.checkpoints.get(version))
            sketches = self._reference.sketches(settings, [self._span(window, prefix) for window in windows])

            is_wanted = np.isin(np.concatenate(windows), wanted)
            for field in fields(Sketch):
                values = np.concatenate([getattr(sketch, field.name) for sketch in sketches])[is_wanted]
                column = columns.setdefault(field.name, np.empty((len(versions), *values.shape[1:]), values.dtype))
                column[versions == version] = values

        sketch = Sketch(**columns)
        ids = np.column_stack([self.case.token_ids[self.tokens], sketch.ids])
        values = np.column_stack([sketch.own, sketch.logits])
        return Logits(values, sketch.counts, repeats_of(self.case, ids, self.tokens))

    def _span(self, window: Array, prefix: list[int]) -> tuple[Array, int]:
        """The ids up to the end of a window, and where in them it starts."""
        rollout = self.case.baseline.rollouts[self.case.rows[window[0]]]
        generated = rollout.token_ids[: self.case.positions[window[-1]] + 1]
        ids = np.concatenate([prefix, rollout.prompt_token_ids, generated]).astype(np.int64)
        return ids, len(ids) - len(window)


def _choose_windows(case: Case) -> list[Array]:
    """Stretches around the first divergence of the worst rollouts, with a sound rollout after every two."""
    by_level = levels(case, case.usable)
    rollouts = case.baseline.rollouts
    rows = [row for row in by_level if len(rollouts[row].prompt_token_ids) and not rollouts[row].unreplayable]
    rows.sort(key=lambda row: by_level[row])

    windows: list[Array] = []
    context = 0
    while rows and sum(map(len, windows)) < _SCORED_TOKENS:
        tokens = np.flatnonzero(case.rows == rows.pop(0 if len(windows) % 3 == 2 else -1))
        start = min(int(case.divergent[tokens].argmax()) - _LEAD, len(tokens) - _PER_ROLLOUT)
        window = tokens[max(start, 0) :][:_PER_ROLLOUT]

        depth = case.depths[window[-1]]
        if context + depth <= _CONTEXT_TOKENS or len(windows) < _LEAST_ROLLOUTS:
            windows.append(window)
            context += depth
    return sorted(windows, key=lambda window: window[0])


def _declared_sampling(case: Case) -> dict[str, Array]:
    declared = {name: case.declared(name) for name in NEUTRAL}

    # A greedy request is not truncated.
    is_greedy = case.by_token([rollout.sampling.get("temperature") == 0 for rollout in case.baseline.rollouts])
    for name in ("top_k", "top_p", "min_p"):
        declared[name][is_greedy] = NEUTRAL[name]
    return declared | {"temperature": case.temperatures}


def reported_logprobs(logits: Logits, settings: dict[str, Any]) -> Array:
    """Settings are numbers, or arrays by token. A token that truncation drops gets the logprob it would have had."""
    sampling = {name: np.asarray(settings[name], np.float32).reshape(-1, 1) for name in ["temperature", *NEUTRAL]}
    is_processed = not settings.get("raw")
    values, counts = logits.values.copy(), logits.counts

    if bits := settings.get("head_bits"):
        fractions, exponents = np.frexp(values[:, : 1 + EXACT])
        values[:, : 1 + EXACT] = np.ldexp(np.round(fractions * 2**bits) / 2**bits, exponents)

    if is_processed:
        counts = _penalize(values, logits, sampling)
        values /= sampling["temperature"]

    values = values - values[:, 1:2]
    chances = np.exp(np.maximum(values[:, 1:], -60))
    if is_processed:
        counts = _kept(chances, counts, sampling)
    return np.asarray(values[:, 0] - np.log((chances * counts).sum(1, dtype=np.float64)))


def _penalize(values: Array, logits: Logits, sampling: dict[str, Array]) -> Array:
    """Changes `values` in place and sorts them again, largest first. Returns the counts in that order."""
    repetition = sampling["repetition_penalty"]
    presence = sampling["presence_penalty"]
    frequency = sampling["frequency_penalty"]
    if (repetition == 1).all() and not presence.any() and not frequency.any():
        return logits.counts

    exact, generated = values[:, : 1 + EXACT], logits.repeats.generated
    lowered = np.where(exact > 0, exact / repetition, exact * repetition)
    exact[:] = np.where(logits.repeats.seen, lowered, exact) - frequency * generated - presence * (generated > 0)

    order = np.argsort(-values[:, 1:], axis=1)
    values[:, 1:] = np.take_along_axis(values[:, 1:], order, 1)
    return np.take_along_axis(logits.counts, order, 1)


def _kept(chances: Array, counts: Array, sampling: dict[str, Array]) -> Array:
    """How many of each column's tokens survive min-p, top-k and top-p. The first column's chance is 1."""
    min_p, top_k, top_p = sampling["min_p"], sampling["top_k"], sampling["top_p"]
    if min_p.any():
        counts = counts * (chances >= min_p)

    if (top_k > 0).any():
        ahead = counts.cumsum(1) - counts
        counts = np.clip(np.where(top_k > 0, top_k, np.inf) - ahead, 0, counts)

    if (top_p < 1).any():
        masses = chances * counts
        totals = masses.cumsum(1)
        room = top_p * totals[:, -1:] - (totals - masses)
        counts = np.clip(np.ceil(room / chances), 0, counts)
    return counts
