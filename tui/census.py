"""The plots of one trace alone."""

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.text import counted
from rolltape.tui.model.formatting import figure, short
from rolltape.tui.model.plots import Bars, Plot, curves
from rolltape.tui.model.queries import fetch
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import Job

_BY_VERSION = """
SELECT weight_version, avg(mean_logprob) FILTER (isfinite(mean_logprob)) AS logprob, avg(reward) AS reward,
       avg(tokens) AS tokens
FROM rollouts GROUP BY weight_version ORDER BY weight_version
"""
_CURVES = {"Mean logprob": {"": "logprob"}, "Mean length": {"": "tokens"}, "Reward": {"": "reward"}}


def census(session: Session, job: Job) -> list[Plot]:
    rollouts = session.listing.rollouts
    bars = [
        _histogram("Rollouts by length", rollouts["tokens"].to_numpy(), 0),
        _histogram("Rollouts by mean logprob", rollouts["mean_logprob"].to_numpy(), 2),
    ]
    return [*filter(None, bars), *curves(fetch(session, _BY_VERSION, job).to_pylist(), _CURVES)]


def _histogram(title: str, values: Array, digits: int) -> Bars | None:
    values = values[np.isfinite(values)].astype(float)
    if not len(values):
        return None
    counts, edges = np.histogram(values, 32)
    ticks = {share: figure(edges[round(share * len(counts))], digits=digits) for share in (0, 0.5, 1)}
    details = [counted(int(count), "rollout") for count in counts]
    return Bars(title, counts, ["accent"] * len(counts), ticks, details, short(counts.max()))
