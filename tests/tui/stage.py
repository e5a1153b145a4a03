"""Made-up traces with a made-up tokenizer, and a browser to drive."""

import asyncio
import dataclasses
import json
import re
from contextlib import asynccontextmanager
from functools import partial, wraps

import numpy as np

from rolltape.analysis.wording import describe, describe_noise
from rolltape.traces.engine import Engine, Event
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import Rollout
from rolltape.traces.writer import TraceWriter
from rolltape.tui.app import Browser
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import running_tasks
from rolltape.tui.model.vocabulary import named_vocabulary

PROMPT = "Tell me about the sea.\n"
STORY = (
    "The sea is wide and the sea is deep. Whales sing in it, and ships cross it by night.\nNobody has seen all of it."
)
HOSTILE = "[/INST] a[i] [bold red]x \x1b[31m\x1b]52;c;aGk=\x07 <script>alert(1)</script> \u202e"
WORDS = sorted(set(re.findall(r" ?\w+", PROMPT + STORY)))
# The rollout that diverges most, and where.
WORST, ONSET = "r2", 5


def encode(text):
    """A word is one token, and anything else is one token a byte."""
    pieces = re.findall(r" ?[A-Za-z]+|.", text, re.S)
    ids = [[256 + WORDS.index(piece)] if piece in WORDS else list(piece.encode()) for piece in pieces]
    return np.array([id for piece in ids for id in piece], np.int32)


def write_tokenizer(folder):
    printed = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printed]
    alphabet = {byte: chr(byte) for byte in printed} | {byte: chr(256 + n) for n, byte in enumerate(others)}
    vocab = {character: byte for byte, character in alphabet.items()}
    vocab |= {word.replace(" ", "Ġ"): 256 + number for number, word in enumerate(WORDS) if len(word) > 1}
    added = [{"id": 256 + number, "content": word} for number, word in enumerate(WORDS) if len(word) == 1]
    content = {"model": {"vocab": vocab}, "decoder": {"type": "ByteLevel"}, "added_tokens": added}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return named_vocabulary(str(folder))


def rollout(id, text=STORY, prompt=PROMPT, **fields):
    ids = encode(text)
    logprobs = -(np.arange(len(ids)) % 7 + 2).astype(np.float32) / 4
    ships, sea = encode(" ships sea")
    made = {
        "top_ids": np.stack([ids, np.where(ids == ships, sea, ships)], 1),
        "top_logprobs": np.stack([logprobs, logprobs - 1], 1),
        "sampling": {"temperature": 1.0},
        "finish_reason": "stop",
    }
    return Rollout(id, encode(prompt), ids, logprobs, **made | fields)


def shifted(original, deltas):
    logprobs = original.logprobs.copy()
    logprobs[list(deltas)] += list(deltas.values())
    return dataclasses.replace(original, logprobs=logprobs, top_logprobs=np.stack([logprobs, logprobs - 1], 1))


def write(path, rollouts, events=(), **engine):
    with TraceWriter(path, Engine(**{"name": "vllm", "dtype": "float32"} | engine)) as writer:
        for each in rollouts:
            writer.add(each)
        writer.add_events(list(events))
    return Trace(path)


