import threading
from functools import partial

from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.storage.manifest import create_trace
from rolltape.traces.writer import TraceWriter
from rolltape.tui.app import Browser
from rolltape.tui.model.session import Session
from tests.tui.stage import ONSET, WORST, User, browsing, driven, encode, rollout, shifted, write


@driven
async def test_the_overview_says_whether_where_and_why(pair, vocabulary):
    async with browsing(*pair, vocabulary, (80, 24)) as user:
        cause = user.app.query_one("#overview").diagnosis.causes[0]
        for shown in ("✗ diverged", "2 of 6 rollouts", "▲ first divergence: token 5", cause.code):
            assert shown in user.screen
        await user.press("y")
        for shown in ("Fix:", "mean |delta|", "Tokens by delta", "by position", "Clip rate", "KL", "Entropy", "Reward"):
            assert shown in user.app.clipboard
        for key, shown in [("G", "Reward"), ("g", "2 of 6 rollouts")]:
            assert shown not in user.screen
            await user.press(key)
            assert shown in user.screen
        await user.click("first divergence:")
        assert user.place == (WORST, ONSET)
        await user.press("1", "c")
        assert user.place == (cause.rollout, cause.position)


@driven
async def test_rollouts_sort_and_filter(pair, vocabulary):
    async with browsing(*pair, vocabulary) as user:
        await user.click("Rollouts")
        assert user.listed[:2] == [WORST, "r4"]
        await user.click("reward")
        assert user.listed == ["r5", "r4", "r2", "r1", "r0", "r3"]
        await user.press("S")
        assert user.listed == ["r0", "r3", "r1", "r2", "r4", "r5"]
        await user.press("w")
        await user.submit("rewrd > 0")
        assert "rewrd" in user.screen and "not found" in user.screen and len(user.listed) == 6
        await user.submit("weight_version = 1 -- the second")
        assert user.listed == ["r3", "r2"]
        for text, found in [("WHALES 日本", ["r3"]), ("about the sea", ["r3", "r2"]), (".*", [])]:
            await user.press("slash")
            await user.submit(text)
            assert user.listed == found
        await user.press("enter", "y", "j", "escape", "j")
        assert len(user.listed) == 6 and "日本語" in user.screen
        await user.press("3")
        assert user.place == ("r3", 0)
        await user.press("escape")
        await user.click("r4", times=2)
        assert user.place == ("r4", 12)


@driven
async def test_at_parity_the_list_opens_on_its_worst_rollout(tmp_path, vocabulary):
    rollouts = [rollout(f"r{number}") for number in range(60)]
    rounded = [shifted(each, {3: (-1) ** number * number * 1e-7}) for number, each in enumerate(rollouts)]
    async with browsing(write(tmp_path / "a", rollouts), write(tmp_path / "b", rounded), vocabulary) as user:
        await user.press("3", "2")
        assert "parity" in user.screen
        assert user.listed[0] != "r0" and user.app.query_one("#list").cursor == 0


@driven
async def test_what_differs_between_any_two_runs_is_no_suspect(tmp_path, vocabulary):
    configs = [{"instance_id": n, "parallel_config.master_port": n, "z.caching": n} for n in range(2)]
    traces = [write(tmp_path / str(n), [rollout("r")], config=config) for n, config in enumerate(configs)]
    async with browsing(*traces, vocabulary) as user:
        await user.press("4")
        assert "1 different" in user.screen
        assert user.screen.index("z.caching") < user.screen.index("instance_id")


@driven
async def test_only_the_console_reaches_files_and_it_replaces_none(pair, vocabulary, tmp_path):
    (file := tmp_path / "ids.csv").write_text("id\nr4\n")
    async with browsing(*pair, vocabulary, (250, 36)) as user:
        await user.press("2", "w")
        await user.submit(f"id IN (FROM '{file}')")
        assert len(user.listed) == 6 and "Permission" in user.screen
        await user.press("escape", "5")
        await user.submit(f"COPY (SELECT 1) TO '{file}'")
        assert "exists" in user.screen
        await user.submit(f"FROM '{file}'")
        assert "1 row" in user.screen and "r4" in user.screen


@driven
async def test_the_next_rollout_is_read_before_the_key(pair, vocabulary):
    async with browsing(*pair, vocabulary) as user:
        await user.press("3")
        assert set(user.app.session.kept) == {WORST, "r4", user.listed[2]}
        ready = user.app.session.kept["r4"]
        await user.press("right_square_bracket")
        assert user.app.query_one("#text").scene is ready


@driven
async def test_text_that_only_the_candidate_has_is_found(tmp_path, vocabulary):
    baseline = write(tmp_path / "a", [rollout("same"), rollout("forked")])
    candidate = write(tmp_path / "b", [rollout("same"), rollout("forked", "The zebra"), rollout("extra", "zebra")])
    async with browsing(baseline, candidate, vocabulary) as user:
        await user.press("2", "slash")
        await user.submit("zebra")
        assert sorted(user.listed) == ["extra", "forked"]


@driven
async def test_settings_put_differences_first_above_the_events(pair, vocabulary):
    async with browsing(*pair, vocabulary) as user:
        await user.press("4")
        screen = user.screen
        assert screen.index("z.caching") < screen.index("a.same") < screen.index("pause") < screen.index("+2.500 s")


@driven
async def test_sql_jumps_to_a_token_reports_errors_and_can_be_cancelled(pair, vocabulary):
    async with browsing(*pair, vocabulary) as user:
        await user.press("5", "enter", "j", "enter")
        assert user.place in [(WORST, 10), (WORST, 14)]
        await user.press("5", "i")
        await user.submit("SELEC 1")
        assert "syntax error" in user.screen
        await user.submit("SELECT 'r4' AS id, 3 AS position, 'infinity'::DATE")
        assert "infinity" in user.screen
        await user.press("enter")
        assert user.place == ("r4", 3)
        await user.press("5", "i")
        user.app.focused.text = "SELECT sum(hash(range)) FROM range(10_000_000_000_000)"
        user.app.simulate_key("enter")
        await user.until("Querying")
        await user.press("escape")
        assert "Cancelled" in user.screen
        # The lane has one thread, so this runs only if that query really stopped.
        await user.submit("FROM range(10_000_000_000)")
        assert "The first 100,000 rows" in user.screen
        await user.press("G", "y", "ctrl+r")
        assert user.app.clipboard == "99999" and "sum(hash" in user.screen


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
