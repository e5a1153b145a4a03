"""Small dumps, laid out as each framework's writer lays them out."""

import io
import json
import pickle
import zipfile

import numpy as np

from rolltape.traces.importers.dumps import import_dumps

PLAIN = {"id": "a", "prompt_token_ids": [1, 2], "token_ids": [3, 4], "logprobs": [-0.5, -1.5]}
PIPELINERL = [
    {
        "text": "…",
        "n_predicted": 7,
        "reward": float(number),
        "logprobs": [-0.5, -0.25],
        "ref_logprobs": [],
        "input_ids": [1, 2, 3, 4 + number],
        "labels": [-100, -100, 3, 4 + number],
        "group_id": "actor0_7",
        "finished": bool(number),
        "visual_features": None,
        "metadata": {"model_version": 4096, "rollout_index": number, "step_index": 0},
    }
    for number in range(2)
]
NEMO_RL = {
    "content": [["question", "answer", "tool", "answer"]],
    "rewards": [1.0],
    "input_lengths": [7],
    "token_ids": [[1, 2, 3, 4, 5, 6, 7, 0, 0]],
    "token_loss_mask": [[0, 0, 1, 1, 0, 1, 1, 0, 0]],
    "sample_loss_mask": [1.0],
    "generation_logprobs": [[0.0, 0.0, -0.5, -1.0, 0.0, -2.0, -0.25, 0.0, 0.0]],
    "prev_logprobs": [[0.0, -9.0, -0.5, -1.125, -9.0, -2.0, -0.25, -9.0, -9.0]],
    "idx": 0,
}
PRIME_RL = {
    "schema_version": 1,
    "step": 3,
    "rank": 1,
    "export_sequence_idx": 0,
    "token_ids": [1, 2, 3, 4],
    "loss_mask": [False, False, True, True],
    "inference_logprobs": [0.0, 0.0, -0.5, None],
    "trainer_logprobs": [-10.8, -4.0, -0.75, -1.0],
    "entropy": [10.8, 3.0, 0.5, 2.0],
    "rl_weights": [None] * 4,
    "ref_kl_weights": [None] * 4,
}
COMPLETION = {
    "request": {"model": "m", "prompt": [[1, 2], [5]], "n": 2, "seed": 10, "temperature": 0.5, "logprobs": 1},
    "response": {
        "id": "cmpl-1",
        "model": "m",
        "choices": [
            {
                "index": index,
                "finish_reason": "length",
                "logprobs": {
                    "tokens": [f"token_id:{20 + index}", "token_id:9"],
                    "token_logprobs": [-2.0, -9999.0],
                    "top_logprobs": [{f"token_id:{20 + index}": -2.0, "token_id:7": -0.5}, {"token_id:8": -0.25}],
                },
            }
            for index in range(4)
        ],
    },
}
CHAT = {
    "request": {"messages": [{"role": "user", "content": "hi"}], "max_completion_tokens": 9, "top_k": 0, "stop": "x"},
    "response": {
        "model": "m",
        "prompt_token_ids": [1, 2],
        "usage": {"prompt_tokens_details": {"cached_tokens": 1}},
        "choices": [
            {
                "index": 0,
                "token_ids": [3],
                "finish_reason": "stop",
                "logprobs": {
                    "content": [{"token": "a", "logprob": -1, "top_logprobs": [{"token": "a", "logprob": -1}]}]
                },
            }
        ],
    },
}
BATCH_INPUT = {"custom_id": "q1", "method": "POST", "url": "/v1/chat/completions", "body": CHAT["request"]}
BATCH_OUTPUT = {"custom_id": "q1", "response": {"status_code": 200, "body": CHAT["response"]}, "error": None}
SLIME_SAMPLE = {
    "group_index": 2,
    "index": 5,
    "tokens": [1, 2, 300, 70000, 5],
    "response_length": 3,
    "reward": 1,
    "loss_mask": None,
    "weight_versions": ["4"],
    "rollout_log_probs": [-0.5, -1.0, -2.0],
    "status": "truncated",
    "metadata": {"anything": {(1, 2): np.float32(3)}},
}
NEMO_GYM = {
    "responses_create_params": {
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "question"}]}],
        "temperature": 0.5,
        "max_output_tokens": 9,
        "metadata": {"extra_body": '{"seed": 4}'},
    },
    "response": {
        "model": "policy_model",
        "output": [
            {"prompt_token_ids": [1, 2], "generation_token_ids": [3], "generation_log_probs": [-0.5]},
            {"type": "function_call_output", "output": "tool"},
            {"prompt_token_ids": [1, 2, 3, 4], "generation_token_ids": [5, 6], "generation_log_probs": [-1.0, -2.0]},
        ],
    },
    "reward": 1.0,
    "_ng_task_index": 7,
    "_ng_rollout_index": 0,
}
GENERATE = {
    "request": {"token_ids": [1, 2], "sampling_params": {"temperature": 0.5, "seed": 3, "logprobs": 0}},
    "response": {
        "request_id": "generate-1",
        "choices": [
            {
                "index": 0,
                "finish_reason": "stop",
                "token_ids": [3, 4],
                "logprobs": {"content": [{"token_id": 3, "logprob": -0.5}, {"token_id": 4, "logprob": -1.5}]},
                "weight_versions": [
                    {"version": "default", "start": 0, "end": 1},
                    {"version": "step-7", "start": 1, "end": 2},
                ],
            }
        ],
    },
}
STREAM = {
    "request": CHAT["request"] | {"stream": True},
    "response": [
        {"model": "m", "prompt_token_ids": [1, 2], "choices": [{"index": 0, "delta": {"role": "assistant"}}]},
        {"choices": [{"index": 0, "delta": {}, "token_ids": [3], "logprobs": {"content": [{"logprob": -0.5}]}}]},
        {"choices": [{"index": 0, "delta": {}, "token_ids": [4], "logprobs": {"content": [{"logprob": -1.5}]}}]},
        {"choices": [{"index": 0, "delta": {}, "token_ids": None, "logprobs": None, "finish_reason": "stop"}]},
        {"choices": [], "usage": {"completion_tokens": 2}},
    ],
}
SGLANG = {
    "request": {"input_ids": [1, 2], "sampling_params": {"temperature": 0.5, "max_new_tokens": 9, "regex": "a+"}},
    "response": {
        "text": "aa",
        "output_ids": [3, 4],
        "meta_info": {
            "id": "abc",
            "finish_reason": {"type": "length", "length": 2},
            "completion_tokens": 2,
            "weight_version": "5",
            "output_token_logprobs": [[-0.5, 3, None], [-1.5, 4, None]],
            "output_top_logprobs": [[[-0.5, 3, None]], [[-0.25, 9, None]]],
        },
    },
}


