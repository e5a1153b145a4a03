import pytest

from tests.tui.stage import ONSET, QUIET_PAIRS, WORST, browsing, driven, what_diff_says, write_quiet_pair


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


@pytest.mark.parametrize(("kind", "verdict"), QUIET_PAIRS.items())
@driven
async def test_without_a_divergent_token_the_findings_come_first(tmp_path, vocabulary, kind, verdict):
    async with browsing(*write_quiet_pair(tmp_path, kind), vocabulary, (80, 24)) as user:
        left_of_scroll_bar = [line[:79] for line in user.screen.splitlines()]
        shown = " ".join(" ".join(left_of_scroll_bar).split())
        for words in [verdict, *what_diff_says(user.app.session.summary)]:
            assert words in shown
        assert ("✓" in shown) == (verdict == "parity")
        assert "first divergence" not in shown

        await user.press("y")
        assert ("Fix:" in user.app.clipboard) == (verdict == "diverged")

        await user.press("enter")
        assert user.place == (("r4", ONSET) if kind == "other top-k lists" else (user.listed[0], 0))


@driven
async def test_a_finding_leads_to_its_example(tmp_path, vocabulary):
    async with browsing(*write_quiet_pair(tmp_path, "other top-k lists"), vocabulary) as user:
        assert "▲ top-k: token 5" in user.screen
        await user.press("3", "l", "1")
        await user.click("top-k:")
        assert user.place == ("r4", ONSET) and "✗ top-k" in user.screen
