"""What the group tests observe, and the ways in which they divide it: by engine, weight version, position and so on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rolltape.analysis.noise import parameters
from rolltape.analysis.noise.parameters import Margin
from rolltape.analysis.pairing.alignment import NO_VERSION
from rolltape.analysis.pairing.ragged import Columns
from rolltape.traces.columns import Array
from rolltape.traces.reader import Trace

# Beside those that the engines state. Every page of vLLM's is a multiple of the first.
_USUAL_PAGES = (16, 128)
# Of positions and of token ids, the commonest are tested, if they occur often enough to show anything.
_MOST_GROUPS, _FEWEST_TOKENS = 2048, 4
_EIGHTHS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "last"]
# Log-odds beyond these are no longer proportional to a change of temperature.
_ODDS = 1e-5, 1e4


@dataclass(frozen=True)
class Observed(Columns):
    """Sums over some tokens of one rollout. A clipped delta is cut off where it would be a spike."""

    tokens: Array
    delta: Array
    size: Array  # |delta|
    spread: Array  # |delta|, clipped
    expected: Array  # the |delta| that the noise model expects
    # For the test of bias, which weighs each token by one over its floor, since certain tokens show a bias best.
    weight: Array
    shift: Array  # delta, clipped
    kl: Array  # half its square
    usual: Array  # the |delta| that the noise model expects
    # What the tokens share.
    rollout: Array  # its number in the baseline
    prompt: Array  # a hash
    skewed: Array  # they may have been drawn from other logprobs than the reported ones
    temperature: Array
    version: Array
    baseline_source: Array
    candidate_source: Array


@dataclass(frozen=True)
class ObservedSpans(Observed):
    """Every stretch of a rollout under one weight version."""

    baseline_version: Array
    candidate_version: Array
    baseline_cached: Array
    candidate_cached: Array
    prompt_tokens: Array


@dataclass(frozen=True)
class ObservedTokens(Observed):
    """An even sample of single tokens."""

    token_id: Array
    probability: Array
    is_logit: Array
    height: Array
    position: Array
    length: Array  # of the rollout
    context: Array  # tokens before this one, with the prompt
    resumed: Array  # tokens since the rollout's KV was computed again after a preemption; -1 if it never was

    @property
    def lever(self) -> Array:
        """How far a change of temperature moves each logprob, apart from what it moves them all."""
        # Midway between the sides: the lower probability would go down with every large delta.
        probability = np.minimum(self.probability * np.exp(self.spread / 2), 1)
        doubt = 1 - probability
        odds = np.log(np.clip(probability / np.maximum(doubt, 1e-30), *_ODDS))
        # A greedy choice is the side's own, and logits have no probability.
        weight = doubt * (self.temperature != 0) * (self.probability > 0)
        centre = (weight**2 * odds).sum() / max((weight**2).sum(), 1e-30)
        lever: Array = weight * (odds - centre)
        return lever

    def shares_rounding(self) -> bool:
        sizes = self.size[self.probability < parameters.DOUBTFUL_BELOW]
        return bool(np.count_nonzero(sizes < parameters.EQUAL_NATS) >= parameters.SHARED_ROUNDING * len(sizes))

    def distinct(self) -> "ObservedTokens":
        """Siblings and greedy repeats compute some tokens alike, and those are one observation."""
        key = (np.float32(self.size).view(np.uint32).astype(np.uint64) << 32) + self.token_id.astype(np.uint64)
        key += self.position.astype(np.uint64) << 18
        # Equal zeros are the rule where the sides share kernels, and no sign of a repeat.
        key[self.size == 0] = np.flatnonzero(self.size == 0)
        return self.take(np.sort(np.unique(key, return_index=True)[1]))


@dataclass(frozen=True)
class Grouping:
    name: str | None  # None for the whole pair
    observed: Observed
    values: Array  # each observation's label
    labels: Array  # of the groups that are tested, sorted
    describe: Callable[[int], str]  # a label, as the end of a sentence
    margin: Margin = parameters.OTHER_TRAFFIC
    tests_temperature: bool = False

    @cached_property
    def members(self) -> Array:
        """Each observation's group; -1 for none."""
        found = np.searchsorted(self.labels, self.values).clip(max=len(self.labels) - 1)
        return np.where(self.labels[found] == self.values, found, -1)

    def where(self, group: int) -> str:
        return f" {self.describe(self.labels[group].item())}".rstrip()

    def inside(self, group: int) -> Observed:
        return self.observed.take(self.members == group)


def whole(observed: Observed) -> Grouping:
    return Grouping(None, observed, np.zeros(len(observed.tokens), np.int8), np.zeros(1, np.int8), lambda _: "")


def groupings(spans: ObservedSpans, tokens: ObservedTokens, traces: tuple[Trace, Trace]) -> Iterator[Grouping]:
    """Those that divide this pair."""
    distinct = tokens.distinct()
    found = [
        *_of_engines(spans, traces),
        *_of_caches(spans, traces),
        _in_eighths(tokens),
        *_of_tokens(distinct, traces),
    ]
    found += [replace(grouping, tests_temperature=True) for grouping in _of_engines(distinct, traces)]
    return (grouping for grouping in found if len(grouping.labels) and np.ptp(grouping.values.astype(float)))


