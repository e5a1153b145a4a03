import copy
import json
import pickle
import shutil

import numpy as np
import pytest

from rolltape.analysis.compare import compare
from rolltape.replayer.checkpoints import checkpoints_of
from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers import destination
from rolltape.traces.importers.dumps import import_dumps
from rolltape.traces.reader import Trace
from tests.support import cli, cli_json
from tests.traces.importers import dumps
from tests.traces.importers.dumps import import_lines, listed, torch_zip, write_lines


def test_pipelinerl(tmp_path):
    trace = import_lines(tmp_path, dumps.PIPELINERL)
    assert listed(trace) == [(f"actor0_7/{n}/0", [1, 2], [3, 4 + n], [-0.5, -0.25]) for n in range(2)]
    found = [(r.group, r.reward, r.finish_reason, r.versions.tolist(), r.sampling) for r in trace.rollouts()]
    assert found == [("actor0_7", 0.0, "length", [4096], {}), ("actor0_7", 1.0, "stop", [4096], {})]
    assert not (tmp_path / "trace" / "trainer").exists()


def test_a_restarted_run_repeats_its_names(tmp_path):
    trace = import_lines(tmp_path, dumps.PIPELINERL[:1], dumps.PIPELINERL[:1])
    assert [r.id for r in trace.rollouts()] == ["actor0_7/0/0", "actor0_7/0/0#2"]


def test_nemo_rl_becomes_a_pair_with_one_rollout_a_turn(tmp_path):
    dump = write_lines(tmp_path / "train_data_step3.jsonl", dumps.NEMO_RL)
    said = cli("import", dump, "-o", tmp_path / "run", "--temperature", 0.7, "--set", "top_p=0.9").stderr
    assert f"rolltape diff {tmp_path}/run {tmp_path}/run/trainer" in said
    assert "--model" in said
    assert listed(Trace(tmp_path / "run")) == [
        ("step3/0/turn0", [1, 2], [3, 4], [-0.5, -1.0]),
        ("step3/0/turn1", [1, 2, 3, 4, 5], [6, 7], [-2.0, -0.25]),
    ]
    assert next(Trace(tmp_path / "run" / "trainer").rollouts()).sampling == {"temperature": 0.7, "top_p": 0.9}
    compared = cli_json("diff", tmp_path / "run", tmp_path / "run" / "trainer")
    assert (compared["tokens"], compared["metrics"]["max_abs_diff"], compared["metrics"]["reward"]) == (4, 0.125, 1)


def test_nemo_rl_placeholders_are_not_taken_for_data(tmp_path):
    trace = import_lines(tmp_path, dumps.NEMO_RL | {"prev_logprobs": [[0.0] * 9], "filtered_rewards": [0.25]})
    assert next(trace.rollouts()).reward == 0.25
    assert not (tmp_path / "trace" / "trainer").exists()


def test_prime_rl(tmp_path):
    distilled = dumps.PRIME_RL | {"rl_weights": [0.0] * 4}
    trace = import_lines(tmp_path, dumps.PRIME_RL, distilled, trainer_dtype="fp32", model="m")
    [engine], trainer = trace.rollouts(), Trace(tmp_path / "trace" / "trainer")
    assert (engine.unknown.tolist(), engine.sampling, engine.versions) == ([False, True], {}, None)
    assert listed(trainer) == [("step3/rank1/0", [1, 2], [3, 4], [-0.75, -1.0])]
    assert next(trainer.rollouts()).entropies.tolist() == [0.5, 2.0]
    assert (trainer.engine.dtype, trainer.engine.model, trace.engine.dtype) == ("float32", "m", None)
    assert sum(trace.dropped.values()) == 1


def test_completions_with_several_prompts_and_samples(tmp_path):
    trace = import_lines(tmp_path, dumps.COMPLETION, sampling={"temperature": 1, "top_p": 0.5})
    prompts = [[1, 2], [1, 2], [5], [5]]
    assert listed(trace) == [(f"1/{n}", prompts[n], [20 + n, 9], [-2.0, -np.inf]) for n in range(4)]
    rollouts = list(trace.rollouts())
    assert [r.sampling for r in rollouts] == [{"temperature": 0.5, "top_p": 0.5, "seed": s} for s in (10, 11, 10, 11)]
    assert rollouts[0].top_ids.tolist() == [[7], [8]]
    assert rollouts[0].group == rollouts[1].group != rollouts[2].group


