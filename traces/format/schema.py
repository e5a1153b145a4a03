"""The Arrow schemas of rollouts and events. docs/format.md explains each field."""

import pyarrow as pa

# The finish reason of a rollout that was still in flight when its recording ended.
PARTIAL = "partial"

_INTS = pa.list_(pa.int32())
_FLOATS = pa.list_(pa.float32())

# Known when a rollout starts.
START_FIELDS = [
    pa.field("id", pa.string()),
    pa.field("request_id", pa.string()),
    pa.field("group", pa.string()),
    pa.field("time", pa.float64()),
    pa.field("sampling", pa.string()),
    pa.field("seed", pa.int64()),
    pa.field("lora", pa.string()),
    pa.field("cache_salt", pa.string()),
    pa.field("cached_tokens", pa.int32()),
    pa.field("unreplayable", pa.string()),
    pa.field("reward", pa.float64()),
    pa.field("top_k", pa.int32()),
    pa.field("prompt_token_ids", _INTS),
]
# One entry per generated token.
TOKEN_FIELDS = [
    pa.field("token_ids", _INTS),
    pa.field("logprobs", _FLOATS),
    pa.field("ranks", _INTS),
    pa.field("picked_ids", _INTS),
    pa.field("entropies", _FLOATS),
]
# `top_k` entries per generated token, likeliest first, padded with id -1.
TOP_FIELDS = [pa.field("top_ids", _INTS), pa.field("top_logprobs", _FLOATS)]
# From position version_starts[i] on, tokens were sampled under versions[i].
VERSION_FIELDS = [pa.field("version_starts", _INTS), pa.field("versions", _INTS)]
# Known when a rollout ends.
END_FIELDS = [pa.field("finish_reason", pa.string()), pa.field("preempted_at", _INTS)]

ROLLOUTS = pa.schema(START_FIELDS + TOKEN_FIELDS + TOP_FIELDS + VERSION_FIELDS + END_FIELDS)

EVENTS = pa.schema(
    [("time", pa.float64()), ("kind", pa.string()), ("weight_version", pa.int32()), ("details", pa.string())]
)
