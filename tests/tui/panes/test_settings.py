from tests.tui.stage import browsing, driven, rollout, write


@driven
async def test_what_differs_between_any_two_runs_is_no_suspect(tmp_path, vocabulary):
    configs = [{"instance_id": n, "parallel_config.master_port": n, "z.caching": n} for n in range(2)]
    traces = [write(tmp_path / str(n), [rollout("r")], config=config) for n, config in enumerate(configs)]
    async with browsing(*traces, vocabulary) as user:
        await user.press("4")
        assert "1 different" in user.screen
        assert user.screen.index("z.caching") < user.screen.index("instance_id")


@driven
async def test_settings_put_differences_first_above_the_events(pair, vocabulary):
    async with browsing(*pair, vocabulary) as user:
        await user.press("4")
        screen = user.screen
        assert screen.index("z.caching") < screen.index("a.same") < screen.index("pause") < screen.index("+2.500 s")
