from tests.tui.stage import WORST, browsing, driven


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
        # The slot has one thread, so this runs only if that query really stopped.
        await user.submit("FROM range(10_000_000_000)")
        assert "The first 100,000 rows" in user.screen
        await user.press("G", "y", "ctrl+r")
        assert user.app.clipboard == "99999" and "sum(hash" in user.screen
