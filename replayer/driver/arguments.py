"""Which of a recording's engine arguments a replay takes over.

A trace is data from anywhere, so nothing in it may choose code to run or a place to write. Numbers and switches cannot
name either. Text can, and is taken only where it is a bare word under a known name, or says where the model is.
"""

import math
import re
from typing import Any

from rolltape.traces.engine import Engine

_WORD = re.compile(r"[\w+-]+")
_TAKES_A_WORD = re.compile(
    r"(.*dtype|.*backend|.*_mode|mode|quantization|(rope_)?type|model_impl|task|runner|convert|generation_config"
    r"|scheduling_policy|prefix_caching_hash_algo|config_format|reasoning_parser|custom_ops|lora_target_modules)"
)
_MODEL_LOCATIONS = {"tokenizer", "revision", "tokenizer_revision", "hf_config_path", "generation_config"}
_SWITCHES_ON_CODE = re.compile(r"trust|allow|remote|insecure|nsight|pickle|weights_only|^_|\.")
# These take only as a whole: half of one would be another setting.
_NEVER = {"speculative_config", "kv_transfer_config", "ec_transfer_config", "additional_config", "logits_processors"}
# How the engine was deployed, which has no bearing on its logprobs.
_DEPLOYMENT = re.compile(
    r"model|served_model_name|hf_token|download_dir|load_format|device(_ids)?|skip_tokenizer_init|_api_process_.*"
    r"|distributed_.*|data_parallel_.*|master_.*|nnodes|node_rank|enable_sleep_mode|weight_transfer_config"
    r"|(dis|en)able_log_.*|max_log_len|use_tqdm_on_load|otlp_.*|collect_detailed_traces|kv_events_config"
    r"|profiler_config|logging_config|log_level|allowed_(local_)?media_.*"
    # It adds methods for the trainer to call, and a replay calls none.
    r"|worker_extension_cls"
)
# These divide or move experts among workers, and vLLM refuses some of them without enough. The first need data
# parallelism, and the others any second worker.
_OF_DATA_PARALLELISM = re.compile(r"all2all_backend|enable_elastic_ep|enable_dbo|dbo_.*|ubatch_size|.*_for_dp_.*")
_OF_EXPERT_PARALLELISM = re.compile(
    r"enable_expert_parallel|enable_eplb|eplb_.*|num_redundant_experts|expert_placement_strategy|enable_ep_.*"
)

# Resolved settings that bear on logprobs, as the argument that sets each and where a recording holds it.
_RESOLVED = {
    "enable_prefix_caching": "cache_config.enable_prefix_caching",
    "async_scheduling": "scheduler_config.async_scheduling",
    "enable_chunked_prefill": "scheduler_config.enable_chunked_prefill",
    "head_dtype": "model_config.head_dtype",
    "kv_cache_dtype": "cache_config.cache_dtype",
    "quantization": "model_config.quantization",
    "enforce_eager": "model_config.enforce_eager",
    "disable_cascade_attn": "model_config.disable_cascade_attn",
    "max_model_len": "model_config.max_model_len",
    "max_num_seqs": "scheduler_config.max_num_seqs",
    "max_num_batched_tokens": "scheduler_config.max_num_batched_tokens",
    "seed": "model_config.seed",
}


def carry_over(engine: Engine, pin: bool = False) -> tuple[dict[str, Any], list[str]]:
    """The arguments to pass on, and the names of those that only the user may pass again."""
    wanted = {name: value for name, value in engine.arguments.items() if not _DEPLOYMENT.fullmatch(name)}
    # A dump does not say what was set, and a trainer sets an fp32 head by patching the model.
    if not engine.config and engine.dtype:
        wanted.setdefault("dtype", engine.dtype)
    if engine.head_dtype == "float32" != engine.dtype:
        wanted.setdefault("head_dtype", "float32")
    if pin or lost_its_arguments(engine):
        wanted |= resolved_settings(engine)

    withheld: list[str] = []
    return _inert_members(wanted, "", withheld), withheld


def lost_its_arguments(engine: Engine) -> bool:
    """A front end that ran without the recorder has told it nothing, not even the model."""
    return engine.name == "vllm" and "model_config.model" in engine.config and not engine.arguments


