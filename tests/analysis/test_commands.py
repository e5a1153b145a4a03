import math
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from rolltape.analysis.gate import assert_parity
from rolltape.analysis.metrics.figures import metric_names
from rolltape.traces.errors import RolltapeError
from tests.analysis.made import healthy
from tests.support import cli, cli_json, write_trace

PAGE = Path(__file__).parents[2] / "docs" / "metrics.md"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    baseline, candidate = healthy()
    baseline[5].id = candidate[5].id = "\x1b[2J"
    faulty = [replace(rollout, logprobs=rollout.logprobs.copy()) for rollout in candidate]
    faulty[5].logprobs[12] = math.nan
    traces = {"baseline": baseline, "candidate": candidate, "control": candidate, "faulty": faulty, "few": baseline[:5]}
    for name, rollouts in traces.items():
        write_trace(folder / name, rollouts)
    return folder


def test_diff_prints_strict_json_and_exits_by_the_verdict(folder):
    result = cli_json("diff", "baseline", "faulty", cwd=folder, code=1)
    assert [result[name] for name in ("verdict", "rollouts", "tokens", "diverged_rollouts")] == [
        "diverged",
        24,
        2304,
        1,
    ]
    assert {"mean_abs_diff", "max_abs_diff", "k3_kl", "mult_prob_error"} <= set(result["metrics"])


def test_diff_says_where_to_look_and_keeps_ids_text(folder):
    output = cli("diff", "baseline", "faulty", cwd=folder, code=1).stdout
    assert output.startswith("diverged")
    assert "rollout ␛[2J, position 12" in output


def test_a_failed_limit_exits_with_1_at_parity(folder):
    done = cli("diff", "baseline", "candidate", "--limit", "k3_kl<1e-9", cwd=folder, code=1)
    assert done.stdout.startswith("parity")
    assert "k3_kl is" in done.stderr


def test_sql_prints_strict_json(folder):
    found = cli_json(
        "sql", "baseline", "faulty", "-q", "SELECT position, delta FROM tokens WHERE divergent", cwd=folder
    )
    assert found == [{"position": 12, "delta": "NaN"}]


def test_sql_gives_sums_as_numbers(folder):
    assert cli_json("sql", "baseline", "-q", "SELECT sum(tokens) AS n, 0.5 AS x FROM rollouts", cwd=folder) == [
        {"n": 2304, "x": 0.5}
    ]


@pytest.mark.parametrize(
    ("candidate", "limits", "options", "message"),
    [
        ("faulty", [], {}, "verdict is diverged"),
        ("candidate", [], {"exact": True}, "not identical"),
        ("candidate", ["ess >= 1"], {}, "ess is 0.99"),
        ("few", [], {"require_all": True}, "baseline-only"),
    ],
)
def test_assert_parity_says_why_it_fails(folder, candidate, limits, options, message):
    with pytest.raises(AssertionError, match=message):
        assert_parity(folder / "baseline", folder / candidate, *limits, **options)


@pytest.mark.parametrize(
    ("limit", "message"), [("k3kl<1", "k3_kl"), ("k3_kl", "in quotes"), ("reward>0", "do not hold what reward needs")]
)
def test_a_limit_that_cannot_be_checked_never_passes(folder, limit, message):
    with pytest.raises(RolltapeError, match=message):
        assert_parity(folder / "baseline", folder / "candidate", limit)


def test_the_page_lists_every_metric_and_its_examples_run(folder, monkeypatch):
    page = PAGE.read_text()
    assert [name for name in metric_names() if f"`{name}`" not in page] == []
    commands = re.findall(r"^rolltape (.*)", page, re.MULTILINE)
    assert commands
    for command in commands:
        assert cli(*shlex.split(command, comments=True), cwd=folder).stdout
    monkeypatch.chdir(folder)
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})