def _by(
    name: str,
    observed: Observed,
    values: Array,
    describe: Callable[[int], str],
    margin: Margin = parameters.OTHER_TRAFFIC,
) -> Grouping:
    """A group for each value but -1."""
    labels, counts = np.unique(values[values != -1], return_counts=True)
    if margin in (parameters.ONE_POSITION, parameters.ONE_TOKEN):
        commonest = np.argsort(-counts, kind="stable")[:_MOST_GROUPS]
        labels = np.sort(labels[commonest[counts[commonest] >= _FEWEST_TOKENS]])
    return Grouping(name, observed, values if len(values) else np.zeros(1), labels, describe, margin)


def _of_engines(observed: Observed, traces: tuple[Trace, Trace]) -> Iterator[Grouping]:
    def engine(side: str, trace: Trace) -> Callable[[int], str]:
        return lambda number: f"on the {side}'s engine {trace.sources[number].name}"

    def version(number: int) -> str:
        return "of unknown weight version" if number == NO_VERSION else f"under weight version {number}"

    yield _by("engine", observed, observed.baseline_source, engine("baseline", traces[0]))
    yield _by("engine", observed, observed.candidate_source, engine("candidate", traces[1]))
    yield _by("version", observed, observed.version, version, parameters.OTHER_WEIGHTS)

    # In tenths, so that temperatures that are drawn at random still make groups.
    tenths = np.nan_to_num(observed.temperature * 10, nan=-1).clip(-1, 100).round().astype(np.int8)
    yield _by(
        "temperature", observed, tenths, lambda tenth: f"at temperature {tenth / 10:g}", parameters.OTHER_TEMPERATURE
    )


def _of_caches(spans: ObservedSpans, traces: tuple[Trace, Trace]) -> Iterator[Grouping]:
    def cached(is_cached: int) -> str:
        return "with a cached prefix" if is_cached else "without a cached prefix"

    for is_cached in (spans.baseline_cached, spans.candidate_cached):
        # Cached rollouts are often later turns, or other tasks. Siblings differ in nothing else.
        mixed = np.intersect1d(spans.prompt[is_cached], spans.prompt[~is_cached])
        if len(mixed) >= parameters.FEWEST_PROMPTS:
            siblings = np.flatnonzero(np.isin(spans.prompt, mixed))
            yield _by(
                "cached", spans.take(siblings), is_cached[siblings].view(np.int8), cached, parameters.SAME_TRAFFIC
            )
        margin = parameters.OTHER_TRAFFIC if len(mixed) >= parameters.FEWEST_PROMPTS else parameters.SAME_TRAFFIC
        yield _by("cached", spans, is_cached.view(np.int8), cached, margin)

        stale = np.where(is_cached & (spans.version > spans.version.min()), 0, -1)
        yield _by("cached", spans, stale, lambda _: "with a cached prefix after a weight update", margin)

    for chunk in sorted({source.engine.prefill_chunk or 0 for trace in traces for source in trace.sources} - {0}):
        longer = np.where(spans.prompt_tokens > chunk, chunk, -1)
        yield _by("chunk", spans, longer, lambda size: f"after prompts of more than one chunk of {size:,} tokens")


def _in_eighths(tokens: ObservedTokens) -> Grouping:
    eighths = (tokens.position * 8 // tokens.length).astype(np.int8)
    return _by("position", tokens, eighths, lambda eighth: f"in the {_EIGHTHS[eighth]} eighth of each rollout")


def _of_tokens(tokens: ObservedTokens, traces: tuple[Trace, Trace]) -> Iterator[Grouping]:
    yield _by("position", tokens, _band(tokens.position), lambda band: f"at positions {_band_range(band)}")
    yield _by("position", tokens, _band(tokens.context), lambda band: f"with a context of {_band_range(band)} tokens")
    yield _by(
        "position", tokens, tokens.position, lambda position: f"at position {position:,}", parameters.ONE_POSITION
    )
    yield _by("token", tokens, tokens.token_id, lambda token_id: f"for the token id {token_id}", parameters.ONE_TOKEN)

    preempted = np.where(tokens.resumed < 0, -1, 0)
    yield _by("preemption", tokens, preempted, lambda _: "after a preemption")
    yield _by("preemption", tokens, np.where(tokens.resumed, -1, 0), lambda _: "at the first token after a preemption")

    engines = [source.engine for trace in traces for source in trace.sources]
    pages = {engine.page_size or 0 for engine in engines} | set(_USUAL_PAGES)
    chunks = {engine.prefill_chunk or 0 for engine in engines}
    for size in sorted(size for size in pages | chunks if size > 3):
        yield _at_boundaries(tokens, size, "page" if size in pages else "chunk")


def _at_boundaries(tokens: ObservedTokens, size: int, name: str) -> Grouping:
    """The three tokens around each multiple of `size`."""
    offsets = (tokens.context + 1) % size

    def describe(offset: int) -> str:
        return f"where the context is {['one short of', 'exactly', 'one past'][offset]} a multiple of {size:,} tokens"

    return _by(name, tokens, np.where(offsets < 3, offsets, -1), describe)


def _band(counts: Array) -> Array:
    """0 to 15, and then two bands for each doubling."""
    bands: Array = (2 * np.log2(np.maximum(counts, 15), dtype=np.float32)).astype(np.int8)
    return bands


def _band_range(band: int) -> str:
    first = 0 if band <= _band(np.zeros(1))[0] else np.ceil(2 ** (band / 2))
    return f"{first:,.0f} to {np.ceil(2 ** ((band + 1) / 2)) - 1:,.0f}"
