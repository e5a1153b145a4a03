"""What a comparison keeps of each piece: little enough that a hundred million tokens fit in memory."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rolltape.analysis.deltas import edges_of
from rolltape.analysis.inspection import Inspection, inspect
from rolltape.analysis.pairing.alignment import Rules
from rolltape.analysis.pairing.ragged import reduce_rows, rows_of
from rolltape.analysis.pairing.side import Matched
from rolltape.analysis.rows import lone_rows, paired_rows
from rolltape.analysis.sums import Spans, rollout_sums, span_sums, spans_of, versioned_side
from rolltape.traces.columns import Array

# Whole rollouts are dealt into this many buckets, which the intervals resample.
BUCKETS = 64
# A float's sign and exponent: one bin for each power of two.
OCTAVES = 512
_MANTISSA_BITS = 23


@dataclass
class Sighting:
    """How often a finding was seen, and one place to look."""

    rollouts: int
    tokens: int
    rollout: str
    position: int | None


@dataclass(frozen=True)
class Measured:
    rows: pa.RecordBatch
    sightings: dict[str, Sighting]
    # Per rollout, for the tests behind the verdict.
    tested: dict[str, Array] = field(default_factory=dict)
    versions: Array = field(default_factory=lambda: np.empty(0, np.int32))
    cells: dict[str, Array] = field(default_factory=dict)  # sums, [versions, BUCKETS]
    largest: Array = field(default_factory=lambda: np.empty(0))  # [versions]
    octaves: Array = field(default_factory=lambda: np.zeros(OCTAVES, np.int64))
    # Every `stride`-th token's delta, position and weight version.
    sample: dict[str, Array] = field(default_factory=dict)


def measure(matched: Matched, rules: Rules, stride: int) -> Measured:
    if matched.baseline is None or matched.candidate is None:
        side = "candidate" if matched.baseline is None else "baseline"
        rows = lone_rows(matched, f"{side}-only")
        tokens = int(rows[f"{side}_tokens"].to_numpy().sum())
        return Measured(
            rows, {f"{side}-only": Sighting(len(rows), tokens, rows["id"][0].as_py(), None)} if rows else {}
        )
    seen = inspect(matched.baseline, matched.candidate, rules)
    spans = spans_of(versioned_side(matched.baseline, matched.candidate), seen.aligned.lengths)
    sums = span_sums(seen, spans, rules.epsilon)
    span_largest = reduce_rows(np.maximum, seen.deltas.size, spans.offsets)
    totals = {name: np.add.reduceat(values, spans.firsts[:-1]) for name, values in sums.items()}
    totals["largest"] = np.maximum.reduceat(span_largest, spans.firsts[:-1])

    versions, version_of = np.unique(spans.versions, return_inverse=True)
    cell = version_of * BUCKETS + matched.baseline["ordinal"].to_numpy()[spans.rows] % BUCKETS
    cells = _celled(sums | {"spans": sums["tokens"] > 0}, cell, len(versions))
    cells |= _celled(rollout_sums(seen, totals, rules.epsilon), cell[spans.firsts[:-1]], len(versions))
    largest = np.zeros(len(versions))
    np.maximum.at(largest, version_of, span_largest)
    tested = {name: totals[name] for name in ("tokens", "spread", "shift", "tilt")}
    truncated = edges_of(seen.aligned).max(axis=0) > 0
    tested["edge_exposure"] = truncated * np.minimum(seen.aligned.scale, 1) * seen.aligned.lengths
    tested |= {"isolated": seen.isolated, "sustained": seen.sustained}
    tested |= {"temperature": matched.baseline["temperature"].to_numpy()}
    tested["cached"] = np.any(
        [side["cached_tokens"].fill_null(0).to_numpy() > 0 for side in seen.aligned.sides], axis=0
    )
    tested = {name: values.astype(np.float32) for name, values in tested.items()}
    rows = paired_rows(seen, spans, totals)
    return Measured(
        rows, _sightings(seen), tested, versions, cells, largest, _octaves(seen), _sample(seen, spans, stride)
    )


def _celled(sums: dict[str, Array], cell: Array, versions: int) -> dict[str, Array]:
    return {name: np.bincount(cell, values, versions * BUCKETS).reshape(-1, BUCKETS) for name, values in sums.items()}


def _sightings(seen: Inspection) -> dict[str, Sighting]:
    sightings = {}
    for code, (counts, positions) in seen.findings.items():
        if len(rows := np.flatnonzero(counts)):
            rollout = seen.aligned.baseline["id"][rows[0]].as_py()
            sightings[code] = Sighting(len(rows), int(counts.sum()), rollout, int(positions[rows[0]]))
    return sightings


def _octaves(seen: Inspection) -> Array:
    counts = np.bincount(seen.deltas.delta.view(np.uint32) >> _MANTISSA_BITS, minlength=OCTAVES)
    counts[0] -= len(seen.deltas.excluded)
    return counts


def _sample(seen: Inspection, spans: Spans, stride: int) -> dict[str, Array]:
    count = len(seen.deltas.delta)
    tokens = np.arange(0, count, stride)
    # A fixed step would keep hitting the same positions when all rollouts have one length.
    tokens += np.random.default_rng(count).integers(stride, size=len(tokens))
    tokens = np.setdiff1d(tokens[tokens < count], seen.deltas.excluded, assume_unique=True)
    span = rows_of(tokens, spans.offsets)
    position = (tokens - seen.aligned.offsets[spans.rows[span]]).astype(np.int32)
    return {"delta": seen.deltas.delta[tokens], "position": position, "version": spans.versions[span]}


class Tally:
    def __init__(self) -> None:
        self.rows: list[pa.RecordBatch] = []
        self.sightings: dict[str, Sighting] = {}
        self.largest: dict[int, float] = {}  # by weight version
        self.octaves = np.zeros(OCTAVES, np.int64)
        self._places: dict[int, int] = {}  # each weight version's row in the cells
        self._cells: dict[str, Array] = {}
        self._tested: dict[str, list[Array]] = defaultdict(list)
        self._sample: dict[str, list[Array]] = defaultdict(list)

    def add(self, measured: Measured) -> None:
        self.rows.append(measured.rows)
        self.octaves += measured.octaves
        for code, sighting in measured.sightings.items():
            if (known := self.sightings.setdefault(code, sighting)) is not sighting:
                known.rollouts += sighting.rollouts
                known.tokens += sighting.tokens
        for parts, arrays in [(self._tested, measured.tested), (self._sample, measured.sample)]:
            for name, values in arrays.items():
                parts[name].append(values)
        versions = measured.versions.tolist()
        for version, largest in zip(versions, measured.largest.tolist(), strict=True):
            self.largest[version] = max(largest, self.largest.get(version, 0))
        places = [self._places.setdefault(version, len(self._places)) for version in versions]
        for name, cells in measured.cells.items():
            self._grown(name)[places] += cells

    def cells(self) -> dict[str, Array]:
        """Sums as [versions, BUCKETS], in order of weight version."""
        order = [self._places[version] for version in sorted(self._places)]
        return {name: self._grown(name)[order] for name in self._cells}

    def tested(self) -> dict[str, Array]:
        return {name: np.concatenate(parts) for name, parts in self._tested.items()}

    def sample(self) -> dict[str, Array]:
        return {name: np.concatenate(parts) for name, parts in self._sample.items()}

    def _grown(self, name: str) -> Array:
        cells = self._cells.get(name, np.zeros((0, BUCKETS)))
        if len(cells) < len(self._places):
            cells = self._cells[name] = np.pad(cells, [(0, len(self._places)), (0, 0)])
        return cells