def write_pair(folder):
    """Six rollouts over three weight versions, of which r2 and r4 diverge."""
    baseline = [
        rollout(
            f"r{n}",
            reward=n / 4,
            version_starts=[0],
            versions=[n // 2],
            entropies=np.full(len(encode(STORY)), 1 + n % 3),
        )
        for n in range(6)
    ]
    baseline[2] = dataclasses.replace(baseline[2], cached_tokens=3, version_starts=[0, 10], versions=[1, 2])
    baseline[3] = rollout("r3", "Whales 日本語 sing.", version_starts=[0], versions=[1], reward=0.0)
    faults = {2: {ONSET: -3.0, 10: 0.25, 14: -0.25}, 4: {12: 0.125}}
    candidate = [shifted(each, faults.get(n, {0: 0.0})) for n, each in enumerate(baseline)]
    events = [Event(10.0, "pause", 0, {"mode": "keep"}), Event(12.5, "weights", 1, {"running": 2})]
    return (
        write(folder / "baseline", baseline, events, version="1", config={"a.same": 1, "z.caching": False}),
        write(folder / "candidate", candidate, version="2", config={"a.same": 1, "z.caching": True}),
    )


# Pairs in which no sampled token diverges, and their verdicts.
QUIET_PAIRS = {
    "rounding": "parity",
    "one rollout of six": "inconclusive",
    "one logprob known": "inconclusive",
    "other weights": "diverged",
    "other top-k lists": "diverged",
}


def write_quiet_pair(folder, kind):
    baseline = [rollout(f"r{n}") for n in range(6)]
    candidate = list(baseline)

    if kind == "rounding":
        candidate = [shifted(each, {3: (-1) ** n * 1e-6}) for n, each in enumerate(baseline)]
    elif kind == "one rollout of six":
        candidate = baseline[:1]
    elif kind == "one logprob known":
        candidate = [dataclasses.replace(each, unknown=np.arange(len(each.token_ids)) > 0) for each in baseline]
    elif kind == "other top-k lists":
        top_logprobs = baseline[4].top_logprobs.copy()
        top_logprobs[ONSET:, 1] -= 3
        candidate[4] = dataclasses.replace(baseline[4], top_logprobs=top_logprobs)

    return (
        write(folder / "baseline", baseline, weights_digest="a"),
        write(folder / "candidate", candidate, weights_digest="b" if kind == "other weights" else "a"),
    )


def what_diff_says(summary):
    """The lines under its verdict, and the source of the noise."""
    _, *lines = describe(summary).split("\n\n")[0].splitlines()
    return [*map(str.strip, lines), describe_noise(summary.noise)]


def driven(test):
    """Runs an async test."""

    @wraps(test)
    def run(*arguments, **options):
        asyncio.run(test(*arguments, **options))

    return run


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    async def settle(self):
        """Until two turns of the message loop find nothing left to do: one task's result can start another."""
        idle_turns = 0
        while idle_turns < 2:
            while running_tasks(self.app):
                await asyncio.sleep(0.005)

            await self.pilot.pause(0)
            assert self.app.return_code is None, self.app.return_value
            screen = self.app.screen
            queued = any(node.message_queue_size for node in [self.app, *screen.walk_children(with_self=True)])
            is_busy = queued or running_tasks(self.app) or screen._layout_required or not self.app.session
            idle_turns = 0 if is_busy else idle_turns + 1

    async def press(self, *keys):
        for key in keys:
            self.app.simulate_key(key)
            await self.settle()

    async def submit(self, text):
        """Replaces the text of the focused field."""
        setattr(self.app.focused, "text" if self.app.focused.id == "editor" else "value", text)
        await self.press("enter")

    async def until(self, text, gone=None):
        async with asyncio.timeout(60):
            while text not in self.screen or (gone and gone in self.screen):
                await self.pilot.pause(0.02)

    @property
    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def screen(self):
        return "".join(strip.text.rstrip() + "\n" for strip in self.strips)

    @property
    def listed(self):
        return self.app.query_one("#list").data["id"].to_pylist()

    @property
    def place(self):
        """The rollout and position under the cursor."""
        text = self.app.query_one("#text")
        return text.view.id, text.cursor - text.view.origin

    def style_of(self, text):
        """The style where the text first starts."""
        strip = next(strip for strip in self.strips if text in strip.text)
        start = strip.text.index(text)
        return next(iter(strip.crop(start, start + 1))).style

    async def click(self, text, times=1):
        y, line = next((y, line) for y, line in enumerate(self.screen.splitlines()) if text in line)
        await self.pilot.click(offset=(line.index(text), y), times=times)
        await self.settle()


@asynccontextmanager
async def running(open_session, size=(120, 36), theme="dark"):
    async with Browser(open_session, theme).run_test(size=size, notifications=True) as pilot:
        user = User(pilot)
        await user.settle()
        yield user


def browsing(baseline, candidate, vocabulary, size=(120, 36), **comparing):
    return running(partial(Session.open, baseline, candidate, vocabulary, **comparing), size)
