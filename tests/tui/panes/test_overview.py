from tests.tui.stage import ONSET, WORST, browsing, driven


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
