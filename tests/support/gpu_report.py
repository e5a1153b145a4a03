"""For `make test-gpu`: leaves out what this machine has too few GPUs for, and prints what a bug report needs."""

import platform
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import version

import pytest

from rolltape import RolltapeError, Trace
from tests.support.engines import ON_GPU

_LEFT_OUT = pytest.StashKey[list]()


def gpus():
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version,compute_cap", "--format=csv,noheader"]
    if not shutil.which(query[0]):
        return []
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if done.returncode else done.stdout.splitlines()


def pytest_collection_modifyitems(config, items):
    config.stash[_LEFT_OUT] = []
    if ON_GPU and not gpus():
        pytest.exit("nvidia-smi lists no GPU. Without one, run `make test`.", returncode=2)
    if ON_GPU and len(gpus()) < 2:
        config.stash[_LEFT_OUT] = [item for item in items if item.get_closest_marker("two_gpus")]
        items[:] = [item for item in items if item not in config.stash[_LEFT_OUT]]


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("Put this in a bug report")
    commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], capture_output=True, text=True, check=False)
    lines = [f"rolltape {version('rolltape')} {commit.stdout.strip()}"]
    lines += [f"Python {platform.python_version()} on {platform.platform()}", *(f"GPU: {gpu}" for gpu in gpus())]
    lines += sorted(engines_under(config._tmp_path_factory.getbasetemp()))

    for outcome in ("passed", "failed", "error"):
        for report in terminalreporter.stats.get(outcome, []):
            crash = getattr(report.longrepr, "reprcrash", None)
            lines.append(f"{outcome}: {report.nodeid}" + (f"\n    {crash.message.strip()[-600:]}" if crash else ""))
    lines += [f"not run, for want of a second GPU: {item.nodeid}" for item in config.stash.get(_LEFT_OUT, [])]
    terminalreporter.write_line("\n".join(lines))


def engines_under(folder):
    found = set()
    for manifest in folder.glob("*/*/manifest.json"):
        with suppress(RolltapeError):
            engine = Trace(manifest.parent, salvage=True).engine
            kernels = [value for name, value in engine.config.items() if name.startswith("worker.")]
            packages = [f"{name} {number}" for name, number in engine.packages.items()]
            parts = [engine.title, engine.device, engine.runner, engine.dtype, *kernels, *packages]
            found.add("Engine: " + ", ".join(filter(None, parts)))
    return found
