"""Tests that gain from data. Rounding has no direction and no address, so a group of tokens may have neither a bias
nor more noise than the rest of its pair.

Tokens of one prompt err together, so every standard error comes from whole prompts. Each test allows a margin besides.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from rolltape.analysis.noise import parameters
from rolltape.analysis.noise.groupings import Grouping, ObservedSpans, ObservedTokens, groupings, whole
from rolltape.analysis.noise.model import Noise, token_kls
from rolltape.analysis.summary import Finding
from rolltape.traces.columns import Array, offsets_of
from rolltape.traces.reader import Trace

# Prompts are dealt into 2 ** _BUCKET_BITS buckets, which stand for them.
_BUCKET_BITS = 6
_BUCKETS = 2**_BUCKET_BITS
# A fault this many standard errors past a test's limit is seen nine times in ten.
_NINE_IN_TEN = 1.28
# A group is named in place of the whole pair where the fault is this many times as large.
_CONCENTRATED = 1.5
# Each statistic's finding.
_CODES = {"bias": "bias", "temperature": "bias", "noise": "spread", "contrast": "spread", "harm": "harmful"}


@dataclass(frozen=True)
class Estimate:
    """[groups]: a figure, and how well the prompts pin it down."""

    value: Array
    error: Array
    freedom: Array  # degrees of freedom


@dataclass(frozen=True)
class Test:
    """Fails for a group whose figure is surely above its limit."""

    statistic: str
    grouping: Grouping
    estimate: Estimate
    limit: Array  # [groups]
    message: Callable[[int], str]  # about one group
    sides: int = 1

    def reach(self, chance: float) -> Array:
        """[groups]: the smallest figure that fails, by Wallace's approximation to Student's t."""
        freedom = self.estimate.freedom
        normal = NormalDist().inv_cdf(chance / (self.sides * len(freedom)))
        errors = np.sqrt(freedom * np.expm1(normal**2 / (freedom - 0.5)))
        reach: Array = self.limit + errors * self.estimate.error
        return reach


@dataclass(frozen=True, eq=False)
class _Failure:
    test: Test
    group: int
    score: float  # standard errors past the limit


class _Cells:
    """Sums a figure of one grouping's observations, as [groups, buckets]."""

    def __init__(self, grouping: Grouping) -> None:
        self._count = len(grouping.labels)
        # The observations in no group make one more.
        groups = np.where(grouping.members < 0, self._count, grouping.members)
        self._cells = groups * _BUCKETS + (grouping.observed.prompt >> (32 - _BUCKET_BITS))

    def __call__(self, values: Array) -> Array:
        return self.with_rest(values)[0]

    def with_rest(self, values: Array) -> tuple[Array, Array]:
        """For each group, and for all that is outside it."""
        sums = np.bincount(self._cells, values, (self._count + 1) * _BUCKETS).reshape(-1, _BUCKETS)
        return sums[:-1], sums.sum(axis=0) - sums[:-1]


@dataclass(frozen=True)
class _Ratio:
    """[groups]: one sum over another, with each bucket's part in its error and in its denominator."""

    value: Array
    residuals: Array  # [groups, buckets]
    shares: Array  # [groups, buckets]


def _ratio(numerator: Array, denominator: Array) -> _Ratio:
    total = np.maximum(denominator.sum(axis=1, keepdims=True), np.finfo(np.float32).tiny)
    value = numerator.sum(axis=1, keepdims=True) / total
    return _Ratio(value[:, 0], (numerator - value * denominator) / total, denominator / total)


def _estimate(value: Array, residuals: Array, tokens: Array, guess: Array) -> Estimate:
    """Few prompts say little about their own variance, so a `guess` at it counts as some more."""
    others = np.maximum(np.count_nonzero(tokens, axis=1) - 1, 0)
    observed = (residuals**2).sum(axis=1) * (others + 1) * (others > 0)
    freedom = others + parameters.GUESS_PROMPTS
    return Estimate(value, np.sqrt((observed + parameters.GUESS_PROMPTS * guess) / freedom), freedom)


def _guess(tokens: Array, shares: Array, deviations: tuple[float, float]) -> Array:
    """The usual variance of a mean over these tokens, where the mean |delta| is 1."""
    of_token, of_prompt = deviations
    guess: Array = of_token**2 / np.maximum(tokens.sum(axis=1), 1) + of_prompt**2 * (shares**2).sum(axis=1)
    return guess


