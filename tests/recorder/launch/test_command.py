import subprocess
import sys

import pytest

from rolltape import RolltapeError, Trace
from rolltape.recorder.options import parse_size
from tests.support import cli, make_rollout, write_trace

WRITES_ONE = """
import os, pathlib, sys
from tests.support import make_rollout, write_trace
write_trace(pathlib.Path(os.environ["ROLLTAPE_RECORD"]), [make_rollout(0)])
sys.exit(7)
"""


def test_it_fails_loudly_when_nothing_attached(tmp_path):
    done = cli("record", "-o", tmp_path / "trace", "--", sys.executable, "-c", "pass", code=2)
    assert "nothing was recorded" in done.stderr
    assert not any(tmp_path.iterdir())


def test_it_returns_the_commands_exit_code(tmp_path, request):
    root = request.config.rootpath
    done = cli("record", "-o", tmp_path / "trace", "--", sys.executable, "-c", WRITES_ONE, code=7, cwd=root)
    assert "Recorded 1 rollouts" in done.stderr


def test_a_failed_command_keeps_the_trace_that_it_was_to_replace(tmp_path):
    write_trace(tmp_path / "trace", [make_rollout(0)])
    assert "--force" in cli("record", "-o", tmp_path / "trace", "--", "true", code=2).stderr
    cli("record", "-o", tmp_path / "trace", "--force", "--", "false", code=1)
    assert Trace(tmp_path / "trace").rollout_count == 1
    assert [path.name for path in tmp_path.iterdir()] == ["trace"]


def test_files_that_a_job_wrote_beside_the_trace_are_never_deleted(tmp_path):
    checkpoint = tmp_path / "run" / "checkpoint"
    cli("record", "-o", checkpoint.parent, "--", "touch", checkpoint, code=2)
    assert list(checkpoint.parent.iterdir()) == [checkpoint]

    write_trace(tmp_path / "old", [make_rollout(0)])
    checkpoint.rename(tmp_path / "old" / "checkpoint")
    assert "is not part of the trace" in cli("record", "-o", tmp_path / "old", "--force", "--", "true", code=2).stderr


def test_force_leaves_hidden_files_where_they_are(tmp_path, request):
    trace = tmp_path / "trace"
    cli("export", write_trace(trace, [make_rollout(1), make_rollout(2)]).location, "-o", tmp_path / "two.jsonl")
    (trace / ".git").mkdir()
    cli("record", "-o", trace, "--force", "--", sys.executable, "-c", WRITES_ONE, code=7, cwd=request.config.rootpath)
    assert Trace(trace).rollout_count == 1
    cli("import", tmp_path / "two.jsonl", "-o", trace, "--force")
    assert Trace(trace).rollout_count == 2
    assert sorted(entry.name for entry in trace.iterdir()) == [".git", "manifest.json", "writer-0000"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "no-such-program"], "no such program"),
        (["--engine", "sglang", "--", "true"], "unknown engine"),
        (["--rate", "0", "--", "true"], "sampling rate"),
        (["--top-k", "1000", "--", "true"], "top-k"),
        (["--max-size", "big", "--", "true"], "not a size"),
    ],
)
def test_bad_options(tmp_path, arguments, message):
    assert message in cli("record", "-o", tmp_path / "trace", *arguments, code=2).stderr


def test_sizes():
    assert [parse_size(text) for text in ("500", "1.5 MB", "2GiB", "3k", None)] == [500, 1_500_000, 2**31, 3000, None]
    with pytest.raises(RolltapeError):
        parse_size("0")


def test_the_plugin_imports_nothing_while_recording_is_off():
    code = """
import sys
before = set(sys.modules)
from rolltape.recorder.plugin import register
register()
print(*sorted(name for name in set(sys.modules) - before if name.split(".")[0] not in sys.stdlib_module_names))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["rolltape", "rolltape.recorder", "rolltape.recorder.plugin"]
