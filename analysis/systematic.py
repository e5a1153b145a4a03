"""Faults that no single token shows: a bias or a spread that holds over many, in the whole pair or a part of it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rolltape.analysis.noise.model import HEALTHY_NOISE
from rolltape.analysis.summary import Finding
from rolltape.analysis.sums import NO_VERSION
from rolltape.analysis.tally import BUCKETS
from rolltape.traces.columns import Array

# The most that rounding gives as a mean over many tokens, in floors.
_LIMITS = {"shift": 0.04, "tilt": 0.04, "spread": 0.22}
_MESSAGES = {
    "shift": ("bias", "The candidate's logprobs are systematically {}", "higher", "lower"),
    "tilt": ("bias", "The candidate's distributions are systematically {}", "sharper", "flatter"),
    "spread": ("spread", "The deltas are {} than rounding gives", "wider", ""),
}
# A mean must pass its limit by this many standard errors, and by more when many groups are tested.
_STANDARD_ERRORS = 3.0
_TOKEN_DEVIATION = 1.5 * HEALTHY_NOISE
_MOST_TEMPERATURES = 64


@dataclass(frozen=True)
class _Groups:
    names: list[str]
    cells: dict[str, Array]  # sums, [groups, BUCKETS]


def systematic_findings(tested: dict[str, Array], cells: dict[str, Array], versions: list[int]) -> list[Finding]:
    """At most one finding a code, for the widest group that shows it."""
    found: dict[str, Finding] = {}
    for groups in _groupings(tested, cells, versions):
        for finding in _test(groups):
            found.setdefault(finding.code, finding)
    return list(found.values())


def _groupings(tested: dict[str, Array], cells: dict[str, Array], versions: list[int]) -> Iterator[_Groups]:
    yield _grouped(tested, np.zeros(len(tested["tokens"]), int), [""])
    if 0 < tested["cached"].mean() < 1:
        yield _grouped(tested, tested["cached"].astype(int), [" without a cached prefix", " with a cached prefix"])
    if 1 < len(temperatures := np.unique(tested["temperature"])) <= _MOST_TEMPERATURES:
        names = [f" at temperature {temperature:g}" for temperature in temperatures]
        yield _grouped(tested, np.searchsorted(temperatures, tested["temperature"]), names)
    if len(versions) > 1:
        names = [" of unknown weight version" if v == NO_VERSION else f" under weight version {v}" for v in versions]
        yield _Groups(names, cells)


def _grouped(tested: dict[str, Array], group: Array, names: list[str]) -> _Groups:
    cell = group * BUCKETS + np.arange(len(group)) % BUCKETS
    columns = {name: tested[name] for name in ("tokens", *_LIMITS)} | {"spans": tested["tokens"] > 0}
    sums = {name: np.bincount(cell, values, len(names) * BUCKETS) for name, values in columns.items()}
    return _Groups(names, {name: values.reshape(-1, BUCKETS) for name, values in sums.items()})


def _test(groups: _Groups) -> Iterator[Finding]:
    tokens = np.maximum(groups.cells["tokens"].sum(axis=1), 1)
    margin = np.sqrt(_STANDARD_ERRORS**2 + 2 * np.log(len(groups.names)))
    for name, limit in _LIMITS.items():
        means = groups.cells[name].sum(axis=1) / tokens
        # Tokens of one rollout err together, so the error comes from whole rollouts, unless those are too few to say.
        residuals = groups.cells[name] - means[:, None] * groups.cells["tokens"]
        errors = np.maximum(np.sqrt((residuals**2).sum(axis=1)) / tokens, _TOKEN_DEVIATION / np.sqrt(tokens))
        excess = np.abs(means) - margin * errors - limit
        if excess[worst := int(excess.argmax())] > 0:
            code, template, positive, negative = _MESSAGES[name]
            message = template.format(positive if means[worst] > 0 else negative) + groups.names[worst]
            message += f": a score of {abs(means[worst]):.2f}, where rounding gives at most {limit}."
            yield Finding(code, True, int(groups.cells["spans"][worst].sum()), int(tokens[worst]), message)
