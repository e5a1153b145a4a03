import dataclasses

import numpy as np

from rolltape.traces.engine import Engine
from rolltape.traces.format.journal import Start, Steps, runs_of
from rolltape.traces.reader import Trace
from rolltape.traces.storage.manifest import update_manifest
from rolltape.traces.writer import LiveWriter
from tests.tui.stage import ONSET, STORY, WORST, browsing, driven, encode, rollout, shifted, write


@driven
async def test_the_cursor_opens_on_the_first_divergence_and_steps_on(pair, vocabulary):
    async with browsing(*pair, vocabulary) as user:
        await user.press("enter")
        assert user.place == (WORST, ONSET)
        for shown in ("▲ first divergence: token 5, delta -3.000", "-1.7500", "-4.7500", "▸·the", "0.050"):
            assert shown in user.screen
        assert "weights change at token 10 · weight version 2" in user.screen
        assert "cached prefix" in user.screen
        steps = [("n", 10), ("n", 14), ("n", 14), ("N", 10), ("l", 11), ("left", 10), ("f", ONSET)]
        for key, position in [*steps, ("G", len(encode(STORY)) - 1), ("g", -7)]:
            await user.press(key)
            assert user.place == (WORST, position), key
        await user.press("right_square_bracket")
        assert user.place == ("r4", 12)
        assert "2 of 6" in user.screen
        await user.press("left_square_bracket", "j", "k")
        assert user.place == (WORST, ONSET)
        await user.click("Nobody")
        await user.press("y")
        assert "rollout r2" in user.app.clipboard and "Nobody" in user.app.clipboard


@driven
async def test_higher_is_blue_and_lower_is_orange_in_both_themes(pair, vocabulary):
    async with browsing(*pair, vocabulary) as user:
        await user.press("3")
        backgrounds = []
        for _ in range(2):
            higher, lower, within = (user.style_of(text).bgcolor.triplet for text in (" Whales", ", and", " wide"))
            assert higher.blue > higher.red and lower.red > lower.blue and within not in (higher, lower)
            backgrounds.append(sum(within))
            await user.press("t")
        assert backgrounds[0] < 100 < 700 < backgrounds[1]


@driven
async def test_no_color_marks_tokens_without_colour(pair, vocabulary, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with browsing(*pair, vocabulary, (80, 24)) as user:
        await user.press("3")
        styles = [segment.style for strip in user.strips for segment in strip if segment.style]
        assert {colour.name for style in styles for colour in (style.color, style.bgcolor) if colour} == {"default"}
        assert user.style_of(", and").underline and not user.style_of(" wide").underline
        assert any(style.reverse for style in styles) and "▲ first divergence" in user.screen


@driven
async def test_a_free_replay_shows_both_texts_from_the_fork(tmp_path, vocabulary):
    baseline = write(tmp_path / "a", [rollout("r", "The sea is wide and deep.")])
    write(tmp_path / "b", [rollout("r", "The sea has seen ships.\nWhales sing.")])
    update_manifest(tmp_path / "b", replay={"mode": "free"})
    async with browsing(baseline, Trace(tmp_path / "b"), vocabulary) as user:
        await user.press("3")
        assert user.place == ("r", 2)
        left, right = next(line for line in user.screen.splitlines() if "is wide and deep." in line).split("│")[:2]
        assert "is wide" in left and "has seen ships.↵" in right
        assert "Whales sing." in user.screen and "·has" in user.screen
        await user.press("G")
        assert "Not compared" in user.screen


@driven
async def test_every_kind_of_finding_can_be_opened(tmp_path, vocabulary):
    unknown = dataclasses.replace(rollout("unknown"), unknown=np.arange(len(encode(STORY))) == 0)
    sides = {
        "NaN": (rollout("nan"), shifted(rollout("nan"), {2: np.nan})),
        "-inf": (rollout("inf"), shifted(rollout("inf"), {2: -np.inf})),
        "the prompts differ": (rollout("prompt"), rollout("prompt", prompt="Tell me me about")),
        "candidate from the fork": (rollout("short", "The sea"), rollout("short")),
        "only in the baseline": (rollout("ours"), None),
        "only in the candidate": (None, rollout("theirs")),
        "0 tokens": (rollout("empty", "", ""), rollout("empty", "", "")),
        "  unknown": (unknown, rollout("unknown")),
    }
    traces = [write(tmp_path / str(side), [each[side] for each in sides.values() if each[side]]) for side in (0, 1)]
    shown = {(one or other).id: text for text, (one, other) in sides.items()}
    async with browsing(*traces, vocabulary) as user:
        await user.press("2", "enter")
        for id in user.listed:
            assert user.place[0] == id and shown[id] in user.screen
            await user.press("n", "j", "G", "right_square_bracket")


@driven
async def test_a_divergence_deep_in_a_long_rollout_is_in_sight(tmp_path, vocabulary):
    long = rollout("long", STORY * 4600)
    traces = write(tmp_path / "a", [long]), write(tmp_path / "b", [shifted(long, {100_000: -3})])
    async with browsing(*traces, vocabulary, (80, 24)) as user:
        await user.press("3")
        assert len(long.token_ids) > 128_000 and "first divergence: token 100000" in user.screen
        await user.pilot.resize_terminal(130, 30)
        await user.settle()
        assert "first divergence: token 100000" in user.screen
        await user.press("pagedown")
        assert user.place[1] > 100_100 and "first divergence" not in user.screen


@driven
async def test_a_cursor_on_the_last_token_follows_a_rollout_in_flight(tmp_path, vocabulary, monkeypatch):
    def steps(text, starts=()):
        ids, prompt = encode(text), encode("Tell me").astype(np.int32).tobytes()
        tokens = {"token_ids": ids, "logprobs": np.full(len(ids), -1, np.float32)}
        return Steps(list(starts), [prompt] * len(starts), [], runs_of(0 * ids, 0 * ids), tokens)

    monkeypatch.setattr("rolltape.tui.app._FOLLOW_SECONDS", 0.1)
    writer = LiveWriter(tmp_path / "live", Engine())
    writer.append(steps("The sea", [Start(0, "r")]))
    async with browsing(Trace(tmp_path / "live"), None, vocabulary) as user:
        await user.press("3", "G")
        writer.append(steps(" is wide"))
        await user.until("The sea is wide")
        assert user.place == ("r", 3)
        await user.press("h")
        writer.append(steps(" and deep"))
        await user.until("wide and deep")
        assert user.place == ("r", 2)
    writer.close()
