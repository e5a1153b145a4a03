"""Logs in the shapes of vLLM's and SGLang's protocol classes. test_real_dumps.py has a real vLLM write some."""

import copy
import json

import pytest

from rolltape.traces.errors import RolltapeError
from tests.traces.importers.dumps import CHAT, COMPLETION, GENERATE, SGLANG, STREAM, import_lines, listed

ROLLOUT = ("1", [1, 2], [3, 4], [-0.5, -1.5])
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}
EVENTS = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in STREAM["response"]) + "data: [DONE]\n\n"


def asking(line, **fields):
    return line | {"request": line["request"] | fields}


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({"response_format": TAG}, {"structured_outputs": {"structural_tag": json.dumps(TAG)}}),
        ({"structured_outputs": {"regex": "a", "json": None}}, {"structured_outputs": {"regex": "a"}}),
        (
            {"structured_outputs": {"disable_any_whitespace": True}, "response_format": {"type": "json_object"}},
            {"structured_outputs": {"disable_any_whitespace": True, "json_object": True}},
        ),
        ({"extra_body": {"thinking_token_budget": 0}}, {"thinking_token_budget": 0}),
        ({"vllm_xargs": {"target": 5}}, {"extra_args": {"target": 5}}),
        ({"watermarking": True}, {"watermarking": True}),
    ],
)
def test_what_shapes_the_distribution_is_kept(tmp_path, given, stored):
    assert stored.items() <= next(import_lines(tmp_path, asking(CHAT, **given)).rollouts()).sampling.items()


@pytest.mark.parametrize(
    "line",
    [
        asking(CHAT, logits_processors=["mine.Processor"]),
        asking(GENERATE, features={"mm_hashes": {"image": ["a"]}}),
        asking(SGLANG, custom_logit_processor="…"),
        asking(SGLANG, image_data=["…"]),
        asking(SGLANG, lora_path="adapter"),
    ],
)
def test_what_cannot_be_kept_is_marked(tmp_path, line):
    assert next(import_lines(tmp_path, line).rollouts()).unreplayable


def test_chosen_tokens_are_no_top_k(tmp_path):
    trace = import_lines(tmp_path, asking(COMPLETION, logprob_token_ids=[7]))
    assert [rollout.top_k for rollout in trace.rollouts()] == [0] * 4


def test_generate_keeps_its_parameters_and_weight_versions(tmp_path):
    trace = import_lines(tmp_path, GENERATE)
    [rollout] = trace.rollouts()
    assert (listed(trace), rollout.sampling) == ([ROLLOUT], {"temperature": 0.5, "seed": 3})
    assert rollout.spans() == {0: (0, 1), 7: (1, 2)}
    assert [(e.weight_version, e.details["label"]) for e in trace.sources[0].events] == [(0, "default"), (7, "step-7")]


@pytest.mark.parametrize(
    "response",
    [STREAM["response"], EVENTS, EVENTS.splitlines(), {"status_code": 200, "body": EVENTS.replace("\n", "\r\n")}],
)
def test_a_stream_is_joined(tmp_path, response):
    trace = import_lines(tmp_path, STREAM | {"response": response})
    assert (listed(trace), next(trace.rollouts()).finish_reason, trace.engine.model) == ([ROLLOUT], "stop", "m")


def test_a_broken_stream_is_not_taken_for_a_whole_one(tmp_path):
    chunks = STREAM["response"]
    broken = [chunks[:2], [*chunks[:2], {"error": {"message": "died"}}], [chunks[0], *chunks[2:]]]
    trace = import_lines(tmp_path, *(STREAM | {"response": response} for response in broken))
    assert [(rollout.id, rollout.finish_reason) for rollout in trace.rollouts()] == [("1", "abort")]
    assert list(trace.dropped.values()) == [1, 1]
    with pytest.raises(RolltapeError, match="one chunk of a stream"):
        import_lines(tmp_path, *(STREAM | {"response": chunk} for chunk in chunks))


def test_an_error_page_is_a_failed_request(tmp_path):
    pages = [{"status_code": 502, "body": "<html>"}, "Internal Server Error"]
    assert import_lines(tmp_path, CHAT, *(CHAT | {"response": page} for page in pages)).dropped == {
        "the request failed": 2
    }


def test_sglangs_generate(tmp_path):
    trace = import_lines(tmp_path, SGLANG)
    [rollout] = trace.rollouts()
    assert (listed(trace), trace.engine.name, rollout.finish_reason) == ([ROLLOUT], "sglang", "length")
    assert rollout.sampling == {"temperature": 0.5, "max_tokens": 9, "structured_outputs": {"regex": "a+"}}
    assert (rollout.top_ids.tolist(), rollout.versions.tolist()) == ([[3], [9]], [5])


def test_sglangs_batches(tmp_path):
    sampling = [{"temperature": 0.5, "n": 2}, {"temperature": 1, "n": 2}]
    line = asking(SGLANG, input_ids=[[1], [2]], sampling_params=sampling) | {"response": [SGLANG["response"]] * 4}
    found = [(r.id, r.prompt_token_ids[0], r.sampling["temperature"]) for r in import_lines(tmp_path, line).rollouts()]
    assert found == [("1/0", 1, 0.5), ("1/1", 1, 0.5), ("1/2", 2, 1), ("1/3", 2, 1)]


@pytest.mark.parametrize("start", [0, 1], ids=["cumulative", "incremental"])
def test_sglangs_streams(tmp_path, start):
    def chunk(part):
        meta = SGLANG["response"]["meta_info"]
        lists = {name: meta[name][part] for name in ("output_token_logprobs", "output_top_logprobs")}
        return {"output_ids": [3, 4][part], "meta_info": meta | lists | {"completion_tokens": part.stop}}

    line = asking(SGLANG, stream=True) | {"response": [chunk(slice(0, 1)), chunk(slice(start, 2))]}
    assert listed(import_lines(tmp_path, line)) == [ROLLOUT]


def test_sglangs_chat_is_not_taken_for_vllms(tmp_path):
    line = copy.deepcopy(asking(CHAT, seed=1, n=2))
    choice = line["response"]["choices"][0]
    choice |= {"matched_stop": None, "response_token_ids": choice.pop("token_ids")}
    line["response"]["choices"].append(choice | {"index": 1})
    trace = import_lines(tmp_path, line)
    assert trace.engine.name == "sglang"
    assert [(r.token_ids.tolist(), r.sampling["seed"]) for r in trace.rollouts()] == [([3], 1), ([3], 1)]


@pytest.mark.parametrize(("other", "rank", "top"), [(7, 2, [[7, 3]]), (7, 40, [[7]]), (3, None, None)])
def test_generates_top_k(tmp_path, other, rank, top):
    """vLLM 0.18 gives each entry the sampled token's id. Later releases give ids and ranks."""
    sampled = {"token_id": 3, "logprob": -6.0, "rank": rank}
    content = [sampled | {"top_logprobs": [sampled, {"token_id": other, "logprob": -0.5}]}]
    line = GENERATE | {"response": {"choices": [{"token_ids": [3], "logprobs": {"content": content}}]}}
    [rollout] = import_lines(tmp_path, line).rollouts()
    assert (rollout.top_ids.tolist() if rollout.top_k else None) == top


def test_whole_numbers_that_pandas_wrote_with_a_point(tmp_path):
    line = json.loads(json.dumps(SGLANG).replace('"5"', "5"), parse_int=float)
    [rollout] = import_lines(tmp_path, line).rollouts()
    assert (rollout.top_ids.tolist(), rollout.versions.tolist()) == ([[3], [9]], [5])
