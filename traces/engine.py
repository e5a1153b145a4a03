"""What a trace says about an engine: its description and the events in its life."""

import re
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rolltape.traces.dtypes import dtype_name

Value = TypeVar("Value")

# In `Engine.config`, of a dump that does not say how it truncated: the likeliest token that it was seen to cut off.
LIKELIEST_CUT_OFF = "import.likeliest_cut_off"

_UNQUANTIZED = (None, "auto", "float32", "float16", "bfloat16")
# What transformers' configurations call the number of experts.
_EXPERTS = re.compile(r"(^|[._])(num|n)_(local_|routed_)?experts$")


@dataclass(frozen=True)
class SettingNames:
    """Where a family of engines keeps each setting in `Engine.config`."""

    head_dtype: str
    quantization: str
    kv_cache_dtype: str
    page_size: str
    prefix_caching: str
    chunked_prefill: str
    tokens_per_step: str
    logprobs_mode: str
    hf_config: str  # the prefix of the model's own configuration

    # These are regular expressions, also valid in DuckDB.
    incidental: str  # ids, addresses, folders and timings: they only tell one run from another
    harmless: str  # others that may be worth showing, but cannot move a logprob
    numerics: str  # those that change how the kernels round


_VLLM = SettingNames(
    head_dtype="model_config.head_dtype",
    quantization="model_config.quantization",
    kv_cache_dtype="cache_config.cache_dtype",
    page_size="cache_config.block_size",
    prefix_caching="cache_config.enable_prefix_caching",
    chunked_prefill="scheduler_config.enable_chunked_prefill",
    tokens_per_step="scheduler_config.max_num_batched_tokens",
    logprobs_mode="model_config.logprobs_mode",
    hf_config="model_config.hf_config.",
    incidental=(
        r"(instance_id|engine_id|[._]port|_port_list|_ip|_addr|cache_dir|download_dir|profiler_dir|dump_path"
        r"|compilation_time|served_model_name|config\.transformers_version)$|^observability_config\."
    ),
    harmless=r"_dir$|path$|served|_digest|pu_blocks|hash_algo|^recorder\.",
    numerics="quantization|cache_dtype|attention_backend|parallel_size",
)
# By `Engine.name`. Any other engine, such as the reference, describes itself in vLLM's names.
_FAMILIES = {"vllm": _VLLM}

# Each matches a part of the name of such a setting, in any family.
INCIDENTAL = "|".join(names.incidental for names in _FAMILIES.values())
HARMLESS = "|".join(f"{names.incidental}|{names.harmless}" for names in _FAMILIES.values())
NUMERICS = "|".join(names.numerics for names in _FAMILIES.values())


@dataclass(frozen=True)
class Engine:
    """Whatever produced the logprobs: vLLM, the reference, a trainer or a dump. None means unknown.

    The fields are stored. The properties read `config`, so that no other code needs an engine's own names.
    """

    name: str | None = None
    version: str | None = None
    model: str | None = None
    tokenizer: str | None = None
    dtype: str | None = None
    logprobs_mode: str | None = None
    device: str | None = None
    runner: str | None = None
    # Digests that agree across engines when the vocabulary, or the weights at start, are the same.
    tokenizer_digest: str | None = None
    weights_digest: str | None = None
    packages: dict[str, Any] = field(default_factory=dict)  # versions; an imported one may be null
    # The engine arguments that the user set.
    arguments: dict[str, Any] = field(default_factory=dict)
    # Everything as resolved, under dotted names such as "cache_config.enable_prefix_caching".
    config: dict[str, Any] = field(default_factory=dict)
    # `weights_digest` is of the embedding. These are of other parts: compare them with `identity.same_parts`.
    part_digests: str | None = None

    @property
    def title(self) -> str:
        return " ".join(filter(None, [self.name or "unknown engine", self.version]))

    @property
    def arithmetic(self) -> str | None:
        """The dtype that the results are as exact as. TF32 multiplies with float16's ten bits of mantissa."""
        return "float16" if self.uses_tf32 else dtype_name(self.dtype)

    @property
    def uses_tf32(self) -> bool:
        return self._setting("worker.float32_matmul", str) == "tf32"

    @property
    def head_dtype(self) -> str | None:
        return dtype_name(self._setting(self._names.head_dtype, str))

    @property
    def quantization(self) -> str | None:
        """How the weights are quantized, if they are."""
        return self._setting(self._names.quantization, str) or None

    @property
    def kv_cache_dtype(self) -> str | None:
        """None unless the KV cache is quantized."""
        dtype = self._setting(self._names.kv_cache_dtype, str)
        return None if dtype_name(dtype) in _UNQUANTIZED else dtype

    @property
    def hf_config(self) -> dict[str, Any]:
        """The model's configuration as the engine resolved it, under transformers' names, dotted where they nest."""
        prefix = self._names.hf_config
        return {name.removeprefix(prefix): value for name, value in self.config.items() if name.startswith(prefix)}

    @property
    def architecture(self) -> str | None:
        """The model type, such as "llama"."""
        return self._setting(self._names.hf_config + "model_type", str) or None

    @property
    def experts(self) -> int | None:
        """In a layer; 0 for a dense model."""
        counts = [value for name, value in self.hf_config.items() if _EXPERTS.search(name) and type(value) is int]
        return max(counts, default=0 if self.architecture else None)

    @property
    def page_size(self) -> int | None:
        """Tokens in a block of the KV cache."""
        return self._setting(self._names.page_size, int)

    @property
    def prefill_chunk(self) -> int | None:
        """The most tokens that a step computes. None unless prefill is chunked."""
        is_chunked = self._setting(self._names.chunked_prefill, bool)
        return self._setting(self._names.tokens_per_step, int) if is_chunked else None

    @property
    def prefix_caching(self) -> bool | None:
        name = self._names.prefix_caching
        return bool(self.config[name]) if name in self.config else None

    @property
    def has_fixed_logprobs_mode(self) -> bool:
        """Whether the engine is known to lack a setting that chooses between raw and processed logprobs."""
        return bool(self.runner and self.config) and self._names.logprobs_mode not in self.config

    @property
    def _names(self) -> SettingNames:
        return _FAMILIES.get(self.name or "", _VLLM)

    def _setting(self, name: str, kind: type[Value]) -> Value | None:
        """A trace may hold anything, so a value of another type counts as unknown."""
        value = self.config.get(name)
        return value if isinstance(value, kind) else None


@dataclass(frozen=True)
class Event:
    """A weight update, label, cache reset, pause and so on; docs/format.md lists the kinds."""

    time: float
    kind: str
    weight_version: int
    details: dict[str, Any] = field(default_factory=dict)