def write_lines(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def import_lines(folder, *lines, name="dump.jsonl", **options):
    return import_dumps(write_lines(folder / name, *lines), folder / "trace", force=True, **options)


def torch_zip(content):
    """torch.save's container, for content without tensors. test_real_dumps.py has torch itself write one with them."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        pickled = content if isinstance(content, bytes) else pickle.dumps(content, protocol=2)
        archive.writestr(zipfile.ZipInfo("0/data.pkl"), pickled)
    return buffer.getvalue()


def write_slime_details(folder, steps=(3, 4)):
    """What --dump-details leaves: each step's samples twice, and an evaluation that counts its samples from 0 again."""
    trained = {"sample_index": 5, "tokens": SLIME_SAMPLE["tokens"], "response_lengths": 3, "loss_masks": [1, 1, 1]}
    trained |= {"rollout_log_probs": SLIME_SAMPLE["rollout_log_probs"], "log_probs": [-0.5, -1.0, -2.125]}
    files = {"rollout_data/{}.pt": SLIME_SAMPLE, "rollout_data/eval_{}.pt": SLIME_SAMPLE, "train_data/{}.pt": trained}
    for step in steps:
        for name, sample in files.items():
            path = folder / name.format(step)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(torch_zip({"rollout_id": step, "samples": [sample]}))


def listed(trace):
    return [(r.id, r.prompt_token_ids.tolist(), r.token_ids.tolist(), r.logprobs.tolist()) for r in trace.rollouts()]