def test_chat_and_failed_requests(tmp_path):
    failed = {"request": dumps.CHAT["request"], "response": {"error": {"message": "too long"}}}
    trace = import_lines(tmp_path, failed, dumps.CHAT)
    [rollout] = trace.rollouts()
    assert listed(trace) == [("2", [1, 2], [3], [-1.0])]
    assert (rollout.sampling, rollout.cached_tokens) == ({"max_tokens": 9, "top_k": -1, "stop": ["x"]}, 1)
    assert (rollout.top_ids, trace.dropped) == (None, {"the request failed": 1})


@pytest.mark.parametrize(("sampled", "top"), [(-6.0, [7]), (-1.25, [7, 3])])
def test_chat_lists_the_sampled_token_even_outside_the_top_k(tmp_path, sampled, top):
    line = copy.deepcopy(dumps.CHAT)
    entries = [{"token": "token_id:3", "logprob": sampled}, {"token": "token_id:7", "logprob": -0.5}]
    line["response"]["choices"][0]["logprobs"]["content"] = [entries[0] | {"top_logprobs": entries}]
    assert next(import_lines(tmp_path, line).rollouts()).top_ids.tolist() == [top]


def test_credentials_stay_out(tmp_path):
    secret = "hunter2hunter2"
    body = dumps.CHAT["request"] | {"api_key": secret, "user": secret, "cache_salt": secret}
    request = {"url": f"http://me:{secret}@host/v1", "headers": {"Authorization": f"Bearer {secret}"}, "body": body}
    response = dumps.CHAT["response"] | {"model": f"s3://me:{secret}@bucket/model"}
    plain = dumps.PLAIN | {"sampling": {"api_key": secret}, "engine": {"arguments": {"hf_token": secret}}}
    files = [
        write_lines(tmp_path / "log.jsonl", {"request": request, "response": response}),
        write_lines(tmp_path / "plain.jsonl", plain),
    ]
    trace = import_dumps(files, tmp_path / "trace")
    assert trace.rollout_count == 2
    assert secret not in repr([trace.table().to_pylist(), trace.sources, trace.manifest])


def test_run_batch_joins_output_and_input_in_any_order(tmp_path):
    output = write_lines(tmp_path / "batch" / "a.jsonl", dumps.BATCH_OUTPUT)
    requests = write_lines(tmp_path / "batch" / "b.jsonl", dumps.BATCH_INPUT)
    [rollout] = import_dumps(tmp_path / "batch", tmp_path / "both").rollouts()
    assert (rollout.id, rollout.sampling["max_tokens"]) == ("q1", 9)
    assert next(import_dumps(output, tmp_path / "alone").rollouts()).sampling == {}
    with pytest.raises(RolltapeError, match="only vllm run-batch input"):
        import_dumps(requests, tmp_path / "none")


@pytest.mark.parametrize("protocol", [2, 4])
def test_slime(tmp_path, protocol):
    content = pickle.dumps({"rollout_id": 3, "samples": [dumps.SLIME_SAMPLE]}, protocol)
    (tmp_path / "3.pt").write_bytes(torch_zip(content))
    trace = import_dumps(tmp_path / "3.pt", tmp_path / "trace")
    [rollout] = trace.rollouts()
    assert listed(trace) == [("3/5", [1, 2], [300, 70000, 5], [-0.5, -1.0, -2.0])]
    assert (rollout.group, rollout.reward, rollout.finish_reason, rollout.versions[0]) == ("2", 1, "length", 4)


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "0.pt").write_bytes(torch_zip({"samples": [dumps.SLIME_SAMPLE | {"metadata": Trap()}]}))
    assert import_dumps(tmp_path / "0.pt", tmp_path / "trace").rollout_count == 1
    (tmp_path / "1.pt").write_bytes(torch_zip({"samples": [dumps.SLIME_SAMPLE | {"tokens": Trap()}]}))
    with pytest.raises(RolltapeError, match="sample 0: `tokens` must be a list"):
        import_dumps(tmp_path / "1.pt", tmp_path / "other")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "line",
    [
        {"input": "question", "output": "answer", "score": 1.0, "step": 1},
        {"step": 1, "prompt": "question", "completion": "answer", "advantage": 0.5},
        {"content": [["question", "answer"]], "rewards": [1.0], "idx": 0},
        json.loads(json.dumps(dumps.CHAT).replace("token_ids", "other")),
    ],
)
def test_text_only_dumps_say_how_to_record(tmp_path, line):
    with pytest.raises(RolltapeError, match=r"line 1.*Text cannot be replayed.*rolltape record"):
        import_lines(tmp_path, line)


