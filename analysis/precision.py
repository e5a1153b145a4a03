"""How coarsely an engine rounds: the scale of its noise floor at temperature 1."""

from rolltape.analysis.floor import dtype_scale
from rolltape.traces.engine import Engine
from rolltape.traces.reader import Trace

_QUANTIZED_FACTOR = 2.0


def rounding_scales(trace: Trace, other: Trace | None) -> dict[str, float]:
    """By source name."""
    return {source.name: _scale(source.engine, other and other.engine) for source in trace.sources}


def _scale(engine: Engine, other: Engine | None) -> float:
    # Quantising one side alone changes the model, and is held to the dtype's floor.
    if other and _quantization(engine) and _quantization(engine) == _quantization(other):
        return _QUANTIZED_FACTOR * dtype_scale("bfloat16")
    return dtype_scale(engine.dtype)


def _quantization(engine: Engine) -> list[str]:
    weights = engine.config.get("model_config.quantization")
    cache = str(engine.config.get("cache_config.cache_dtype"))
    return [str(method) for method in (weights, cache.startswith("fp8") and cache) if method]
