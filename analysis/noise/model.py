"""The noise model: how far rounding moves a logprob.

Rounding moves each logit by about the same amount. A logprob moves by that amount over the temperature, times the
probability that the token does *not* hold, so a certain token stays certain. Two numbers then describe a model in one
dtype: the body of its deltas and their tail.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from rolltape.analysis.noise import parameters
from rolltape.analysis.pairing.sampling import divisor
from rolltape.traces.columns import Array
from rolltape.traces.engine import Engine
from rolltape.traces.reader import Trace

Architecture = Literal["dense", "experts", "gpt2", "unknown"]
PRIOR_FILE = Path(__file__).with_name("prior.json")
# An unknown dtype is taken as this one.
_COARSEST = "bfloat16"
# A dump may give only the model's name, such as Qwen3-30B-A3B.
_NAMED_AS_MIXTURE = re.compile(r"-a[\d.]+[bm]\b|moe\b|mixtral|gpt-oss", re.IGNORECASE)


class Measurement(Struct, frozen=True):
    """One model in one dtype, against exact arithmetic."""

    body: Annotated[float, Meta(ge=0, le=1e3)]  # the mean |delta| of an unlikely token at temperature 1, in nats
    tail: Annotated[float, Meta(ge=0, le=1e6)]  # the noise floor, in bodies
    tokens: int  # that it was measured on


Prior = dict[Architecture, dict[str, Measurement]]  # then by dtype


class Noise(Struct, frozen=True):
    """What rounding gives one pair of traces."""

    source: Literal["control", "measured", "prior"]
    architecture: Architecture
    body: float  # of the pair
    tail: float
    slack: float  # a healthy pair's noise is at most this many bodies
    bodies: dict[str, float]  # of one engine, by dtype
    # The body that the pair would have without a control. Tests that no control excuses go by this.
    own_body: float
    shares: tuple[float, float]  # of the pair's variance, the most that each side may be the source of
    # What a control may add.
    tolerated_kl: float = parameters.TOLERATED_KL
    has_spikes: bool = False

    def body_of(self, engine: Engine) -> float:
        return self.bodies[dtype_of(engine)]


def noise_of(baseline: Trace, candidate: Trace) -> Noise:
    """As a replay measured it, or else by the prior."""
    engines = baseline.engine, candidate.engine
    architecture = architecture_of(*engines)
    measured = _stored(baseline) | _stored(candidate)
    known = prior()[architecture]

    dtypes = {dtype_of(source.engine) for trace in (baseline, candidate) for source in trace.sources}
    coarsest = max(dtypes, key=lambda dtype: known[dtype].body, default=_COARSEST)
    # A small sample seldom shows the tail.
    tail = max(known[coarsest].tail, (known | measured)[coarsest].tail)
    bodies = {dtype: max((known | measured)[dtype].body, parameters.LOWEST_FLOOR / tail) for dtype in known}

    # Quantizing one side alone changes the model, and is held to the dtype's noise.
    schemes = {(engine.quantization, engine.kv_cache_dtype) for engine in engines}
    if len(schemes) == 1 and any(schemes.pop()):
        bodies = dict.fromkeys(bodies, parameters.QUANTIZED_FACTOR * bodies[_COARSEST])

    sides = np.array([bodies[dtype_of(engine)] for engine in engines])
    body, shares = float(combined(*sides)), sides**2 / (sides**2).sum()
    # A side of unknown dtype may be exact.
    shares[[not engine.dtype for engine in engines[::-1]]] = 1

    is_measured = coarsest in measured
    return Noise(
        source="measured" if is_measured else "prior",
        architecture=architecture,
        body=body,
        tail=tail,
        slack=parameters.MEASURED_SLACK if is_measured else parameters.PRIOR_SLACK,
        bodies=bodies,
        own_body=body,
        shares=tuple(shares.tolist()),
    )


@cache
def prior() -> Prior:
    return msgspec.json.decode(PRIOR_FILE.read_bytes(), type=Prior)


def architecture_of(*engines: Engine) -> Architecture:
    is_known = any(engine.architecture for engine in engines)
    if any(engine.experts or (not is_known and _NAMED_AS_MIXTURE.search(engine.model or "")) for engine in engines):
        return "experts"
    # GPT-2's logits lie around -60, not 20, where 16-bit steps are wider.
    if any("gpt2" in str(engine.architecture or engine.model).lower() for engine in engines):
        return "gpt2"
    return "dense" if is_known else "unknown"


def dtype_of(engine: Engine) -> str:
    """One of those that the prior knows."""
    dtype = "float32" if engine.arithmetic == "float64" else engine.arithmetic
    return dtype if dtype in prior()["unknown"] else _COARSEST


def _stored(trace: Trace) -> dict[str, Measurement]:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(trace.replay.get("noise", {}), dict[str, Measurement])
    return {}


def measure(exact: Sequence[Array], rounded: Sequence[Array], temperatures: Sequence[float]) -> Measurement:
    """From the logprobs that some rollouts have in float32, and in the dtype to measure."""
    one, other = np.concatenate(exact), np.concatenate(rounded)
    divisors = np.repeat(divisor(np.array(temperatures), "processed_logprobs"), list(map(len, exact)))
    finite = np.isfinite(one) & np.isfinite(other)
    sizes = np.abs(other[finite] - one[finite]) * divisors[finite]
    return fit(sizes, lower_probability(one[finite], other[finite]))


def fit(sizes: Array, probability: Array) -> Measurement:
    """From tokens' |delta| at temperature 1, and their probabilities."""
    if not sizes.any():
        return Measurement(0.0, 0.0, len(sizes))

    shape = floor_at(probability, 1.0)
    floor = float(np.quantile(sizes / shape, 1 - parameters.ABOVE_FLOOR, method="lower"))
    body = float(np.minimum(sizes, floor * shape).sum() / max((1 - probability).sum(), 1))
    return Measurement(body, floor / body if body else 0.0, len(sizes))


def token_kls(sizes: Array) -> Array:
    """Each token's part in the KL between the sides, whichever sampled it."""
    kls: Array = np.minimum(sizes, parameters.HARMFUL_NATS) ** 2 / 2
    return kls


def combined(body: Array, other: Array) -> Array:
    """The noisier side's, and a quarter more for two that are equal: their errors are partly the same."""
    both: Array = np.cbrt(body**3 + other**3)
    return both


def lower_probability(baseline: Array, candidate: Array) -> Array:
    lower: Array = np.minimum(baseline, candidate)
    if not lower.max(initial=0) <= 0:
        np.minimum(lower, 0, out=lower)
    return np.exp(lower, out=lower)


def floor_at(probability: Array, scale: Array | float) -> Array:
    """`scale` is the floor of an unlikely token."""
    floor: Array = (1 + parameters.CERTAIN_SHARE) - probability
    floor *= scale
    return floor
