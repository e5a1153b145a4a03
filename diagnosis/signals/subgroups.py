"""Compares parts of the sample, so that a fault in a few rollouts is not averaged away."""

from dataclasses import dataclass

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.traces.columns import Array
from rolltape.traces.rollout import Rollout

_LEAST_TOKENS = 8
# Tokens stand out from others when their level is this many times as high.
LOUDER = 1.8
_CHANCE = 0.05


@dataclass(frozen=True)
class Contrast:
    tokens: Array  # [tokens]; the suspects in rollouts that stand out
    rollouts: int
    suspect: float  # mean |delta|, in nats
    control: float

    @property
    def figures(self) -> dict[str, float]:
        return {"rollouts": self.rollouts, "mean_abs_diff": self.suspect, "control_mean_abs_diff": self.control}


def levels(case: Case, among: Array) -> dict[int, float]:
    """`Case.level` for each rollout that has enough of these tokens."""
    among = among & case.usable
    rows = case.rows[among]
    sizes = np.bincount(rows, np.abs(case.mismatch[among]))
    expected = np.bincount(rows, case.expected[among])
    enough = np.flatnonzero(np.bincount(rows) >= _LEAST_TOKENS)
    return {row: sizes[row] / expected[row] for row in enough.tolist()}


def contrast(case: Case, suspects: Array, controls: Array) -> Contrast | None:
    """Whether the mismatch is in the suspect tokens and not in the controls, beyond what chance would do."""
    suspect_levels, control_levels = levels(case, suspects), levels(case, controls)
    if not suspect_levels or not control_levels:
        return None

    threshold = LOUDER * float(np.median(list(control_levels.values())))
    bad = _standing_out(case, suspects, suspect_levels, threshold)
    bad_controls = _standing_out(case, controls, control_levels, threshold)

    suspect_weight = case.weights[list(suspect_levels)].sum()
    control_weight = case.weights[list(control_levels)].sum()
    rate = case.weights[bad].sum() / suspect_weight
    if not bad or case.weights[bad_controls].sum() / control_weight > rate / 4:
        return None

    # The chance that every bad rollout happened to be a suspect, and that every good control happened to be spared.
    all_suspects = (suspect_weight / (suspect_weight + control_weight)) ** len(bad)
    all_spared = (1 - rate) ** (len(control_levels) - len(bad_controls))
    if min(all_suspects, all_spared) > _CHANCE:
        return None

    tokens = suspects & np.isin(case.rows, bad)
    return Contrast(tokens, len(bad), case.mean(tokens), case.mean(controls))


def _standing_out(case: Case, among: Array, by_row: dict[int, float], threshold: float) -> list[int]:
    loud = [row for row, level in by_row.items() if level > threshold]

    # Where most rollouts are loud they confirm each other, though each may be too short to show it alone.
    if len(loud) > len(by_row) / 2 and not case.agrees(among & np.isin(case.rows, loud)):
        return loud
    return [row for row in loud if not case.agrees(among & (case.rows == row))]


def concentration(case: Case) -> str:
    """A sentence on the subgroup in which the mismatch stands out most; empty if there is none."""
    if not case.usable.any():
        return ""

    found = {name: result for name, tokens in _subgroups(case).items() if (result := contrast(case, tokens, ~tokens))}
    if not found:
        return ""

    name = min(found, key=lambda name: found[name].control)
    return f" It is confined to {name}: {found[name].suspect:.3g} there, against {found[name].control:.3g}."


def _subgroups(case: Case) -> dict[str, Array]:
    """Subgroups that no cause has claimed, each to be held against the other tokens."""
    rollouts = case.baseline.rollouts
    lengths = case.by_token([len(rollout.prompt_token_ids) + len(rollout.token_ids) for rollout in rollouts])
    middle = np.median(lengths[case.positions == 0])
    return {
        f"rollouts of more than {middle:,.0f} tokens, prompt included": lengths > middle,
        f"rollouts of at most {middle:,.0f} tokens, prompt included": lengths <= middle,
        "rollouts with a cached prefix": case.by_token([any(r.cached_tokens for r in pair) for pair in case.pairs]),
        "preempted rollouts": case.by_token([any(map(was_preempted, pair)) for pair in case.pairs]),
        "rollouts with a LoRA adapter": case.by_token([bool(rollout.lora) for rollout in rollouts]),
    }


def was_preempted(rollout: Rollout) -> bool:
    return rollout.preempted_at is not None and len(rollout.preempted_at) > 0


def after_onsets(case: Case, among: Array) -> Array:
    """[tokens]; in rollouts that agree at first and then abruptly stop agreeing, the tokens from there on."""
    found = np.zeros(len(case.rows), bool)
    for row in levels(case, among):
        ours = among & (case.rows == row)
        tokens = np.flatnonzero(ours & case.usable)
        if len(tokens) < 3 * _LEAST_TOKENS:
            continue

        # The split that best fits two exponential distributions, each with its own mean.
        totals = np.cumsum(np.abs(case.mismatch[tokens]) / case.expected[tokens] + 1e-5)
        before = np.arange(_LEAST_TOKENS, len(tokens) - _LEAST_TOKENS + 1)
        early = totals[before - 1] / before
        late = (totals[-1] - totals[before - 1]) / (len(tokens) - before)
        split = np.argmin(before * np.log(early) + (len(tokens) - before) * np.log(late))

        after = np.arange(len(case.rows)) >= tokens[before[split]]
        if late[split] > 3 * early[split] and case.agrees(ours & ~after) and not case.agrees(ours & after):
            found |= after & (case.rows == row)
    return found
