"""Holds the README and the manual to the product. Each area's tests run the longer examples of its own page."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from rolltape.cli import VERBS, app
from rolltape.demo.migration import copy_recorded
from tests.support import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


def commands_in(text):
    lines = text.replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"^(?:\w+=\S+ )?rolltape (.*)", lines, re.M)]


def parse(words):
    typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_is_accepted_and_every_link_leads_somewhere(page):
    for words in commands_in(blocks(page, "sh")):
        parse(words)
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("verb", [verb.rstrip("_") for verb in VERBS.split()])
def test_every_verb_has_an_example_that_is_accepted(verb):
    examples = commands_in(typer.main.get_command(app).commands[verb].help.replace("Example: ", "\n"))
    assert examples
    for words in examples:
        parse(words)


def test_the_readme_and_the_format_page_on_the_demo_traces(tmp_path, monkeypatch):
    copy_recorded(tmp_path, force=False)
    monkeypatch.chdir(tmp_path)
    commands = {words[0]: words for words in commands_in(blocks(PAGES[0], "sh"))}
    assert "diverged" in cli(*commands["diff"], code=1).stdout
    assert "raw-vs-processed" in cli(*commands["diagnose"], "--no-model", code=1).stdout
    names = {}
    exec(blocks(ROOT / "docs" / "format.md", "python"), names)
    assert names["table"].num_rows == 16
