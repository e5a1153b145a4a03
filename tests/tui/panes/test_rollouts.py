from tests.tui.stage import WORST, browsing, driven, rollout, shifted, write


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
    rounded = [shifted(each, {3: (-1) ** number * number * 1e-3}) for number, each in enumerate(rollouts)]
    traces = write(tmp_path / "a", rollouts, dtype="bfloat16"), write(tmp_path / "b", rounded, dtype="bfloat16")
    async with browsing(*traces, vocabulary) as user:
        await user.press("3", "2")
        assert "parity" in user.screen
        assert user.listed[0] != "r0" and user.app.query_one("#list").cursor == 0


@driven
async def test_the_next_rollout_is_read_before_the_key(pair, vocabulary):
    async with browsing(*pair, vocabulary) as user:
        await user.press("3")
        assert set(user.app.session.views) == {WORST, "r4", user.listed[2]}
        ready = user.app.session.views["r4"]
        await user.press("right_square_bracket")
        assert user.app.query_one("#text").view is ready


@driven
async def test_text_that_only_the_candidate_has_is_found(tmp_path, vocabulary):
    baseline = write(tmp_path / "a", [rollout("same"), rollout("forked")])
    candidate = write(tmp_path / "b", [rollout("same"), rollout("forked", "The zebra"), rollout("extra", "zebra")])
    async with browsing(baseline, candidate, vocabulary) as user:
        await user.press("2", "slash")
        await user.submit("zebra")
        assert sorted(user.listed) == ["extra", "forked"]
