"""The driver, with real worker processes against a toy server."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from rolltape.replayer.driver import replay
from rolltape.replayer.driver.cluster import Cluster
from rolltape.replayer.driver.plan import plan
from rolltape.replayer.driver.process import supervised
from rolltape.replayer.driver.selection import select
from rolltape.replayer.options import Options
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from tests.replayer.running import are_gone, started, wait_for, whole_rollouts, workers_of
from tests.replayer.toy_server import toy_trace
from tests.support import cli, make_rollout, write_trace
from tests.support.clusters import ray_cluster

pytestmark = pytest.mark.usefixtures("own_cache")


def assert_reproduces(candidate, baseline):
    expected = {rollout.id: rollout.logprobs for rollout in baseline.rollouts()}
    assert sorted(rollout.id for rollout in candidate.rollouts()) == sorted(expected)
    for rollout in candidate.rollouts():
        np.testing.assert_allclose(rollout.logprobs, expected[rollout.id], atol=1e-5)
    assert candidate.finished


@pytest.fixture
def stall(server):
    """The server hangs from rollout 6 on, until the event is set."""
    released = threading.Event()

    def hang(number):
        if number >= 6:
            released.wait(300)

    server.before = hang
    yield released
    released.set()


def test_a_replay_reports_progress_and_is_not_overwritten(server, baseline, tmp_path):
    seen = []
    replayed = replay(baseline, tmp_path / "out", engine=server.url, progress=lambda *counts: seen.append(counts))
    assert_reproduces(replayed, baseline)
    assert seen[-1] == (baseline.token_count, baseline.token_count)
    assert (replayed.replay["mode"], replayed.engine.logprobs_mode) == ("score", "raw_logprobs")
    with pytest.raises(RolltapeError, match="--force"):
        replay(baseline, tmp_path / "out", engine=server.url)
    with pytest.raises(RolltapeError, match="being replayed"):
        replay(baseline, baseline.location, engine=server.url, force=True)


def test_a_bad_setting_leaves_no_trace_and_spares_the_one_that_force_would_replace(server, baseline, tmp_path):
    command = ["replay", baseline.location, "-o", tmp_path / "out", "--engine", server.url, "--set", "dtpye=float32"]
    assert "dtpye" in cli(*command, code=2).stderr
    assert not (tmp_path / "out").exists()
    write_trace(tmp_path / "out", [make_rollout(99)])
    with pytest.raises(RolltapeError, match="dtpye"):
        replay(baseline, tmp_path / "out", engine=server.url, settings={"dtpye": 1}, force=True)
    assert [rollout.id for rollout in Trace(tmp_path / "out").rollouts()] == ["r99"]


@pytest.mark.parametrize(("victim", "sent", "code"), [("driver", 9, -9), ("driver", 2, 130), ("worker", 9, 2)])
def test_the_same_command_resumes(server, stall, baseline, tmp_path, victim, sent, code):
    out = tmp_path / "out"
    with started("replay", baseline.location, "-o", out, "--engine", server.url) as driver:
        kept = wait_for(lambda: whole_rollouts(out))
        children = driver.children(recursive=True)
        with pytest.raises(RolltapeError, match="another replay is writing"):
            replay(baseline, out, engine=server.url)
        (driver if victim == "driver" else workers_of(driver)[0]).send_signal(sent)
        said = driver.communicate()[1]
    assert driver.returncode == code and "Traceback" not in said
    assert victim == "driver" or ("signal 9" in said and "same command resumes" in said)
    wait_for(lambda: are_gone(children))
    assert not Trace(out).finished
    with pytest.raises(RolltapeError, match="other options"):
        replay(baseline, out, engine=server.url, limit=3)
    stall.set()
    server.asked.clear()
    assert_reproduces(replay(baseline, out, engine=server.url, settings={"concurrency": 2}), baseline)
    assert len(server.asked) <= 12 - kept


@pytest.mark.crashes
def test_a_rollout_that_keeps_killing_the_engine_is_left_out(server, tmp_path):
    baseline, out = toy_trace(tmp_path / "baseline", count=3), tmp_path / "out"

    def crash_on_one(number):
        if number == 1:
            wait_for(lambda: whole_rollouts(out))
            os.kill(workers_of(psutil.Process())[0].pid, signal.SIGKILL)

    server.before = crash_on_one
    options = {"engine": server.url, "settings": {"concurrency": 1}}
    with pytest.raises(RolltapeError, match="the engine died"):
        replay(baseline, out, **options)
    replayed = replay(baseline, out, **options)
    assert sorted(rollout.id for rollout in replayed.rollouts()) == ["r0", "r2"]
    assert replayed.replay["skipped"] == {"they crash the engine": 1}


def test_refused_and_unreplayable_rollouts_are_counted_and_overload_is_retried(server, tmp_path):
    rollouts = list(toy_trace(tmp_path / "toy", count=6).rollouts())
    rollouts[0].unreplayable = "it has an image"
    rollouts[1].sampling["structured_outputs"] = {"regex": "a"}
    baseline = write_trace(tmp_path / "baseline", [*rollouts, make_rollout(9, tokens=0)], model="toy")
    server.before = lambda number: 400 if number == 2 else 503 if server.asked.count(number) == 1 else None
    replayed = replay(baseline, tmp_path / "out", engine=server.url)
    assert sorted(rollout.id for rollout in replayed.rollouts()) == ["r3", "r4", "r5"]
    assert replayed.replay["skipped"] == {
        "it has an image": 1,
        "structured_outputs cannot be reproduced over HTTP": 1,
        "the server answered 400: too long: N": 1,
        "they have no generated token": 1,
    }


def test_a_processed_server_is_scored_at_the_rollouts_temperature_within_the_concurrency(server, tmp_path):
    baseline = toy_trace(tmp_path / "baseline", temperature=0.6)
    server.processed, running, peaks = True, [], []

    def count(number):
        running.append(number)
        peaks.append(len(running))
        time.sleep(0.002)
        running.remove(number)

    server.before = count
    assert_reproduces(replay(baseline, tmp_path / "out", engine=server.url, settings={"concurrency": 3}), baseline)
    assert max(peaks) <= 3


def test_the_api_key_comes_from_the_environment_and_stays_out_of_the_trace(server, baseline, tmp_path, monkeypatch):
    server.key = "a-key-for-the-test"
    with pytest.raises(RolltapeError, match="VLLM_API_KEY"):
        replay(baseline, tmp_path / "out", engine=server.url)
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    assert_reproduces(replay(baseline, tmp_path / "out", engine=server.url + "/v1"), baseline)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(server.key.encode() in path.read_bytes() for path in files)


def test_another_model_on_the_server_is_an_error(server, tmp_path):
    with pytest.raises(RolltapeError, match="serves toy, not other"):
        replay(toy_trace(tmp_path / "baseline", model="other"), tmp_path / "out", engine=server.url)


def documented(marker, server):
    """The example on the replay page that holds `marker`, with the toy server for its engine."""
    page = (Path(__file__).parents[3] / "docs" / "replay.md").read_text()
    [line] = re.findall(rf"^(?:\w+=\S+ )?rolltape (replay .*{marker}.*)", page, re.M)
    return shlex.split(re.sub(r"(?<=--engine )\S+", server.url, line))


@pytest.mark.parametrize("marker", ["--ray", "http://"])
def test_the_examples_on_the_page(server, baseline, tmp_path, marker):
    cli(*documented(marker, server), cwd=tmp_path)
    assert_reproduces(Trace(tmp_path / "candidate"), baseline)


def test_a_trace_is_read_from_object_storage(server, baseline, tmp_path, monkeypatch):
    import pyarrow.fs
    from moto.server import ThreadedMotoServer

    variables = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in (variables | {"AWS_DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(name, value)
    storage = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    storage.start()
    try:
        endpoint = "http://{}:{}".format(*storage.get_host_and_port())
        bucket = pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True)
        bucket.create_dir("bucket")
        pyarrow.fs.copy_files(baseline.location, "bucket/run-7", destination_filesystem=bucket)
        command = documented("s3://", server)
        command[1] = url = f"{command[1]}?region=us-east-1&endpoint_override={endpoint}"
        cli(*command, cwd=tmp_path)
        assert_reproduces(Trace(tmp_path / "candidate"), baseline)
        cli("diff", url, tmp_path / "candidate")
        assert "there is no trace" in cli("info", url.replace("run-7", "absent"), code=2).stderr
    finally:
        storage.stop()


@pytest.fixture(scope="module")
def cluster():
    """Ray counts eight GPUs on its one node."""
    with ray_cluster(sys.executable, dict(os.environ), num_gpus=8) as address:
        yield address


def test_a_cluster_that_is_already_up_gets_the_users_variables(cluster, server, baseline, tmp_path):
    server.key = "a-key-for-the-test"
    variables = {"RAY_ADDRESS": cluster, "VLLM_API_KEY": server.key}
    cli("replay", baseline.location, "-o", tmp_path / "out", "--engine", server.url, "--ray", env=variables)
    assert_reproduces(Trace(tmp_path / "out"), baseline)


def test_a_call_for_the_noise_measurement_gets_a_gpu_and_the_users_variables_and_gives_its_error_back(cluster):
    program = """