def _total(cells: Array) -> Array:
    total: Array = cells.sum(axis=1)
    return total


def _log(values: Array) -> Array:
    logarithms: Array = np.log(np.maximum(values, np.finfo(np.float32).tiny))
    return logarithms


class GroupTests:
    def __init__(self, spans: ObservedSpans, tokens: ObservedTokens, noise: Noise, traces: tuple[Trace, Trace]) -> None:
        self._noise, self._baseline = noise, traces[0]
        # The pair's noise over the model's.
        self.level = float(spans.spread.sum(dtype=float) / max(spans.expected.sum(dtype=float), 1e-30))
        # The same for the noise that margins go by: the pair's own, or the model's without a control.
        self.usual = noise.own_body / noise.body
        self._margin_level = max(self.level, self.usual)
        self.shares_rounding = tokens.shares_rounding()

        # The mean delta is minus the KL if the baseline sampled, plus it if the candidate did, and else in between.
        shift, kl = ((sums / tokens.weight).sum(dtype=float) for sums in (tokens.shift, tokens.kl))
        self._kls = float(np.clip(-shift / kl, -1, 1)) if kl else 0.0

        self._bias, self._noise_level = self._bias_test(whole(spans)), self._noise_test(whole(spans))
        self._temperature = self._temperature_test(whole(tokens), tokens)
        self._tests = [self._bias, self._temperature, self._noise_level, self._harm_test(tokens)]
        for grouping in groupings(spans, tokens, traces):
            self._tests += self._tests_of(grouping)

    def findings(self) -> list[Finding]:
        """One for each statistic at most, about the group that shows it best."""
        best = (self._best([test for test in self._tests if test.statistic == name]) for name in _CODES)
        failures = [failure for failure in best if failure]

        # Any fault shows best on some token. And a wrong temperature gives a bias wherever the likely tokens are, as a
        # bias in one place looks somewhat like a temperature. The plainer of the two is named.
        telling = [failure for failure in failures if failure.test.grouping.name != "token"]
        rivals = [failure for failure in telling if failure.test.statistic in ("bias", "temperature")]
        if len(rivals) == 2:
            telling.remove(min(rivals, key=lambda failure: failure.score))
        return [self._finding(failure.test, failure.group) for failure in telling or failures]

    def smallest_bias(self) -> float:
        """As a mean delta in nats, of the kind that is hardest to see: a shift of the logits."""
        observed = self._bias.grouping.observed
        plain = observed.expected.sum(dtype=float) / observed.tokens.sum(dtype=float)
        weighted = observed.usual.sum(dtype=float) / observed.weight.sum(dtype=float)
        return self._smallest(self._bias) * float(max(plain / max(weighted, 1e-30), 1))

    def smallest_temperature_error(self) -> float | None:
        # Beyond a half, an error is no longer in proportion to what it does.
        return smallest if (smallest := self._smallest(self._temperature)) < 0.5 else None

    def smallest_noise(self) -> float:
        """As a mean |delta| in nats."""
        observed = self._noise_level.grouping.observed
        return math.exp(self._smallest(self._noise_level)) * float(observed.expected.sum() / observed.tokens.sum())

    def _reach(self, test: Test) -> Array:
        peers = sum((other.grouping.name is None) == (test.grouping.name is None) for other in self._tests)
        return test.reach(parameters.FALSE_ALARMS / 4 / peers)

    def _smallest(self, test: Test) -> float:
        return float(self._reach(test)[0] + _NINE_IN_TEN * test.estimate.error[0])

    def _best(self, tests: list[Test]) -> _Failure | None:
        """The whole pair's, unless a group has much more of the fault. The whole pair's test comes first."""
        best, least = None, -np.inf
        for test in tests:
            value, error = test.estimate.value, np.maximum(test.estimate.error, 1e-12)
            scores = np.where((value > self._reach(test)) & (value > least), (value - test.limit) / error, 0)
            group = int(scores.argmax())

            to_beat = best.score if best and best.test.grouping.name else 0
            if scores[group] > to_beat:
                best = _Failure(test, group, scores[group])
                least = least if test.grouping.name else _CONCENTRATED * value[group]
        return best

    def _finding(self, test: Test, group: int) -> Finding:
        inside = test.grouping.inside(group)
        loudest = int((inside.spread - inside.expected).argmax())
        return Finding(
            _CODES[test.statistic],
            diverges=True,
            rollouts=len(np.unique(inside.rollout)),
            tokens=int(inside.tokens.sum(dtype=float)),
            message=test.message(group),
            rollout=_id_of(self._baseline, int(inside.rollout[loudest])) if test.grouping.name else None,
            position=int(inside.position[loudest])
            if test.grouping.name and isinstance(inside, ObservedTokens)
            else None,
            grouping=test.grouping.name,
        )

    def _tests_of(self, grouping: Grouping) -> Iterator[Test]:
        if isinstance(grouping.observed, ObservedTokens) and grouping.tests_temperature:
            yield self._temperature_test(grouping, grouping.observed)
        else:
            yield self._bias_test(grouping)
            yield self._contrast_test(grouping)

    def _bias_test(self, grouping: Grouping) -> Test:
        observed, cells = grouping.observed, _Cells(grouping)
        tokens, weight, kl = cells(observed.tokens), cells(observed.weight), cells(observed.kl)
        bias = _ratio(cells(observed.shift) + self._kls * kl, weight)

        total = np.maximum(_total(weight), 1e-30)
        usual = self._margin_level * _total(cells(observed.usual)) / total
        skew = parameters.SKEWED_KLS * _total(cells(observed.kl * observed.skewed)) / total
        limit = grouping.margin.bias * usual + skew + parameters.EQUAL_NATS
        guess = usual**2 * _guess(tokens, bias.shares, parameters.BIAS_DEVIATIONS)
        # The few tokens of a small group may be louder than usual.
        guess = np.maximum(guess, _total(cells(observed.shift**2 / observed.tokens)) / total**2)

        def message(group: int) -> str:
            sign = np.sign(bias.value[group])
            plain = cells(observed.delta)[group].sum() / tokens[group].sum()
            # The test weighs the likely tokens most, and a fault may be theirs alone.
            mean, tokens_meant = sign * plain, "on average"
            if mean < max(limit[group], abs(bias.value[group]) / 2):
                mean, tokens_meant = abs(bias.value[group]), "for likely tokens"
            return (
                f"The candidate's logprobs are {mean:.2g} nats {'higher' if sign > 0 else 'lower'} {tokens_meant}"
                f"{grouping.where(group)}; rounding accounts for at most {limit[group]:.2g}."
            )

        return Test("bias", grouping, _estimate(np.abs(bias.value), bias.residuals, tokens, guess), limit, message, 2)

    def _temperature_test(self, grouping: Grouping, observed: ObservedTokens) -> Test:
        """Dividing the logits by 1 - e moves a token's log-odds by about e times themselves."""
        cells, lever = _Cells(grouping), observed.lever * parameters.TEMPERATURE_SLOPE
        moved = (observed.shift + self._kls * observed.kl) / observed.weight * lever
        tokens, leverage = cells(observed.tokens * (lever != 0)), cells(lever**2)
        slope = _ratio(cells(moved), leverage)

        total = np.maximum(_total(leverage), 1e-30)
        # By the model, since a wrong temperature would raise the KL that is observed, and so excuse itself.
        deviation = parameters.NOISE_DEVIATIONS[0] * self._margin_level * observed.expected
        skew = np.abs(_total(cells(deviation**2 / 2 * observed.skewed * lever))) / total
        body = self._margin_level * self._noise.body
        flattening = parameters.FLATTENING * min(body, parameters.LOUD) * np.where(slope.value > 0, *self._noise.shares)
        limit = parameters.TEMPERATURE_MARGIN + flattening + parameters.LOUD_ERROR * max(body - parameters.LOUD, 0)
        limit += parameters.SKEWED_KLS * skew
        # Certain tokens alone are too little to go by.
        limit += parameters.EQUAL_NATS * _total(cells(np.abs(lever))) / total

        variance = np.maximum(_total(cells((deviation * lever) ** 2)), _total(cells(moved**2)))
        guess = np.where(_total(tokens) > 0, variance / total**2, 1e6)

        def message(group: int) -> str:
            shape, direction = ("sharper", "lower") if slope.value[group] > 0 else ("flatter", "higher")
            percent = 100 * min(abs(slope.value[group]), 0.99)
            return (
                f"The candidate's distributions are {shape}{grouping.where(group)}, as with a temperature roughly "
                f"{percent:.2g}% {direction}; rounding accounts for at most {limit[group]:.1%}."
            )

        estimate = _estimate(np.abs(slope.value), slope.residuals, tokens, guess)
        return Test("temperature", grouping, estimate, limit, message, 2)

    def _noise_test(self, grouping: Grouping) -> Test:
        observed, cells = grouping.observed, _Cells(grouping)
        tokens, expected = cells(observed.tokens), cells(observed.expected)
        allowed = self._noise.slack + _resolution(tokens, expected)

        def message(_: int) -> str:
            size, healthy = observed.size.sum(dtype=float) / tokens.sum(), allowed[0] * expected.sum() / tokens.sum()
            return f"The mean |delta| is {size:.2g} nats; rounding gives at most {healthy:.2g}."

        return Test(
            "noise", grouping, _logarithm(_ratio(cells(observed.spread), expected), tokens), _log(allowed), message
        )

    def _harm_test(self, sample: ObservedTokens) -> Test:
        # Logits do not show how much of their deltas the softmax would cancel.
        grouping = whole(sample.take(~sample.is_logit))
        observed, cells = grouping.observed, _Cells(grouping)
        tokens = cells(observed.tokens)
        kl = _ratio(cells(token_kls(observed.size)), tokens)

        def message(_: int) -> str:
            return (
                f"With the largest deltas capped, the KL between the sides is {kl.value[0]:.2g} nats a token. "
                f"Training tolerates {self._noise.tolerated_kl:.2g}, whether or not it is all rounding."
            )

        return Test("harm", grouping, _logarithm(kl, tokens), np.log([self._noise.tolerated_kl]), message)

    def _contrast_test(self, grouping: Grouping) -> Test:
        observed, cells, margin = grouping.observed, _Cells(grouping), grouping.margin.ratio
        spread, expected, tokens = map(cells.with_rest, (observed.spread, observed.expected, observed.tokens))
        inside, outside = _ratio(spread[0], expected[0]), _ratio(spread[1], expected[1])

        # Where the sides share kernels, a group may be the only one that is rounded differently at all.
        loudest = self.usual * max(self._noise.slack, margin) * self.shares_rounding
        against_rest = margin * outside.value > loudest
        allowed = np.where(against_rest, margin * outside.value, loudest) + _resolution(tokens[0], expected[0])

        residuals = _relative(inside) - against_rest[:, None] * _relative(outside)
        guess = _guess(tokens[0], inside.shares - against_rest[:, None] * outside.shares, parameters.NOISE_DEVIATIONS)
        guess += against_rest * _guess(tokens[1], 0 * outside.shares, parameters.NOISE_DEVIATIONS)

        def message(group: int) -> str:
            count = tokens[0][group].sum()
            healthy = allowed[group] * expected[0][group].sum() / count
            return (
                f"The mean |delta| is {cells(observed.size)[group].sum() / count:.2g} nats{grouping.where(group)}; "
                f"the other tokens' rounding accounts for at most {healthy:.2g}."
            )

        estimate = _estimate(_log(inside.value), residuals, tokens[0], guess)
        return Test("contrast", grouping, estimate, _log(allowed), message)


def _id_of(trace: Trace, number: int) -> str:
    firsts = offsets_of(np.array([chunk.rollouts for chunk in trace.chunks]))
    chunk = int(np.searchsorted(firsts, number, side="right")) - 1
    return str(trace.read(trace.chunks[chunk])["id"][number - firsts[chunk]])


def _resolution(tokens: Array, expected: Array) -> Array:
    """[groups]: what storing logprobs to a few decimals adds to their noise. It is all that certain tokens have."""
    share: Array = parameters.EQUAL_NATS * _total(tokens) / np.maximum(_total(expected), 1e-30)
    return share


def _relative(ratio: _Ratio) -> Array:
    relative: Array = ratio.residuals / np.maximum(ratio.value, np.finfo(np.float32).tiny)[:, None]
    return relative


def _logarithm(ratio: _Ratio, tokens: Array) -> Estimate:
    """Sizes are skewed, and their logarithm less so."""
    return _estimate(
        _log(ratio.value), _relative(ratio), tokens, _guess(tokens, ratio.shares, parameters.NOISE_DEVIATIONS)
    )
