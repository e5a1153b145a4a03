"""What the recorder reads from an engine, how often, and what memory it takes."""

import pytest

from rolltape import Trace
from rolltape.replayer.backends.vllm.arguments import carried_variables
from rolltape.replayer.driver.arguments import carry_over
from tests.support.engines import IN_PROCESS, V32, details, record

pytestmark = [pytest.mark.engine, pytest.mark.stock_engine]

KERNEL_VARIABLES = {"VLLM_USE_DEEP_GEMM": "0", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "TRITON_F32_DEFAULT": "ieee"}
OTHER_VARIABLES = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", "VLLM_CUDART_SO_PATH": "/somewhere"}


@pytest.fixture(scope="module")
def probed(tmp_path_factory, tiny):
    folder, env = tmp_path_factory.mktemp("probing"), IN_PROCESS | KERNEL_VARIABLES | OTHER_VARIABLES
    return folder, *record(folder, V32, "probing", env=env, model=tiny[0], dtype="bfloat16")


def test_jittery_steps_start_no_fingerprint(probed):
    # One at each end of `generate`.
    assert probed[2]["fingerprints"] == 2


def test_only_a_boundary_that_is_proved_is_exact(probed):
    updates = details(Trace(probed[0] / "threaded"), "weights")
    assert [(update["via"], update["exact"]) for update in updates] == [("fingerprint", False), ("<lambda>", True)]
    assert all(update["changed"] for update in updates)


def test_an_offloaded_layer_is_read_where_it_is_kept(probed):
    assert [list(rollout.spans()) for rollout in Trace(probed[0] / "offloaded").rollouts()] == [[0], [0], [1]]


def test_the_digest_of_experts_sees_one_weight_and_no_layout(probed):
    for whole, divided, trained, reordered in probed[2]["experts"]:
        assert trained != whole == divided != reordered
        assert trained.keys() == whole.keys() == reordered.keys()


def test_a_prefill_for_another_engine_is_no_rollout(probed):
    assert [len(rollout.token_ids) for rollout in probed[1].rollouts()] == [4, 60]
    assert not probed[1].dropped


def test_a_patched_head_is_measured_and_carried_over(probed):
    engine = probed[1].engine
    assert (engine.dtype, engine.config["model_config.head_dtype"]) == ("bfloat16", "float32")
    assert carry_over(engine)[0]["head_dtype"] == "float32"


def test_variables_are_recorded_and_only_those_that_choose_kernels_carry_over(probed):
    engine = probed[1].engine
    assert engine.config["env.VLLM_ALLOW_INSECURE_SERIALIZATION"] == "1"
    assert "/somewhere" not in [value for name, value in engine.config.items() if name.startswith("env.")]
    assert carried_variables(engine, None) == KERNEL_VARIABLES


def test_ray_copies_our_variables_to_data_parallel_engines(probed):
    assert {"ROLLTAPE_RECORD", "ROLLTAPE_TOP_K", "ROLLTAPE_ARGUMENTS"} <= set(probed[2]["copied_to_ray"])


def test_the_memory_that_logprobs_take_is_reserved_and_said(probed):
    found = probed[2]
    assert found["reserved"] / 4 < found["peak_recorded"] - found["peak_plain"] <= found["reserved"]

    roomy, tight = found["reserving"][str(2**30)], found["reserving"][str(2**20)]
    assert roomy == {
        "left": 2**30 - found["reserved"],
        "effects": ["The KV cache is 36 MiB smaller, to leave room for logprobs."],
    }
    assert 0 < tight["left"] < 2**20
    assert "not reserved" in tight["effects"][-1]