import os
from rolltape.replayer.driver import cluster, noise
from rolltape.traces.errors import RolltapeError

assert cluster.is_already_up()
with cluster.connected({}, None) as nodes:
    print(nodes.call(lambda: os.environ["CUDA_VISIBLE_DEVICES"].isdigit() and os.environ["HF_MINE"], seconds=None))
    try:
        nodes.call(noise._score, None, noise.Placement("sglang"), seconds=None)
    except RolltapeError as error:
        print(error)
"""
    variables = os.environ | {"RAY_ADDRESS": cluster, "HF_MINE": "mine"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True, check=False)
    assert done.stdout.startswith("mine\nunknown engine 'sglang'"), done.stdout + done.stderr


def test_an_engine_that_fits_on_no_one_node_is_refused_rather_than_waited_for(tmp_path):
    """Two nodes of eight GPUs, as Ray lists them."""
    ray = Mock()
    ray.cluster_resources.return_value = {"GPU": 16.0}
    ray.nodes.return_value = [{"Alive": True, "Resources": {"GPU": 8.0}}] * 2
    arguments = {"tensor_parallel_size": 8, "pipeline_parallel_size": 2}
    trace, options = write_trace(tmp_path, [make_rollout(0)], model="m", arguments=arguments), Options()
    selected = select(trace, options)
    with pytest.raises(RolltapeError, match="needs 16 GPUs on one node, and the cluster's largest has 8"):
        Cluster(ray, selected, None).run(plan(trace, selected, tmp_path / "out", options), lambda: None)


def test_the_next_engine_waits_for_every_worker_of_the_last(tmp_path):
    # The worker holds a gigabyte, which takes a while to give back, and its leader dies first.
    worker = "import os, signal; signal.signal(15, signal.SIG_IGN); held = b'x' * 2**30; print(os.getpid(), flush=True)"
    leader = f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {worker + '; signal.pause()'!r}])"
    with supervised([sys.executable, "-c", leader], dict(os.environ), tmp_path / "log", tmp_path / "lock"):
        left = psutil.Process(int(wait_for((tmp_path / "log").read_text)))
    assert are_gone([left])
