"""Reduces a batch of inspected rollouts to what the verdict needs: little enough that 100M tokens fit in memory."""

from dataclasses import dataclass, fields

import numpy as np

from rolltape.analysis.noise import parameters
from rolltape.analysis.noise.deltas import Deltas
from rolltape.analysis.noise.divergence import Inspection, Located, list_divergences
from rolltape.analysis.noise.groupings import Observed, ObservedSpans, ObservedTokens
from rolltape.analysis.noise.verdict import ObservedRollouts, Occurrence
from rolltape.analysis.pairing.alignment import Aligned, Spans, spans_of
from rolltape.analysis.pairing.ragged import counts_in, heads, rows_of, unpack
from rolltape.analysis.pairing.side import checksums
from rolltape.traces.columns import Array


@dataclass(frozen=True)
class Strides:
    """One in so many is sampled."""

    tokens: int
    lists: int  # rollouts, for their top-k lists


def observe_spans(deltas: Deltas, spans: Spans, delta: Array, size: Array) -> ObservedSpans:
    """`delta` and `size` are the spans' sums, which the metrics have made."""
    aligned = deltas.aligned
    tokens = np.diff(spans.offsets) - counts_in(deltas.excluded, spans.offsets)

    clipped = np.minimum(deltas.height, parameters.SPIKE)
    scratch = clipped * deltas.floor
    spread = spans.total(scratch)
    kl = spans.total(np.multiply(scratch, clipped, out=scratch)) / 2
    shift = spans.total(np.copysign(clipped, deltas.delta, out=clipped))
    np.divide(1, deltas.floor, out=scratch)[deltas.excluded] = 0
    weight = spans.total(scratch)

    body, scale = deltas.body[spans.rows], deltas.scale[spans.rows]
    expected = (tokens - spans.total(deltas.probability)).clip(0) * body
    # The sum of `expected` times `weight`, with no other pass over the tokens.
    usual = (tokens / scale - parameters.CERTAIN_SHARE * weight).clip(0) * body

    temperatures = aligned.both("temperature")
    sources = aligned.both("source")[:, spans.rows]
    own_spans = [spans_of(side, aligned.lengths) for side in aligned.sides]
    versions = [own.versions[own.holding(spans.offsets[:-1])] for own in own_spans]
    cached = [side["cached_tokens"].fill_null(0).to_numpy()[spans.rows] > 0 for side in aligned.sides]

    return ObservedSpans(
        tokens=tokens.astype(np.float32),
        delta=delta.astype(np.float32),
        size=size.astype(np.float32),
        spread=spread.astype(np.float32),
        expected=expected.astype(np.float32),
        weight=weight.astype(np.float32),
        shift=shift.astype(np.float32),
        kl=kl.astype(np.float32),
        usual=usual.astype(np.float32),
        rollout=aligned.baseline["ordinal"].to_numpy()[spans.rows].astype(np.int32),
        prompt=aligned.baseline["prompt"].to_numpy()[spans.rows],
        skewed=aligned.both("faithful").max(axis=0)[spans.rows] == 0,
        temperature=np.where(np.isnan(temperatures[0]), *temperatures[::-1])[spans.rows].astype(np.float32),
        version=spans.versions,
        baseline_source=sources[0],
        candidate_source=sources[1],
        baseline_version=versions[0],
        candidate_version=versions[1],
        baseline_cached=cached[0],
        candidate_cached=cached[1],
        prompt_tokens=aligned.baseline["prompt_tokens"].to_numpy()[spans.rows],
    )


def observe_tokens(seen: Inspection, spans: Spans, observed: ObservedSpans, stride: int) -> ObservedTokens:
    deltas, aligned, count = seen.deltas, seen.deltas.aligned, len(seen.heights)
    tokens = np.arange(0, count, stride)
    # A fixed step would keep hitting the same positions when all rollouts have one length.
    tokens += np.random.default_rng(count).integers(stride, size=len(tokens))
    tokens = np.setdiff1d(tokens[tokens < count], deltas.excluded, assume_unique=True)

    span = rows_of(tokens, spans.offsets)
    rows = spans.rows[span]
    position = (tokens - aligned.offsets[rows]).astype(np.int32)
    delta, floor, probability = deltas.delta[tokens], deltas.floor[tokens], deltas.probability[tokens]
    clipped = np.copysign(np.minimum(deltas.height[tokens], parameters.SPIKE) * floor, delta)
    expected = (1 - probability) * deltas.body[rows]

    sums = {
        "tokens": np.ones(len(tokens), np.float32),
        "delta": delta,
        "size": np.abs(delta),
        "spread": np.abs(clipped),
        "expected": expected,
        "weight": 1 / floor,
        "shift": clipped / floor,
        "kl": clipped**2 / 2 / floor,
        "usual": expected / floor,
    }
    shared = {field.name: getattr(observed, field.name)[span] for field in fields(Observed) if field.name not in sums}
    return ObservedTokens(
        **sums | shared,
        token_id=heads(aligned.baseline["token_ids"], aligned.lengths, np.int32)[tokens],
        probability=probability,
        is_logit=deltas.logits[rows],
        height=seen.heights[tokens],
        position=position,
        length=aligned.lengths[rows].astype(np.int32),
        context=position + observed.prompt_tokens[span],
        resumed=_since_preemption(aligned, tokens, position),
    )


def _since_preemption(aligned: Aligned, tokens: Array, positions: Array) -> Array:
    places = [np.array([-1 - aligned.offsets[-1]])]
    for side in aligned.sides:
        preempted_at, offsets = unpack(side["preempted_at"], np.int32)
        rows = np.repeat(np.arange(len(side)), np.diff(offsets))
        places.append((aligned.offsets[rows] + preempted_at)[preempted_at < aligned.lengths[rows]])

    preemptions = np.sort(np.concatenate(places))
    since = tokens - preemptions[np.searchsorted(preemptions, tokens, side="right") - 1]
    return np.where(since <= positions, since, -1).astype(np.int32)


def observe_rollouts(
    seen: Inspection, spans: Spans, observed: ObservedSpans, list_stride: int
) -> tuple[ObservedRollouts, dict[str, Occurrence]]:
    deltas, aligned = seen.deltas, seen.deltas.aligned

    # Lists that differ are no news where the sampled tokens do.
    listed = np.flatnonzero(aligned.both("top_k").all(axis=0) & (seen.first_divergence < 0))
    listed = listed[checksums(aligned.baseline["id"].take(listed)) % list_stride == 0]
    lists, first = list_divergences(deltas, listed)

    occurrences = {}
    for code, located in (seen.findings | {"top-k": Located(first >= 0, first)}).items():
        if len(rows := np.flatnonzero(located.counts)):
            example = aligned.baseline["id"][rows[0]].as_py(), int(located.positions[rows[0]])
            occurrences[code] = Occurrence(len(rows), int(located.counts.sum()), *example)

    rollouts = ObservedRollouts(
        tokens=aligned.lengths,
        level=spans.by_rollout(observed.spread) / np.maximum(spans.by_rollout(observed.expected), 1e-30),
        scale=deltas.scale,
        truncates=deltas.edges.max(axis=0) > 0,
        spike=seen.divergences.spike,
        run=seen.divergences.run,
        list_spike=lists.spike,
        list_run=lists.run,
    )
    return rollouts.map(lambda values: values.astype(np.float32)), occurrences
