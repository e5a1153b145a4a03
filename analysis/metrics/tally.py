"""Measures each piece of a pair, adds the pieces up, and turns the total into a summary."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.metrics.figures import BUCKETS, OCTAVES, Sums, by_position, histogram, metrics_of, octaves_of
from rolltape.analysis.metrics.rollouts import lone_rows, numbered, paired_rows
from rolltape.analysis.metrics.sums import rollout_sums, token_sums
from rolltape.analysis.noise.divergence import Rules, inspect
from rolltape.analysis.noise.groupings import ObservedSpans, ObservedTokens
from rolltape.analysis.noise.observe import Strides, observe_rollouts, observe_spans, observe_tokens
from rolltape.analysis.noise.onsets import Onsets, onsets_of
from rolltape.analysis.noise.verdict import Observations, ObservedRollouts, Occurrence, decide, findings_of
from rolltape.analysis.pairing.alignment import NO_VERSION, spans_of
from rolltape.analysis.pairing.ragged import reduce_rows
from rolltape.analysis.pairing.side import Matched
from rolltape.analysis.summary import SIDES, Place, Summary, VersionFigures
from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace


@dataclass(frozen=True)
class Totals:
    versions: Array
    cells: Sums  # [versions, BUCKETS]
    largest: Array  # [versions]
    octaves: Array
    rollouts: ObservedRollouts
    spans: ObservedSpans
    tokens: ObservedTokens
    onsets: Onsets


@dataclass(frozen=True)
class Measured:
    rows: pa.RecordBatch
    occurrences: dict[str, Occurrence]
    totals: Totals | None = None  # None for rollouts that only one side has


def measure_piece(matched: Matched, rules: Rules, strides: Strides) -> Measured:
    if matched.baseline is None or matched.candidate is None:
        side = "candidate" if matched.baseline is None else "baseline"
        rows = lone_rows(matched, f"{side}-only")
        tokens = int(rows[f"{side}_tokens"].to_numpy().sum())
        found = {f"{side}-only": Occurrence(len(rows), tokens, rows["id"][0].as_py(), None)} if rows else {}
        return Measured(rows, found)

    seen = inspect(matched.baseline, matched.candidate, rules)
    deltas, aligned = seen.deltas, seen.deltas.aligned
    spans = spans_of(aligned.versioned, aligned.lengths)
    span_sums = token_sums(deltas, spans, rules.epsilon)
    span_largest = reduce_rows(np.maximum, deltas.size, spans.offsets)
    whole = span_sums.map(spans.by_rollout)

    versions, version_of = np.unique(spans.versions, return_inverse=True)
    cell = version_of * BUCKETS + matched.baseline["ordinal"].to_numpy()[spans.rows] % BUCKETS
    largest = np.zeros(len(versions))
    np.maximum.at(largest, version_of, span_largest)

    def celled(cells: Array, values: Array) -> Array:
        return np.bincount(cells, values, len(versions) * BUCKETS).reshape(-1, BUCKETS)

    cells = Sums(
        span_sums.map(lambda values: celled(cell, values)),
        rollout_sums(whole, aligned.sides, rules.epsilon).map(lambda values: celled(cell[spans.firsts[:-1]], values)),
    )
    octaves = octaves_of(deltas.delta)
    octaves[0] -= len(deltas.excluded)

    observed = observe_spans(deltas, spans, span_sums.delta, span_sums.size)
    sample = observe_tokens(seen, spans, observed, strides.tokens)
    rollouts, occurrences = observe_rollouts(seen, spans, observed, strides.lists)
    totals = Totals(
        versions, cells, largest, octaves, rollouts, observed.take(span_sums.spans), sample, onsets_of(deltas)
    )
    return Measured(paired_rows(seen, spans, whole, spans.by_rollout(span_largest, np.maximum)), occurrences, totals)


class Tally:
    def __init__(self) -> None:
        self._rows: list[pa.RecordBatch] = []
        self._occurrences: dict[str, Occurrence] = {}
        self._octaves = np.zeros(OCTAVES, np.int64)
        self._largest: dict[int, float] = {}  # by weight version
        self._places: dict[int, int] = {}  # each weight version's row in the cells
        self._cells = Sums.zeros(0)
        self._rollouts: list[ObservedRollouts] = []
        self._spans: list[ObservedSpans] = []
        self._tokens: list[ObservedTokens] = []
        self._onsets: list[Onsets] = []

    def add(self, measured: Measured) -> None:
        self._rows.append(measured.rows)
        for code, found in measured.occurrences.items():
            if known := self._occurrences.get(code):
                found = replace(known, rollouts=known.rollouts + found.rollouts, tokens=known.tokens + found.tokens)
            self._occurrences[code] = found

        if not (totals := measured.totals):
            return
        self._octaves += totals.octaves
        self._rollouts.append(totals.rollouts)
        self._spans.append(totals.spans)
        self._tokens.append(totals.tokens)
        self._onsets.append(totals.onsets)

        versions = totals.versions.tolist()
        for version, largest in zip(versions, totals.largest.tolist(), strict=True):
            self._largest[version] = max(largest, self._largest.get(version, 0))
        places = [self._places.setdefault(version, len(self._places)) for version in versions]
        if len(self._cells.of_tokens.tokens) < len(self._places):
            self._cells = self._cells.map(lambda cells: np.pad(cells, [(0, len(self._places)), (0, 0)]))
        for cells, added in zip(self._cells.arrays(), totals.cells.arrays(), strict=True):
            cells[places] += added

    def table(self) -> pa.Table:
        return numbered(self._rows)

    def summary(self, traces: tuple[Trace, Trace], table: pa.Table, rules: Rules) -> Summary:
        if not self._rollouts:
            raise RolltapeError(
                "the traces have no rollout id in common, so there is nothing to compare. "
                "The candidate must be a replay of the baseline, or be imported with the same ids."
            )

        overall = self._cells.map(lambda cells: cells.sum(axis=0, keepdims=True))
        rollouts, tokens = ObservedRollouts.joined(self._rollouts), ObservedTokens.joined(self._tokens)
        compared = int(overall.of_tokens.compared.sum())
        spans, onsets = ObservedSpans.joined(self._spans), Onsets.joined(self._onsets)
        seen = Observations(traces, table, rollouts, spans, tokens, onsets, self._occurrences, compared)
        if not overall.of_tokens.tokens.any() and "non-finite" not in self._occurrences:
            why = " ".join(finding.message for finding in findings_of(seen)) or "The rollouts have no tokens."
            raise RolltapeError(f"no token has a finite logprob on both sides, so there is nothing to compare. {why}")

        decision = decide(seen, rules.noise)
        [(metrics, intervals)] = metrics_of(overall, [max(self._largest.values())], [tokens.size])
        return Summary(
            verdict=decision.verdict,
            reasons=decision.reasons,
            engines={side: _engines_of(trace) for side, trace in zip(SIDES, traces, strict=True)},
            model=traces[0].engine.model or traces[1].engine.model,
            mode="free" if rules.free else "forced",
            rollouts=len(rollouts.tokens),
            tokens=compared,
            coverage=decision.coverage,
            diverged_rollouts=len(table) - table["first_divergence"].null_count,
            findings=decision.findings,
            worst=_worst(table),
            noise=rules.noise,
            sensitivity=decision.sensitivity,
            metrics=metrics,
            intervals=intervals,
            epsilon=rules.epsilon,
            by_weight_version=self._by_weight_version(tokens),
            by_position=by_position(tokens.position, tokens.delta, rollouts.tokens.astype(np.int64)),
            histogram=histogram(self._octaves),
        )

    def _by_weight_version(self, sample: ObservedTokens) -> list[VersionFigures]:
        versions = sorted(self._places)
        if versions == [NO_VERSION]:
            return []

        places = [self._places[version] for version in versions]
        cells = self._cells.map(lambda cells: cells[places])
        order = np.argsort(sample.version, kind="stable")
        sizes = np.split(sample.size[order], np.searchsorted(sample.version[order], versions[1:]))
        results = metrics_of(cells, [self._largest[version] for version in versions], sizes)
        return [
            {
                "weight_version": version,
                "rollouts": int(cells.of_tokens.spans[index].sum()),
                "tokens": int(cells.of_tokens.compared[index].sum()),
                "metrics": metrics,
                "intervals": intervals,
            }
            for index, (version, (metrics, intervals)) in enumerate(zip(versions, results, strict=True))
            if version != NO_VERSION and cells.of_tokens.tokens[index].any()
        ]


def _engines_of(trace: Trace) -> str:
    engines = (source.engine for source in trace.sources)
    return ", ".join(dict.fromkeys(f"{engine.title} in {engine.dtype or 'an unknown dtype'}" for engine in engines))


def _worst(table: pa.Table) -> Place | None:
    row = pc.index(table["severity"], pc.max(table["severity"])).as_py()
    position = table["first_divergence"][row].as_py()
    return None if position is None else {"rollout": table["id"][row].as_py(), "position": position}