def nemo_rl_with_top_p(top_p, rows=24, tokens=200, seed=0):
    """A healthy run: each side cuts its own rounding of the same logits to the nucleus, and 0 stands for -inf."""
    random = np.random.default_rng(seed)
    for row in range(rows):
        logits = -np.sort(random.exponential(2, (tokens, 40)).cumsum(axis=1) * random.uniform(0.1, 2, (tokens, 1)))
        sides = []
        for _ in range(2):
            odds = np.exp((noisy := logits + random.normal(0, 0.03, logits.shape)) - noisy.max(axis=1, keepdims=True))
            odds /= odds.sum(axis=1, keepdims=True)
            odds *= (odds[:, None] * (odds[:, None] > odds[:, :, None])).sum(axis=2) < top_p
            sides.append(odds / odds.sum(axis=1, keepdims=True))
        ids = (sides[0].cumsum(axis=1) > random.random((tokens, 1))).argmax(axis=1)
        engine, trainer = (side[np.arange(tokens), ids] for side in sides)
        yield {
            "idx": row,
            "token_ids": [[1, *ids.tolist()]],
            "token_loss_mask": [[0] + [1] * tokens],
            "generation_logprobs": [[0.0, *np.log(engine).tolist()]],
            "prev_logprobs": [[0.0, *np.log(np.where(trainer > 0, trainer, 1)).tolist()]],
        }


@pytest.mark.parametrize(
    ("top_p", "sampling", "finding"),
    [(0.8, {"top_p": 0.8}, "edge-flip"), (0.95, {"top_p": 0.95}, "edge-flip"), (0.95, {}, "unknown-logprobs")],
)
def test_a_healthy_nemo_rl_run_with_top_p_is_at_parity(tmp_path, top_p, sampling, finding):
    said = []
    import_lines(
        tmp_path, *nemo_rl_with_top_p(top_p), sampling=sampling | {"temperature": 1}, model="m", say=said.append
    )
    summary = compare(tmp_path / "trace", tmp_path / "trace" / "trainer").summary
    assert summary.verdict == "parity"
    assert finding in [found.code for found in summary.findings]
    assert ["--set top_p" in remark for remark in said] == ([] if sampling else [True])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("top_p", [0.5, 0.7, 0.8, 0.9])
def test_a_healthy_nemo_rl_run_whose_top_p_is_not_given_is_at_parity(tmp_path, top_p, seed):
    import_lines(tmp_path, *nemo_rl_with_top_p(top_p, seed=seed), sampling={"temperature": 1})
    assert compare(tmp_path / "trace", tmp_path / "trace" / "trainer").verdict == "parity"


def test_a_faulty_nemo_rl_run_whose_top_p_is_not_given_diverges(tmp_path):
    lines = list(nemo_rl_with_top_p(0.8))
    for line in lines:
        line["prev_logprobs"] = (1.2 * np.array(line["prev_logprobs"])).tolist()
    import_lines(tmp_path, *lines, sampling={"temperature": 1})
    assert compare(tmp_path / "trace", tmp_path / "trace" / "trainer").verdict == "diverged"


def test_zeros_from_a_nemo_rl_run_without_top_p_are_a_fault(tmp_path):
    import_lines(tmp_path, *nemo_rl_with_top_p(0.7), sampling={"temperature": 1, "top_p": 1})
    assert compare(tmp_path / "trace", tmp_path / "trace" / "trainer").verdict == "diverged"


def test_a_true_zero_from_nemo_rl_is_kept(tmp_path):
    line = dumps.NEMO_RL | {"prev_logprobs": [[0.0, 0.0, -0.5, 0.0, 0.0, -2.0, 0.0, 0.0, 0.0]]}
    import_lines(tmp_path, line, sampling={"top_k": 2})
    assert [found[3] for found in listed(Trace(tmp_path / "trace" / "trainer"))] == [[-0.5, -np.inf], [-2.0, 0.0]]


@pytest.mark.parametrize(("logprob", "warns"), [(0.0, False), (-9.0, True)])
def test_rows_that_nemo_rl_masked_are_not_compared(tmp_path, logprob, warns):
    masked, said = dumps.NEMO_RL | {"idx": 1, "sample_loss_mask": [0.0], "prev_logprobs": [[logprob] * 9]}, []
    import_lines(tmp_path, dumps.NEMO_RL, masked, sampling={"temperature": 1}, model="m", say=said.append)
    summary = compare(tmp_path / "trace", tmp_path / "trace" / "trainer").summary
    assert (summary.tokens, summary.metrics["max_abs_diff"]) == (4, 0.125)
    assert ["2 rollouts that NeMo-RL masked" in remark for remark in said] == [True] * warns


