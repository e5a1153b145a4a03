"""Whole screens, as text. After a change that you meant: ROLLTAPE_UPDATE_SNAPSHOTS=1 pytest tests/tui."""

import dataclasses
import os
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from rolltape.analysis.summary import Finding
from rolltape.diagnosis.result import Cause, Diagnosis
from rolltape.tui.model.rollout_view import RolloutView
from rolltape.tui.model.session import Session
from tests.tui.stage import driven, running

SCREENS = {"overview": "1", "rollouts": "2", "tokens": "3", "settings": "4", "help": "question_mark", "sql": "5"}


class Staged(Session):
    """The noise floor and the causes are fixed, so that recalibrating either moves no snapshot."""

    def diagnose(self):
        cause = Cause("weights", "path", "candidate", 0.9, "Only rollouts after an update differ.", "Reload them.")
        return Diagnosis("diverged", [cause])

    def view(self, rollout):
        pair = self.listing.pair(rollout)
        return RolloutView(
            self.vocabulary, dataclasses.replace(pair, floor=np.full(len(pair.delta), 0.01)), self.summary
        )


def staged(pair, vocabulary):
    comparison = Session.open(*pair, vocabulary).comparison
    rollouts = comparison.rollouts.drop_columns("severity").append_column("severity", pa.array([0, 0, 9.5, 0, 2.5, 0]))
    summary = dataclasses.replace(
        comparison.summary,
        reasons=["A reason."],
        findings=[Finding("stale-cache", True, 1, 30, "A finding.", "r4")],
        noise=msgspec.structs.replace(comparison.noise, body=0.001, tail=10.0),
        intervals={"k3_kl": [0, 1]},
    )
    return Staged(dataclasses.replace(comparison, rollouts=rollouts, summary=summary), vocabulary)


@pytest.mark.parametrize("size", [(80, 24), (140, 56)], ids=["80x24", "140x56"])
@driven
async def test_screens(pair, vocabulary, size, monkeypatch):
    monkeypatch.setattr("rolltape.tui.widgets.bars._PATIENCE_SECONDS", np.inf)
    shown = ""
    async with running(lambda progress: staged(pair, vocabulary), size) as user:
        for name, key in SCREENS.items():
            await user.press(key)
            shown += f"# {name}\n{user.screen}"
            if name == "help":
                await user.press("escape")
    file = Path(__file__).parent / "snapshots" / f"{size[0]}x{size[1]}.txt"
    if os.environ.get("ROLLTAPE_UPDATE_SNAPSHOTS"):
        file.write_text(shown, encoding="utf-8")
    assert shown == file.read_text(encoding="utf-8")
