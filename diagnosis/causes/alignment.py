"""Logprobs are not where their tokens are: shifted, dropped, or replaced by a placeholder."""

import numpy as np

from rolltape.diagnosis.case import CAP, Case, Scores
from rolltape.diagnosis.check import Check, Finding, ids_finding
from rolltape.diagnosis.partings import partings
from rolltape.diagnosis.repeats import occurrences
from rolltape.diagnosis.result import Side
from rolltape.traces.columns import Array
from rolltape.traces.format.schema import PARTIAL

_LEAST_SHIFTED = 10
# What shifting must leave of the mismatch, at most: to prove a shift, and then to count another rollout in.
_CLEAR, _LIKELY = 0.5, 0.75
_INTERRUPTED = (PARTIAL, "abort", "error")


def find(case: Case) -> Finding | None:
    return _shifted(case) or _placeholders(case) or _dropped(case)


def _shifted(case: Case) -> Finding | None:
    # Text that repeats itself lines up a little in either direction.
    clear = {side.name: _shifted_tokens(case, side, _CLEAR).sum() for side in case.sides}
    late, early = sorted(case.sides, key=lambda side: clear[side.name])
    if clear[early.name] < 3 * _LEAST_SHIFTED:
        return None
    shifted = _shifted_tokens(case, early, _LIKELY)
    rollouts = len(np.unique(case.rows[shifted]))
    side = _misplaced(case, shifted)
    moved, step = (early, 1) if side == early.name else (late, -1)
    logprobs = np.where(shifted, np.roll(moved.logprobs, step), moved.logprobs)
    ends = shifted & ~(np.roll(shifted, step) & (np.roll(case.rows, step) == case.rows))
    rest = case.corrected(moved, logprobs).without(ends | (shifted & ~np.roll(case.usable, step)))
    before, after = case.mean(shifted), rest.mean(shifted)
    evidence = (
        f"In {rollouts} sampled rollouts the {early.name}'s logprobs come one position before the {late.name}'s. "
        f"Shifting them takes the mean |delta| there from {before:.3g} to {after:.3g}."
    )
    fix = "Token i is scored by the logits at position i - 1: use logits[:, :-1] with ids[:, 1:], and shift once."
    figures = {"rollouts": rollouts, "before": before, "after": after}
    return Finding(side, evidence, fix, rest.without(shifted & (side == "unknown")), figures, certain=True)


def _shifted_tokens(case: Case, early: Scores, ratio: float) -> Array:
    shifted = np.zeros(len(case.rows), bool)
    for tokens in map(case.tokens_of, range(len(case.weights))):
        if (start := _shift_start(case, early, tokens, ratio)) is not None:
            shifted[start : tokens.stop] = True
    return shifted


def _shift_start(case: Case, early: Scores, tokens: slice, ratio: float) -> int | None:
    """The index from which `early` holds, at each position, the other side's logprob of the next."""
    ours, theirs = (np.nan_to_num(side.logprobs[tokens]).clip(-CAP, 0) for side in (early, case.other(early)))
    if len(ours) <= _LEAST_SHIFTED:
        return None
    counted = case.usable[tokens][:-1] & case.usable[tokens][1:]
    errors = np.abs(ours - theirs)[:-1], np.abs(ours[:-1] - theirs[1:])
    as_is, shifted, helped = (
        np.cumsum((each * counted)[::-1])[::-1] for each in (*errors, errors[0] > errors[1] + 0.3)
    )
    start = int(np.argmax(as_is - shifted))
    # Among many rollouts, a short tail can line up by chance.
    is_long = start <= 1 or len(ours) - start > 2 * _LEAST_SHIFTED
    is_clear = is_long and helped[start] >= 5 and shifted[start] < ratio * as_is[start]
    return int(tokens.start + start) if is_clear else None


def _misplaced(case: Case, shifted: Array) -> Side:
    """Logprobs in their right place are higher where the token is a repeat."""
    counts, in_prompt = occurrences(case, case.token_ids[:, None])
    among = shifted & case.usable
    repeated = ((counts > 0) | in_prompt)[among, 0]
    if min(repeated.sum(), (~repeated).sum()) < _LEAST_SHIFTED:
        return "unknown"
    baseline, candidate = (np.corrcoef(side.logprobs[among].clip(-CAP), repeated)[0, 1] for side in case.sides)
    if not abs(baseline - candidate) > 2.5 / np.sqrt(among.sum()):
        return "unknown"
    return "baseline" if baseline < candidate else "candidate"


def _placeholders(case: Case) -> Finding | None:
    is_last = case.positions == case.by_token([len(rollout.token_ids) - 1 for rollout in case.baseline.rollouts])
    for side in case.sides:
        zero = case.usable & (side.logprobs == 0)
        wrong = zero & case.divergent
        if not wrong.any():
            continue
        token = np.bincount(case.token_ids[wrong]).argmax()
        places = {"the last token": is_last, "the first token": case.positions == 0}
        for place, there in (places | {f"token id {token}": case.token_ids == token}).items():
            # A nucleus of one token also scores exactly 0, but it does so anywhere.
            if (wrong & there).sum() >= max(2, 0.5 * wrong.sum()) and zero[there & case.usable].mean() > 0.9:
                count = int((zero & there).sum())
                evidence = (
                    f"The {side.name} has a logprob of exactly 0 on {place} {count} times, "
                    f"where the other side's average {-case.mean(zero & there):.3g}."
                )
                fix = "Keep the engine's own logprob for this token, or mask it out of the loss; never pad with 0.0."
                return Finding(side.name, evidence, fix, case.without(zero & there), {"tokens": count}, certain=True)
    return None


def _dropped(case: Case) -> Finding | None:
    gaps = [parting for parting in partings(case) if parting.is_gap]
    for side in case.sides:
        lengths, whole = ([len(rollout.token_ids) for rollout in s.rollouts] for s in (side, case.other(side)))
        short = [gap for gap in gaps if lengths[gap.row] < whole[gap.row]]
        if short := [gap for gap in short if side.rollouts[gap.row].finish_reason not in _INTERRUPTED]:
            evidence = (
                f"The {side.name} lacks tokens in {len(short)} of {len(lengths)} sampled rollouts: "
                f"in one it has {lengths[short[0].row]:,} of {whole[short[0].row]:,}."
            )
            fix = "Keep every generated id, EOS and stop tokens included, and use one length limit on both sides."
            return ids_finding(case, side.name, evidence, fix, [gap.row for gap in short], short[0].position)
    return None


CHECK = Check("alignment", "meaning", 20, find, structural=True)