def test_a_nan_from_prime_rls_trainer_diverges(tmp_path):
    line = dumps.PRIME_RL | {"inference_logprobs": [0, 0, -0.75, -1], "trainer_logprobs": [0, 0, -0.75, None]}
    import_lines(tmp_path, line)
    assert compare(tmp_path / "trace", tmp_path / "trace" / "trainer").verdict == "diverged"


def test_pipelinerls_versions_lead_to_its_checkpoints(tmp_path):
    dump = write_lines(tmp_path / "streams/actor/0/0/0.jsonl", dumps.PIPELINERL)
    write_lines(tmp_path / "finetune/summary.json", {"samples": 10240, "completed_steps": 10})
    (checkpoint := tmp_path / "finetune/intermediate/4").mkdir(parents=True)
    [source] = import_dumps(dump, tmp_path / "trace").sources
    assert checkpoints_of(f"{checkpoint.parent}/{{label}}", [4096], source.events) == {4096: str(checkpoint)}


def test_nemo_gym(tmp_path):
    without_ids = dumps.NEMO_GYM | {"response": {"output": [{"generation_token_ids": []}]}}
    trace = import_lines(tmp_path, dumps.NEMO_GYM, without_ids)
    assert listed(trace) == [("7/0/turn0", [1, 2], [3], [-0.5]), ("7/0/turn1", [1, 2, 3, 4], [5, 6], [-1.0, -2.0])]
    rollout = next(trace.rollouts())
    assert (rollout.sampling, rollout.reward) == ({"temperature": 0.5, "max_tokens": 9, "seed": 4}, 1)
    assert (rollout.group, rollout.unreplayable, trace.engine.model, sum(trace.dropped.values())) == (
        "7",
        None,
        None,
        1,
    )
    with pytest.raises(RolltapeError, match="return_token_id_information"):
        import_lines(tmp_path, without_ids)


@pytest.mark.parametrize("folders", [["."], ["train_data", "rollout_data"]])
def test_slimes_two_dumps_give_each_sample_once(tmp_path, folders):
    dumps.write_slime_details(tmp_path / "details")
    trace = import_dumps([tmp_path / "details" / folder for folder in folders], tmp_path / "trace")
    assert [rollout.id for rollout in trace.rollouts()] == ["3/5", "eval_3/5", "4/5", "eval_4/5"]
    assert {(r.group, r.finish_reason, r.versions[0]) for r in trace.rollouts()} == {("2", "length", 4)}
    trainer = Trace(tmp_path / "trace" / "trainer")
    assert [(r.id, r.logprobs[-1]) for r in trainer.rollouts()] == [("3/5", -2.125), ("4/5", -2.125)]


@pytest.mark.parametrize(("name", "kind"), [("a.zip", "zip"), ("a.tar.gz", "gztar"), ("a.tar", "tar")])
def test_an_archive_is_called_one(tmp_path, name, kind):
    write_lines(tmp_path / "logs" / "dump.jsonl", dumps.PLAIN)
    shutil.make_archive(tmp_path / "a", kind, tmp_path / "logs")
    with pytest.raises(RolltapeError, match=r"is an archive\. Unpack it"):
        import_dumps(tmp_path / name, tmp_path / "trace")


def test_too_many_engines_are_refused_before_any_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(destination, "TraceWriter", lambda *_: pytest.fail("a writer was made"))
    with pytest.raises(RolltapeError, match="over 4,096 engines"):
        import_lines(tmp_path, *(dumps.PLAIN | {"id": number, "model": f"m{number}"} for number in range(5000)))


def test_each_warning_comes_once_and_says_what_to_do(tmp_path):
    lines = [dumps.PLAIN | {"id": number, "sampling": {"top_p": 0.5}} for number in range(3)]
    lines.append(dumps.PLAIN | {"logprobs": [None, None], "model": "m"})
    dump = write_lines(tmp_path / "dump.jsonl", *lines)
    assert cli("import", dump, "-o", tmp_path / "run", "--set", "top_p=0.9").stderr.splitlines()[:-1] == [
        "warning: The dump gives another `top_p` than the options for 3 rollouts, and was followed. Check the option.",
        "warning: No temperature is known for 4 rollouts, and replay and diagnose need it. Pass --temperature.",
        "warning: No model is named for 3 rollouts. Replay needs it, as does view to show text. Pass --model.",
        "warning: No logprob is known for 1 rollout, so diff has nothing to compare. Have the engine return logprobs.",
    ]
