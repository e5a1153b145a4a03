"""0.8.5's V1 engine, with its core in a spawned process. It has no CPU worker, so made-up samples stand in for one."""

import os
from types import SimpleNamespace

os.environ.update(VLLM_USE_V1="1", VLLM_WORKER_MULTIPROC_METHOD="spawn")

import torch
from common import options, received, save
from vllm import EngineArgs, SamplingParams
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput


class MadeUp(Executor):
    def _init_executor(self):
        model = torch.nn.Linear(4, 4)
        model.load_weights = lambda weights: None
        runner = SimpleNamespace(get_model=lambda: model, vllm_config=self.vllm_config, device=torch.device("cpu"))
        runner.input_batch = None
        self._worker = SimpleNamespace(model_runner=runner)
        self._remaining, self._rows, self._sampled = {}, [], 0

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        cache = {"layer": FullAttentionSpec(16, 1, 8, torch.float32, False)}
        answers = {"get_kv_cache_spec": cache, "determine_available_memory": 2**20}
        method = (lambda worker, *args: worker.rolltape_probe(*args)) if method == "rolltape_probe" else method
        return [method(self._worker, *args) if callable(method) else answers.get(method)]

    def execute_model(self, scheduled):
        self._remaining |= {new.req_id: len(new.prompt_token_ids) for new in scheduled.scheduled_new_reqs}
        # As in this release's runner: one list, changed in place, and a sample for a partial prefill too.
        self._rows[:] = scheduled.num_scheduled_tokens
        first, self._sampled = self._sampled, self._sampled + len(self._rows)
        tokens = [[1000 + first + row] for row in range(len(self._rows))]
        for name, count in scheduled.num_scheduled_tokens.items():
            self._remaining[name] -= count
        kept = [token * (self._remaining[name] <= 0) for name, token in zip(self._rows, tokens, strict=True)]
        logprobs = LogprobsLists(tokens, [[-token / 1024] for (token,) in tokens], [1] * len(tokens))
        index = {name: row for row, name in enumerate(self._rows)}
        return ModelRunnerOutput(self._rows, index, kept, None, logprobs, {})

    def check_health(self):
        pass


if __name__ == "__main__":
    folder, arguments = options()
    EngineArgs._is_v1_supported_oracle = lambda *_: True
    limits = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 4, "enable_prefix_caching": False}
    arguments["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    engine = LLMEngine(EngineArgs(**arguments, **limits).create_engine_config(), MadeUp, False, multiprocess_mode=True)
    for number, asked in enumerate([{"logprobs": 0}, {}, {"logprobs": 0, "stop": ["e"]}]):
        params = SamplingParams(max_tokens=5 + 20 * number, **asked)
        engine.add_request(str(number), {"prompt_token_ids": [5 + number] * 40}, params)
    latest = {}
    while engine.has_unfinished_requests():
        latest |= {output.request_id: received(output.prompt_token_ids, output.outputs[0]) for output in engine.step()}
    engine.reset_prefix_cache()  # answered only after the last abort has been handled
    save(folder, "received", list(latest.values()))
    # This release's front end can wait for ever at exit, on a socket that its own thread has just closed.
    engine.engine_core.core_engine.close()
    os._exit(0)
