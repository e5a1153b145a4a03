import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rolltape.cli import app
from tests.support import cli

VERBS = "demo record replay diff diagnose bisect view sql report info import export engines"


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "rolltape", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numpy", "pyarrow", "duckdb", "textual", "rich.console", "huggingface_hub"}


@pytest.mark.parametrize("verb", VERBS.split())
def test_every_command_shows_an_example(verb):
    assert f"Example: rolltape {verb}" in CliRunner().invoke(app, [verb, "--help"]).output


@pytest.mark.parametrize(("typed", "offered"), [("di", {"diff", "diagnose"}), ("import --te", {"--temperature"})])
def test_bash_completion(typed, offered):
    variables = {"COMP_WORDS": f"rolltape {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert set(cli(env=variables | {"_ROLLTAPE_COMPLETE": "complete_bash"}).stdout.split()) == offered
