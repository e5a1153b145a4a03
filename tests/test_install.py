"""rolltape as users get it: built, and installed outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from rolltape.replayer.environments import prepare
from tests.support.engines import INDEX_DATE, V0, V18, V32

# These need the package index, and see it as the engines do: as of a fixed date.
pytestmark = pytest.mark.engine
ROOT = Path(__file__).parents[1]
LEFT_OUT = (".*", "__pycache__", "*.egg-info", "build", "dist")


def run(*command, cwd=None):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=variables)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of what a build uses, without leftovers of earlier builds that could hide a missing file."""
    folder = tmp_path_factory.mktemp("source")
    linked = [link.name for link in (ROOT / "rolltape").iterdir() if link.is_symlink()]
    for name in ["rolltape", *linked]:
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns(*LEFT_OUT))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the sdist, so what the wheel has, the sdist has."""
    folder = tmp_path_factory.mktemp("build")
    run(find_uv_bin(), "build", "--out-dir", folder, shutil.copytree(source, folder / "source", symlinks=True))
    return next(folder.glob("*.whl"))


def test_the_wheel_has_every_file_under_one_name(source, wheel):
    walked = os.walk(source / "rolltape", followlinks=True)
    expected = {str(Path(folder, name).relative_to(source)) for folder, _, names in walked for name in names}
    packed = zipfile.ZipFile(wheel).namelist()
    assert {name for name in packed if ".dist-info/" not in name} == expected
    assert any(name.endswith("LICENSE") for name in packed)


def run_demo_from(requirement, folder, *options):
    run(find_uv_bin(), "venv", "--python", sys.executable, folder / "venv")
    run(find_uv_bin(), "pip", "install", "--python", folder / "venv", requirement, *options)
    return run(folder / "venv" / "bin" / "rolltape", "demo", "--recorded", "--no-view", cwd=folder)


def test_the_demo_runs_from_a_wheel(wheel, tmp_path):
    assert "raw-vs-processed" in run_demo_from(wheel, tmp_path)


def test_the_lowest_release_of_each_dependency_works_beside_the_newest_of_theirs(wheel, tmp_path):
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert "raw-vs-processed" in run_demo_from(wheel, tmp_path, *needed, "--resolution", "lowest-direct")
    command = tmp_path / "venv" / "bin" / "rolltape"
    assert "[dark|light]" in run(command, "view", "--help")
    assert "Missing argument 'CANDIDATE'" in run("sh", "-c", f"! {command} diff baseline")
    recorded = ROOT / "rolltape" / "demo" / "recorded"
    counted = run(command, "sql", recorded / "baseline", "-q", "SELECT count(*) AS n FROM tokens", "--json")
    assert json.loads(counted) == [{"n": 1024}]
    assert "Wrote" in run(command, "report", recorded / "baseline", recorded / "candidate", "-o", tmp_path / "r.html")


def test_the_demo_runs_from_a_git_url(source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository", symlinks=True)
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command, cwd=repository)
    assert "raw-vs-processed" in run_demo_from(f"git+{repository.as_uri()}", tmp_path)


@pytest.mark.parametrize("engine", [V0, V18, V32])
def test_installing_as_documented_moves_nothing_in_an_engine_environment(wheel, engine, tmp_path):
    pip = sys.executable, "-m", "pip", "--python", prepare(engine).python
    page = (ROOT / "docs" / "recording.md").read_text()
    listing, installing = (
        re.search(rf"^pip ({verb} .*installed.txt)$", page, re.MULTILINE)[1] for verb in ("list", "install")
    )
    run("sh", "-c", f"{shlex.join(map(str, pip))} {listing}", cwd=tmp_path)
    there = {canonicalize_name(line.split("==")[0]) for line in (tmp_path / "installed.txt").read_text().split()}
    arguments = [wheel if word == "." else word for word in installing.split()]
    run(*pip, *arguments, "--uploaded-prior-to", INDEX_DATE, "--dry-run", "--report", "plan.json", cwd=tmp_path)
    plan = json.loads((tmp_path / "plan.json").read_text())["install"]
    added = {canonicalize_name(package["metadata"]["name"]) for package in plan}
    assert {"rolltape", "textual"} <= added
    assert "torch" in there
    assert not added & there


def moved_by_installing(wheel, engine, *options):
    plan = run(find_uv_bin(), "pip", "install", "--dry-run", "--python", prepare(engine).python, wheel, *options)
    assert " + rolltape" in plan
    return set(re.findall(r"^ - ([\w.-]+)", plan, re.MULTILINE))


@pytest.mark.parametrize("engine", [V18, V32])
def test_a_bare_install_moves_nothing_beside_a_recent_engine(wheel, engine):
    assert moved_by_installing(wheel, engine) == set()


def test_a_bare_install_beside_the_oldest_engine(wheel):
    """Installers take the newest Textual, which needs a newer Rich and Pygments than April 2025 had."""
    assert moved_by_installing(wheel, V0) <= {"rich", "pygments"}
    assert moved_by_installing(wheel, V0, "textual<5") == set()
