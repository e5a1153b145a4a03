import re
import shlex
import shutil
import stat
from html.parser import HTMLParser
from pathlib import Path

import pytest

from rolltape.analysis.compare import compare
from rolltape.cli import main
from rolltape.commands.common import already_warned
from rolltape.tui.model.session import Session
from rolltape.tui.report import render_report
from tests.support import cli
from tests.tui.stage import HOSTILE, QUIET_PAIRS, rollout, shifted, what_diff_says, write, write_quiet_pair
from tests.tui.terminal import Terminal


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def documented(verb):
    """The arguments of the first example of a verb in the manual."""
    page = (Path(__file__).parents[2] / "docs" / "browser.md").read_text(encoding="utf-8")
    return shlex.split(re.search(rf"^rolltape ({verb} .*)", page, re.M)[1], comments=True)


@pytest.fixture
def in_process(monkeypatch, capsys):
    """Runs a command without the second that a new process takes, and returns its messages."""

    def run(*arguments, code=0):
        monkeypatch.setattr("sys.argv", ["rolltape", *map(str, arguments)])
        already_warned.clear()
        with pytest.raises(SystemExit) as ending:
            main()

        messages = capsys.readouterr().err
        assert ending.value.code == code and "Traceback" not in messages, messages
        return messages

    return run


def test_view_needs_a_terminal(pair, folder):
    assert "needs a terminal" in cli(*documented("view"), cwd=folder, code=2).stderr


def test_view_opens_copies_and_quits_in_a_terminal(pair, vocabulary, folder, monkeypatch):
    monkeypatch.chdir(folder)
    terminal = Terminal(*documented("view"), "--tokenizer", ".")
    try:
        terminal.until("first divergence: token 5")
        terminal.send("y")
        terminal.until("\x1b]52;c;")
        # All at once, as over a slow link: the q and the digits are text, not commands.
        terminal.send("2wid = 'r4' OR id = 'q1'\r")
        terminal.until("1 of 6 rollouts")
        terminal.send("q")
        terminal.until("\x1b[?1049l")
        assert terminal.process.wait(60) == 0
    finally:
        terminal.close()


def test_report_is_private_whole_and_never_overwrites(pair, vocabulary, folder, tmp_path):
    for name in ("baseline", "candidate"):
        shutil.copytree(folder / name, tmp_path / name)
    cli(*documented("report"), "--tokenizer", folder, cwd=tmp_path)
    file = tmp_path / "report.html"
    written = file.read_text(encoding="utf-8")
    document = Document(written)
    for shown in ("✗ diverged", "Fix:", "mean |delta|", "diverges at token 5", "Whales sing in it", "z.caching"):
        assert shown in document.text
    assert document.tags.count("svg") == 6
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "--force" in cli(*documented("report"), cwd=tmp_path, code=2).stderr
    assert file.read_text(encoding="utf-8") == written


def test_a_report_spares_its_input_and_wants_a_tokenizer_only_to_quote(pair, vocabulary, folder, tmp_path, in_process):
    report = ["report", folder / "baseline", folder / "candidate", "--force", "-o"]
    assert "a part of the trace" in in_process(*report, folder / "baseline" / "manifest.json", code=2)
    tokenizer = folder / "tokenizer.json"
    assert "is the tokenizer" in in_process(*report, tokenizer, "--tokenizer", tokenizer, code=2)
    assert in_process(*report, tmp_path / "report.html").count("--tokenizer") == 1
    assert "warning" not in in_process(*report, tmp_path / "report.html", "--rollouts", 0)


def test_a_control_trace_is_opened_as_diff_opens_it(pair, folder, tmp_path, in_process):
    control = shutil.copytree(folder / "candidate", tmp_path / "control")
    (control / "writer-0000" / "dropped.json").unlink()
    traces = [folder / "baseline", folder / "candidate", "--control", control]
    for verb, *more in (["report", "-o", tmp_path / "report.html"], ["sql", "-q", "SELECT 1"]):
        assert "--salvage" in in_process(verb, *traces, *more, code=2)
        assert "control was salvaged" in in_process(verb, *traces, *more, "--salvage")
    assert "--salvage" in in_process("view", *traces, code=2)
    assert "Name the candidate" in in_process("sql", traces[0], "--free", "-q", "SELECT 1", code=2)


def test_report_loads_nothing_and_keeps_text_as_text(tmp_path, vocabulary):
    hostile = HOSTILE + '"><img src=x onerror=alert(1)> $body'
    one = rollout(hostile, hostile, hostile, finish_reason=hostile)
    baseline = write(tmp_path / "a", [one, rollout("fork", hostile)], name=hostile, config={hostile: hostile})
    candidate = write(tmp_path / "b", [shifted(one, {1: -3}), rollout("fork", "[" + hostile)], config={hostile: 1})
    session = Session.open(baseline, candidate, vocabulary)
    html = render_report(session, 10)
    document = Document(html)
    assert "<script>alert(1)</script>" in document.text and "candidate from the fork" in document.text
    assert not {"script", "img", "link", "iframe", "a"} & set(document.tags)
    assert not {"src", "href", "onerror"} & document.attributes
    assert "\x1b" not in html and "url(" not in html
    assert "Worst rollouts" not in render_report(session, 0)


@pytest.mark.parametrize(("kind", "verdict"), QUIET_PAIRS.items())
def test_report_says_what_diff_says_where_no_token_diverges(tmp_path, in_process, kind, verdict):
    traces = write_quiet_pair(tmp_path, kind)
    in_process("report", *[trace.location for trace in traces], "-o", tmp_path / "report.html", "--rollouts", 1)

    text = Document((tmp_path / "report.html").read_text(encoding="utf-8")).text
    for words in [verdict, *what_diff_says(compare(*traces).summary)]:
        assert words in text
    assert ("✓" in text) == (verdict == "parity")
    assert ("Fix:" in text.partition("Findings")[2]) == (verdict == "diverged")
    assert ("✗ top-k30 tokens" in text) == (kind == "other top-k lists")
