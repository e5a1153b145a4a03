"""Logprobs are not where their tokens are: shifted, dropped, or replaced by a placeholder."""

import numpy as np

from rolltape.diagnosis.case import CAP, Case, Scores
from rolltape.diagnosis.check import Check, Explanation, explain_ids
from rolltape.diagnosis.result import Blame
from rolltape.diagnosis.signals.ids import forks_of, repeats_of
from rolltape.traces.columns import Array
from rolltape.traces.format.schema import PARTIAL

_LEAST_SHIFTED = 10
# What shifting must leave of the mismatch, at most: to prove a shift, and then to count another rollout in.
_CLEAR, _LIKELY = 0.5, 0.75
_INTERRUPTED = (PARTIAL, "abort", "error")


def find(case: Case) -> Explanation | None:
    return _shifted(case) or _placeholders(case) or _dropped(case)


def _shifted(case: Case) -> Explanation | None:
    # Text that repeats itself lines up a little in either direction.
    clear = {side.name: _shifted_tokens(case, side, _CLEAR).sum() for side in case.sides}
    late, early = sorted(case.sides, key=lambda side: clear[side.name])
    if clear[early.name] < 3 * _LEAST_SHIFTED:
        return None

    shifted = _shifted_tokens(case, early, _LIKELY)
    blame = _misplaced(case, shifted)
    moved, step = (early, 1) if blame == early.name else (late, -1)

    # At the end of a shifted stretch there is no logprob to move in.
    has_source = np.roll(shifted & case.usable, step) & (np.roll(case.rows, step) == case.rows)
    logprobs = np.where(shifted, np.roll(moved.logprobs, step), moved.logprobs)
    rest = case.corrected(moved, logprobs).without(shifted & ~has_source)

    rollouts = len(np.unique(case.rows[shifted]))
    before, after = case.mean(shifted), rest.mean(shifted)
    evidence = (
        f"In {rollouts} sampled rollouts the {early.name}'s logprobs come one position before the {late.name}'s. "
        f"Shifting them takes the mean |delta| there from {before:.3g} to {after:.3g}."
    )
    fix = "Token i is scored by the logits at position i - 1: use logits[:, :-1] with ids[:, 1:], and shift once."
    figures = {"rollouts": rollouts, "before": before, "after": after}

    if blame == "unknown":
        rest = rest.without(shifted)
    return Explanation(blame, evidence, fix, rest, figures, certain=True)


def _shifted_tokens(case: Case, early: Scores, ratio: float) -> Array:
    """Where `early` holds, from some position to the end of its rollout, the other side's logprob of the next token."""
    shifted = np.zeros(len(case.rows), bool)
    for tokens in map(case.tokens_of, range(len(case.weights))):
        ours, theirs = (np.nan_to_num(side.logprobs[tokens]).clip(-CAP, 0) for side in (early, case.other(early)))
        if len(ours) <= _LEAST_SHIFTED:
            continue

        counted = case.usable[tokens][:-1] & case.usable[tokens][1:]
        as_is = np.abs(ours - theirs)[:-1] * counted
        moved = np.abs(ours[:-1] - theirs[1:]) * counted
        gains_from = np.cumsum((as_is - moved)[::-1])[::-1]
        start = int(gains_from.argmax())
        as_is, moved = as_is[start:], moved[start:]

        # Among many rollouts, a short tail can line up by chance.
        is_long = start <= 1 or len(ours) - start > 2 * _LEAST_SHIFTED
        if is_long and (as_is > moved + 0.3).sum() >= 5 and moved.sum() < ratio * as_is.sum():
            shifted[tokens][start:] = True
    return shifted


def _misplaced(case: Case, shifted: Array) -> Blame:
    """Logprobs in their right place are higher where the token is a repeat."""
    among = shifted & case.usable
    repeated = repeats_of(case, case.token_ids).seen[among]
    if min(repeated.sum(), (~repeated).sum()) < _LEAST_SHIFTED:
        return "unknown"

    baseline, candidate = (np.corrcoef(side.logprobs[among].clip(-CAP), repeated)[0, 1] for side in case.sides)
    if abs(baseline - candidate) > 2.5 / np.sqrt(among.sum()):
        return "baseline" if baseline < candidate else "candidate"
    return "unknown"


def _placeholders(case: Case) -> Explanation | None:
    lengths = case.by_token([len(rollout.token_ids) for rollout in case.baseline.rollouts])
    for side in case.sides:
        zero = case.usable & (side.logprobs == 0)
        wrong = zero & case.divergent
        if not wrong.any():
            continue

        token = np.bincount(case.token_ids[wrong]).argmax()
        places = {
            "the last token": case.positions == lengths - 1,
            "the first token": case.positions == 0,
            f"token id {token}": case.token_ids == token,
        }
        for place, there in places.items():
            # A nucleus of one token also scores exactly 0, but it does so anywhere.
            if (wrong & there).sum() >= max(2, 0.5 * wrong.sum()) and zero[there & case.usable].mean() > 0.9:
                padded = zero & there
                evidence = (
                    f"The {side.name} has a logprob of exactly 0 on {place} {padded.sum()} times, "
                    f"where the other side's average {-case.mean(padded):.3g}."
                )
                fix = "Keep the engine's own logprob for this token, or mask it out of the loss; never pad with 0.0."
                figures = {"tokens": padded.sum()}
                return Explanation(side.name, evidence, fix, case.without(padded), figures, certain=True)
    return None


def _dropped(case: Case) -> Explanation | None:
    gaps = [fork for fork in forks_of(case) if fork.is_gap]
    for side in case.sides:
        ours, theirs = ([len(rollout.token_ids) for rollout in one.rollouts] for one in (side, case.other(side)))
        short = [
            gap
            for gap in gaps
            if ours[gap.row] < theirs[gap.row] and side.rollouts[gap.row].finish_reason not in _INTERRUPTED
        ]
        if short:
            first = short[0]
            evidence = (
                f"The {side.name} lacks tokens in {len(short)} of {len(ours)} sampled rollouts: "
                f"in one it has {ours[first.row]:,} of {theirs[first.row]:,}."
            )
            fix = "Keep every generated id, EOS and stop tokens included, and use one length limit on both sides."
            return explain_ids(case, side.name, evidence, fix, [gap.row for gap in short], first.position)
    return None


CHECK = Check("alignment", "meaning", 20, find, structural=True)
