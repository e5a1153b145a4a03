"""How coarsely an engine rounds: the scale of its noise floor at temperature 1."""

import numpy as np

from rolltape.analysis.noise.model import BFLOAT16_SCALE, dtype_scale
from rolltape.analysis.pairing.sampling import divisor, temperatures_and_edges
from rolltape.traces.columns import flat_values, lengths_of, offsets_of
from rolltape.traces.engine import Engine
from rolltape.traces.reader import Trace

_QUANTIZED_FACTOR = 2.0
# GPT-2's logits lie around -60, not 20, where bfloat16's steps are two to four times as wide.
_GPT2_FACTOR = 2.0
_SCALE_PER_STEP = 2.4
_STEPS = 2.0 ** np.arange(-3, 3)
_GAPS = 4
_TOKENS_NEEDED, _TOKENS_READ = 100, 5000


def rounding_scales(trace: Trace, other: Trace | None) -> dict[str, float]:
    """By source name."""
    coarse = dtype_scale(trace.engine.dtype) == BFLOAT16_SCALE and other is not None
    measured = _SCALE_PER_STEP * logit_step(trace) if coarse else 0
    return {source.name: _scale(source.engine, (other or trace).engine, measured) for source in trace.sources}


def arithmetic(engine: Engine) -> str | None:
    """The dtype that the engine's results are as exact as. TF32 multiplies with float16's ten bits of mantissa."""
    return "float16" if engine.config.get("worker.float32_matmul") == "tf32" else engine.dtype


def _scale(engine: Engine, other: Engine, measured: float) -> float:
    # Quantising one side alone changes the model, and is held to the dtype's floor.
    quantized = _quantization(engine) and _quantization(engine) == _quantization(other)
    scale = _QUANTIZED_FACTOR * BFLOAT16_SCALE if quantized else dtype_scale(arithmetic(engine))
    family = engine.config.get("model_config.hf_config.model_type") or engine.model or other.model
    if scale != dtype_scale("float32") and "gpt2" in str(family).lower():
        scale *= _GPT2_FACTOR
    return max(scale, measured) if scale >= BFLOAT16_SCALE else scale


def _quantization(engine: Engine) -> list[str]:
    weights = engine.config.get("model_config.quantization")
    cache = str(engine.config.get("cache_config.cache_dtype"))
    return [str(method) for method in (weights, cache.startswith("fp8") and cache) if method]


def logit_step(trace: Trace) -> float:
    """The usual step between the values that the logits can take, from the gaps in the first top-k lists; else 0."""
    if not trace.chunks:
        return 0
    batch = trace.read(trace.chunks[0])
    top_k, lengths = batch["top_k"].to_numpy(), lengths_of(batch["token_ids"])
    if not (top_k > _GAPS).any():
        return 0
    widths = np.repeat(top_k, lengths)
    tokens = np.flatnonzero(widths > _GAPS)
    tokens = tokens[:: len(tokens) // _TOKENS_READ + 1]
    tops = flat_values(batch["top_logprobs"])[offsets_of(widths)[tokens, None] + np.arange(_GAPS + 1)]
    divisors = np.repeat(divisor(temperatures_and_edges(batch["sampling"])[0], trace.engine.logprobs_mode), lengths)
    # Only where the likeliest token is in doubt does rounding move the logprobs.
    doubtful = np.isfinite(tops).all(axis=1) & (tops[:, 0] > tops[:, -1]) & (tops[:, 0] < tops[:, 1] + 3)
    if doubtful.sum() < _TOKENS_NEEDED:
        return 0
    gaps = (np.diff(tops[doubtful]) * divisors[tokens[doubtful], None])[:, :, None]
    on_grid = (np.abs(gaps - np.round(gaps / _STEPS) * _STEPS) < 1e-3).all(axis=1)
    return float((on_grid * _STEPS).max(axis=1).mean())
