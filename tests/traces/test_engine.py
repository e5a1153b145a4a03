import re

import pytest

from rolltape.traces.engine import HARMLESS, INCIDENTAL, NUMERICS, Engine

HF = "model_config.hf_config."
STEP = {"scheduler_config.max_num_batched_tokens": 2048}


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [
        ({}, "arithmetic", "float32"),
        ({"worker.float32_matmul": "tf32"}, "arithmetic", "float16"),
        ({"model_config.head_dtype": "torch.float32"}, "head_dtype", "float32"),
        ({"model_config.quantization": "fp8"}, "quantization", "fp8"),
        ({"cache_config.cache_dtype": "fp8_e5m2"}, "kv_cache_dtype", "fp8_e5m2"),
        ({"cache_config.cache_dtype": "auto"}, "kv_cache_dtype", None),
        ({"cache_config.cache_dtype": "bfloat16"}, "kv_cache_dtype", None),
        ({HF + "model_type": "llama"}, "architecture", "llama"),
        ({HF + "rope_parameters.rope_theta": 1e4, "other": 1}, "hf_config", {"rope_parameters.rope_theta": 1e4}),
        ({}, "experts", None),
        ({HF + "model_type": "llama"}, "experts", 0),
        ({HF + "num_local_experts": 8, HF + "num_experts_per_tok": 2}, "experts", 8),
        ({HF + "text_config.n_routed_experts": 64, HF + "n_shared_experts": 128}, "experts", 64),
        ({"cache_config.block_size": 16}, "page_size", 16),
        ({"cache_config.block_size": "many"}, "page_size", None),
        (STEP | {"scheduler_config.enable_chunked_prefill": True}, "prefill_chunk", 2048),
        (STEP | {"scheduler_config.enable_chunked_prefill": False}, "prefill_chunk", None),
        ({}, "prefix_caching", None),
        ({"cache_config.enable_prefix_caching": None}, "prefix_caching", False),
        ({"cache_config.enable_prefix_caching": True}, "prefix_caching", True),
        (STEP, "has_fixed_logprobs_mode", True),
        ({"model_config.logprobs_mode": "raw_logprobs"}, "has_fixed_logprobs_mode", False),
    ],
)
def test_settings_under_neutral_names(config, name, value):
    assert getattr(Engine("vllm", dtype="fp32", runner="MR1", config=config), name) == value


@pytest.mark.parametrize(
    ("name", "matching"),
    [
        ("parallel_config.master_port", [INCIDENTAL, HARMLESS]),
        ("cache_config.num_gpu_blocks", [HARMLESS]),
        ("parallel_config.tensor_parallel_size", [NUMERICS]),
        ("cache_config.enable_prefix_caching", []),
    ],
)
def test_kinds_of_setting(name, matching):
    assert [kind for kind in (INCIDENTAL, HARMLESS, NUMERICS) if re.search(kind, name)] == matching
