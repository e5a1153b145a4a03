"""Turns a finished tally into a summary."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.findings import findings_of
from rolltape.analysis.metrics import metrics_of
from rolltape.analysis.pairing.alignment import Rules
from rolltape.analysis.series import by_position, histogram
from rolltape.analysis.summary import Summary
from rolltape.analysis.sums import NO_VERSION
from rolltape.analysis.systematic import systematic_findings
from rolltape.analysis.tally import Tally
from rolltape.analysis.verdict import decide
from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError


def summarize(tally: Tally, rollouts: pa.Table, rules: Rules, expected: set[str]) -> Summary:
    findings = findings_of(tally.sightings, expected)
    cells, tested, sample = tally.cells(), tally.tested(), tally.sample()
    if not tested:
        raise RolltapeError(
            "the traces have no rollout id in common, so there is nothing to compare. "
            "The candidate must be a replay of the baseline, or be imported with the same ids."
        )
    if not cells["tokens"].any() and "non-finite" not in tally.sightings:
        seen = " ".join(finding.message for finding in findings) or "The rollouts have no tokens."
        raise RolltapeError(f"no token has a finite logprob on both sides, so there is nothing to compare. {seen}")
    largest = max(tally.largest.values())
    findings = systematic_findings(tested, cells, sorted(tally.largest)) + findings
    verdict, reasons, findings = decide(tested, findings, largest)
    overall = {name: sums.sum(axis=0, keepdims=True) for name, sums in cells.items()}
    [(metrics, intervals)] = metrics_of(overall, [largest], [np.abs(sample["delta"])])
    return Summary(
        verdict=verdict,
        reasons=reasons,
        mode="free" if rules.free else "forced",
        rollouts=len(tested["tokens"]),
        tokens=int(cells["compared"].sum()),
        diverged_rollouts=len(rollouts) - rollouts["first_divergence"].null_count,
        findings=findings,
        worst=_worst(rollouts),
        metrics=metrics,
        intervals=intervals,
        epsilon=rules.epsilon,
        control_scale=rules.control_scale,
        by_weight_version=_by_weight_version(cells, tally.largest, sample),
        by_position=by_position(sample, rollouts["tokens"].to_numpy()),
        histogram=histogram(tally.octaves),
    )


def _worst(rollouts: pa.Table) -> dict[str, Any] | None:
    row = pc.index(rollouts["severity"], pc.max(rollouts["severity"])).as_py()
    position = rollouts["first_divergence"][row].as_py()
    return None if position is None else {"rollout": rollouts["id"][row].as_py(), "position": position}


def _by_weight_version(
    cells: dict[str, Array], largest: dict[int, float], sample: dict[str, Array]
) -> list[dict[str, Any]]:
    versions = sorted(largest)
    if versions == [NO_VERSION]:
        return []
    order = np.argsort(sample["version"], kind="stable")
    sizes = np.split(np.abs(sample["delta"])[order], np.searchsorted(sample["version"][order], versions[1:]))
    results = metrics_of(cells, [largest[version] for version in versions], sizes)
    return [
        {
            "weight_version": version,
            "rollouts": int(cells["spans"][index].sum()),
            "tokens": int(cells["compared"][index].sum()),
            "metrics": metrics,
            "intervals": intervals,
        }
        for index, (version, (metrics, intervals)) in enumerate(zip(versions, results, strict=True))
        if version != NO_VERSION and cells["tokens"][index].any()
    ]
