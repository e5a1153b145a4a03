"""Recording reaches the engine however the command starts it, or the command stops early."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from uv import find_uv_bin

from rolltape import Trace
from rolltape.recorder.launch import command as watch
from rolltape.replayer.environments import installer, prepare
from rolltape.replayer.environments.overlay import overlay
from tests.support import cli
from tests.support.clusters import ray_cluster
from tests.support.engines import IN_PROCESS, V0, run
from tests.support.models import write_model

GENERATE = """
import sys, time
from vllm import LLM, SamplingParams

llm = LLM(sys.argv[1], enforce_eager=True, dtype="float32", max_model_len=64)
llm.generate("The sea", SamplingParams(max_tokens=4))
time.sleep(float(sys.argv[2]))
"""
# As vLLM loads its plugins.
LOAD_PLUGINS = """
import time
from importlib.metadata import entry_points

for plugin in entry_points(group="vllm.general_plugins"):
    plugin.load()()
time.sleep(600)
"""
INSTALL_OLD_PYTHON = """
import asyncio, os, sys, rattler

async def install():
    found = await rattler.solve(["conda-forge"], ["python=3.10"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(found, target_prefix=sys.argv[1], show_progress=False)

asyncio.run(install())
os._exit(0)
"""


@pytest.fixture
def job(tmp_path):
    """Gives the command for a shell script that runs a program on V0, in an environment of the script's own choice."""
    (tmp_path / "train.py").write_text(GENERATE)
    model, environment = write_model(tmp_path / "model"), prepare(V0)
    needed = {name: value for name, value in environment.variables().items() if os.environ.get(name) != value}
    del needed["PYTHONPATH"]

    def script(launcher, before="", lasts=0):
        lines = [f"export {name}={shlex.quote(value)}" for name, value in (needed | IN_PROCESS).items()]
        lines += [before, shlex.join(map(str, [*launcher, tmp_path / "train.py", model, lasts]))]
        (tmp_path / "run.sh").write_text("\n".join(lines))
        return ["record", "-o", tmp_path / "trace", "--", "bash", tmp_path / "run.sh"]

    return script


@pytest.mark.engine
@pytest.mark.stock_engine
def test_through_a_script_and_uv_run_into_a_python_that_lacks_pyarrow_and_filters_plugins(job, tmp_path):
    engine = prepare(V0).python
    installer.uv("venv", "--python", engine, tmp_path / "venv", doing="create an environment")
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    for entry in engine.parent.parent.glob("lib/*/site-packages/*"):
        if not entry.name.startswith(("pyarrow", "_virtualenv", "__pycache__")):
            (packages / entry.name).symlink_to(entry)

    uv_run = [find_uv_bin(), "run", "--no-project", "--python", tmp_path / "venv", "python"]
    run(*job(uv_run, before=f"export VLLM_PLUGINS=theirs VIRTUAL_ENV={tmp_path / 'venv'}"), env={})
    assert (Trace(tmp_path / "trace").finished, Trace(tmp_path / "trace").token_count) == (True, 4)
    assert not list(packages.glob("pyarrow*"))


@pytest.mark.engine
def test_a_script_that_replaces_pythonpath_is_stopped_at_its_start(job, tmp_path):
    said = cli(*job(["python"], before="export PYTHONPATH=/its/own", lasts=3600), code=2).stderr
    assert "the command was stopped" in said and "PYTHONPATH=yours:$PYTHONPATH" in said
    assert not (tmp_path / "trace").exists()


@pytest.mark.engine
@pytest.mark.stock_engine
def test_a_python_that_is_too_old_is_stopped_at_its_start(tmp_path):
    subprocess.run([sys.executable, "-c", INSTALL_OLD_PYTHON, tmp_path / "old"], check=True)
    command = ["record", "-o", tmp_path / "trace", "--", tmp_path / "old" / "bin" / "python", "-c", LOAD_PLUGINS]
    said = cli(*command, code=2).stderr
    assert "the command was stopped" in said and "is Python 3.10" in said


def test_the_commands_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("ran = True")
    command = ["record", "-o", tmp_path / "trace", "--", sys.executable, "-c"]
    done = cli(*command, "import sitecustomize; print(sitecustomize.ran)", code=2, env={"PYTHONPATH": str(tmp_path)})
    assert done.stdout == "True\n"


def test_a_command_that_is_slow_to_start_an_engine_is_reminded_and_not_stopped(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(watch, "FIRST_REMINDER_SECONDS", -1)
    watching = watch.Watch(tmp_path / "trace", tmp_path, os.getpid())
    assert watching.problem() is None
    assert "no engine has loaded the recorder" in capsys.readouterr().err
    (tmp_path / watch.LOADED_FILE).touch()
    assert (watching.problem(), capsys.readouterr().err) == (None, "")


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(sys.executable, dict(os.environ), num_gpus=1) as address:
        yield address


def on_ray(address, trace, code):
    """Runs a driver as `record` would, but for the trace's folder, which it does not make."""
    variables = os.environ | {"PYTHONPATH": str(overlay()), "ROLLTAPE_RECORD": str(trace)}
    return subprocess.run(
        [sys.executable, "-c", code, address], env=variables, capture_output=True, text=True, check=False
    )


DRIVER = """
import json, os, sys, ray
ray.init(sys.argv[1], runtime_env={"env_vars": {"PYTHONPATH": "/its/own"}}, log_to_driver=False)
print(json.dumps(ray.get(ray.remote(lambda: dict(os.environ)).remote())))
"""


def test_workers_of_a_running_cluster_get_our_variables_beside_the_jobs_own(cluster, tmp_path):
    variables = json.loads(on_ray(cluster, tmp_path, DRIVER).stdout)
    assert variables["ROLLTAPE_RECORD"] == str(tmp_path)
    assert variables["PYTHONPATH"].split(os.pathsep)[:2] == [str(overlay()), "/its/own"]


def test_a_node_that_cannot_see_the_trace_stops_the_job_as_it_connects(cluster, tmp_path):
    done = on_ray(cluster, tmp_path / "elsewhere", DRIVER)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"cannot see {tmp_path / 'elsewhere'}. Record to a shared file system" in done.stderr


def test_a_submitted_job_gets_our_variables(tmp_path):
    """Ray's job server needs its dashboard, so the request is taken where the client would send it."""
    code = """
import subprocess
from unittest.mock import Mock
from ray.job_submission import JobSubmissionClient

client = Mock(_default_metadata={})
client._do_request.return_value = Mock(status_code=200, json=lambda: {"job_id": "1", "submission_id": "1"})
JobSubmissionClient.submit_job(client, entrypoint="printenv ROLLTAPE_RECORD PYTHONPATH")
entrypoint = client._do_request.call_args.kwargs["json_data"]["entrypoint"]
subprocess.run(entrypoint, shell=True, env={"PYTHONPATH": "/the/nodes"})
"""
    done = on_ray("", tmp_path / "it's $here", code)
    assert done.stdout.splitlines() == [str(tmp_path / "it's $here"), f"{overlay()}:/the/nodes"], done.stderr
