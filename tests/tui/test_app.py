import threading
from functools import partial

from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.storage.manifest import create_trace
from rolltape.traces.writer import TraceWriter
from rolltape.tui.app import Browser
from rolltape.tui.model.rollout_list import ListQuery
from rolltape.tui.model.session import Session
from rolltape.tui.panes.pane import Jump
from tests.tui.stage import (
    HOSTILE,
    ONSET,
    WORST,
    User,
    browsing,
    driven,
    encode,
    rollout,
    shifted,
    write,
)


@driven
async def test_help_and_the_command_palette(pair, vocabulary):
    async with browsing(*pair, vocabulary) as user:
        await user.press("3", "question_mark")
        assert "Everywhere" in user.screen and "divergence" in user.screen
        await user.press("escape", "colon")
        user.app.focused.value = "Filter"
        await user.until("meet a DuckDB", gone="The verdict")
        await user.press("enter")
        await user.until("A DuckDB condition, such as")


@driven
async def test_one_trace_without_a_tokenizer_shows_ids_by_logprob(pair):
    async with browsing(pair[0], None, None) as user:
        for shown in ("6 rollouts", "--tokenizer", "Rollouts by length", "Reward"):
            assert shown in user.screen
        await user.press("3")
        assert "--tokenizer" in user.screen and "-0.5000" in user.screen and "delta" not in user.screen
        # The fourth token has a probability of 29%, and the fifth of 22%.
        likely, unlikely = (
            user.style_of(f"{encode(word)[0]} {encode(after)[0]}").bgcolor.triplet
            for word, after in ((" wide", " and"), (" and", " the"))
        )
        assert unlikely.red > likely.red
        await user.press("4")
        assert "z.caching" in user.screen


@driven
async def test_a_live_trace_is_followed_from_its_empty_start(tmp_path, vocabulary, monkeypatch):
    monkeypatch.setattr("rolltape.tui.app._FOLLOW_SECONDS", 0.1)
    create_trace(tmp_path / "live")
    async with browsing(Trace(tmp_path / "live"), None, vocabulary) as user:
        assert "● live" in user.screen and "Waiting for the first rollout" in user.screen
        writer = TraceWriter(tmp_path / "live", Engine())
        await user.press("3", "2")
        for id, text in [("early", "Whales sing."), ("late", "Nobody has seen it.")]:
            writer.add(rollout(id, text))
            writer.flush()
            await user.until(text)
        assert user.listed == ["late", "early"]
        await user.press("F")
        assert "○ paused" in user.screen
        writer.add(rollout("last"))
        writer.close()
        await user.press("F")
        await user.until("3 rollouts")
        assert "live" not in user.screen


@driven
async def test_slow_opening_shows_progress_and_can_be_left():
    stopped = threading.Event()

    def endless(progress):
        try:
            while not stopped.wait(0.01):
                progress(1, 4)
        finally:
            stopped.set()

    async with Browser(endless).run_test() as pilot:
        await User(pilot).until("25%")
        await pilot.press("3", "q")
    assert stopped.wait(60)


@driven
async def test_a_pair_that_cannot_be_compared_ends_with_its_error(tmp_path, pair):
    other = write(tmp_path / "other", [rollout("elsewhere")])
    app = Browser(partial(Session.open, pair[0], other, None))
    assert isinstance(await app.run_async(headless=True), RolltapeError)


@driven
async def test_a_rollout_opened_before_the_list_is_sorted_finds_its_place(pair, vocabulary, monkeypatch):
    opened, rows = threading.Event(), ListQuery.run

    def late_rows(*arguments):
        opened.wait(60)
        return rows(*arguments)

    monkeypatch.setattr(ListQuery, "run", late_rows)
    async with Browser(partial(Session.open, *pair, vocabulary)).run_test(size=(120, 36)) as pilot:
        user = User(pilot)
        await user.until("✗ diverged")
        user.app.post_message(Jump("r4"))
        await user.until("first divergence: token 12")
        opened.set()
        await user.until("2 of 6")
        await user.press("escape", "enter")
        assert user.place == ("r4", 12)


@driven
async def test_the_place_in_the_list_follows_a_filter(pair, vocabulary):
    async with browsing(*pair, vocabulary) as user:
        await user.press("3")
        assert "1 of 6" in user.screen
        await user.press("2", "w")
        await user.submit("id IN ('r2', 'r4')")
        await user.press("3")
        assert user.place == (WORST, ONSET) and "1 of 2" in user.screen


@driven
async def test_markup_and_escape_bytes_stay_text_on_every_screen(tmp_path, vocabulary):
    one = rollout(HOSTILE, HOSTILE + " 日本語 👨‍👩‍👧", finish_reason=HOSTILE)
    baseline = write(tmp_path / "a", [one], name=HOSTILE, model=HOSTILE, config={HOSTILE: HOSTILE})
    async with browsing(baseline, write(tmp_path / "b", [shifted(one, {1: -3})]), vocabulary, (160, 40)) as user:
        for keys in (["1"], ["2"], ["3", "Y"], ["4"], ["5", "enter"]):
            await user.press(*keys)
            assert "[/INST] a[i] [bold red]x ␛[31m" in user.screen, keys
            assert not set(user.screen + user.app.clipboard) & set("\x1b\x07\u202e")
        assert "日本語 👨‍👩‍👧" in user.app.clipboard
        await user.press("i")
        await user.submit("SELECT '[/INST] a[i]' AS id")
        await user.press("enter")
        await user.until("no rollout with the id '[/INST] a[i]'")