def on_one_engine(carried: dict[str, Any], recorded: Engine, settings: dict[str, Any]) -> dict[str, Any]:
    """A replay has no data parallelism. Where that divided the experts, they get as many workers in another way."""
    config, carried = recorded.config, dict(carried)
    replicas = config.get("parallel_config.data_parallel_size")
    has_experts = any(re.search(r"hf_config.*\.(num|n)_\w*experts$", name) and config[name] for name in config)
    if type(replicas) is int and replicas > 1 and has_experts and "tensor_parallel_size" not in settings:
        workers = replicas * _count(config.get("parallel_config.tensor_parallel_size"))
        heads = next((value for name, value in config.items() if name.endswith("_config.num_attention_heads")), None)
        carried["tensor_parallel_size"] = tensor = math.gcd(workers, _count(heads or workers))
        if workers > tensor:
            carried["pipeline_parallel_size"] = workers // tensor * _count(carried.get("pipeline_parallel_size"))

    is_one_worker = _count((carried | settings).get("tensor_parallel_size")) == 1
    return {
        name: value
        for name, value in carried.items()
        if not (_OF_DATA_PARALLELISM.fullmatch(name) or (is_one_worker and _OF_EXPERT_PARALLELISM.fullmatch(name)))
    }


def _count(value: Any) -> int:
    return value if type(value) is int and value > 0 else 1


def resolved_settings(engine: Engine) -> dict[str, Any]:
    """What the engine ran with, whether the user set it or not, as arguments."""
    found: dict[str, Any] = {"logprobs_mode": engine.logprobs_mode, "dtype": engine.dtype}
    found |= {name: engine.config.get(place) for name, place in _RESOLVED.items()}
    if engine.name == "vllm" and engine.config:
        # Releases from before these switches behave as if they were off.
        found |= {name: bool(found[name]) for name in ("async_scheduling", "enable_prefix_caching")}
    if found["head_dtype"] != "float32" or engine.dtype == "float32":
        found["head_dtype"] = None
    return {name: value for name, value in found.items() if value is not None}


def differing_settings(good: Engine, bad: Engine) -> dict[str, Any]:
    """The good engine's value of each setting that differs, likeliest first."""
    wanted, found = resolved_settings(good), resolved_settings(bad)
    if good.name == "transformers":
        wanted["logprobs_mode"] = "processed_logprobs"
    differing = {name: value for name, value in wanted.items() if value != found.get(name)}
    if "head_dtype" in found and "head_dtype" not in wanted and good.dtype != "float32":
        differing["head_dtype"] = "model"
    if {good.runner, bad.runner} == {"MR1", "MR2"}:
        differing["VLLM_USE_V2_MODEL_RUNNER"] = int(good.runner == "MR2")
    # A forced replay draws no random numbers.
    differing.pop("seed", None)
    return dict(sorted(differing.items(), key=lambda item: item[0] != "logprobs_mode"))


def _inert_members(values: dict[str, Any], prefix: str, withheld: list[str]) -> dict[str, Any]:
    kept = {}
    for name, value in values.items():
        if name == "speculative_config" and _is_ngram(value):
            kept[name] = value
        elif isinstance(value, dict) and name not in _NEVER and not _SWITCHES_ON_CODE.search(name):
            if members := _inert_members(value, f"{prefix}{name}.", withheld):
                kept[name] = members
        elif _is_inert(prefix, name, value):
            kept[name] = value
        elif value:
            withheld.append(prefix + name)
    return kept


def _is_ngram(config: Any) -> bool:
    """The one kind of speculation that loads no second model."""
    if not isinstance(config, dict) or config.get("method") != "ngram":
        return False
    return all(
        name == "method" or (type(value) is int and _is_inert("", name, value)) for name, value in config.items()
    )


def _is_inert(prefix: str, name: str, value: Any) -> bool:
    if name in _NEVER or _SWITCHES_ON_CODE.search(name):
        return False
    if isinstance(value, list):
        return all(_is_inert(prefix, name, item) for item in value)
    if isinstance(value, str):
        is_location = not prefix and name in _MODEL_LOCATIONS
        return is_location or bool(_TAKES_A_WORD.fullmatch(name) and _WORD.fullmatch(value))
    return not isinstance(value, dict)


def without_model(carried: dict[str, Any], recorded: str | None) -> dict[str, Any]:
    """For another model than the recorded one: leaves out what belongs to that."""
    separate_tokenizer = carried.get("tokenizer") not in (None, recorded)
    bound = {"revision"} if separate_tokenizer else {"revision", "tokenizer", "tokenizer_revision"}
    return {name: value for name, value in carried.items() if name not in bound}
