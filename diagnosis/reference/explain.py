"""Turns what the reference says each side does into causes: a cause is a hypothesis that the sides do not share."""

import re
from dataclasses import replace

import numpy as np

from rolltape.analysis.noise.model import prior
from rolltape.diagnosis.breakdown import Breakdown
from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Explanation, all_checks
from rolltape.diagnosis.reference.fit import Accepted, Fit, values_of, without
from rolltape.diagnosis.reference.rescore import Rescorer
from rolltape.replayer.backends.reference import ModelSettings, model_settings
from rolltape.replayer.backends.reference.client import Reference
from rolltape.replayer.checkpoints import locate
from rolltape.replayer.driver.arguments import carry_over, without_model
from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError

# The error of rescoring from a sketch, in nats.
_TOLERANCE = 3e-3


def with_reference(start: Breakdown, reference: Reference, model: str | None, checkpoints: dict[int, str]) -> Breakdown:
    """The breakdown with the causes that rescoring finds, and with the reference's logprobs in its case."""
    breakdown = start.copy()
    settings = _model_settings(start.case, model, checkpoints)
    fits = _Fits(Rescorer(start.case, reference, settings, checkpoints))

    # A dump may not say its temperature. If one side was found to apply one, the other should have too.
    is_undeclared = all(rollout.sampling.get("temperature") is None for rollout in start.case.baseline.rollouts)
    if is_undeclared and len(temperatures := fits.values("temperature")) == 1:
        breakdown.case = _declaring(start.case, temperatures.pop())
        fits = _Fits(Rescorer(breakdown.case, reference, settings, checkpoints))

    fits.subtract(breakdown)

    case = replace(breakdown.case, reference=fits.sound_logprobs())
    nearest = min(case.distances())
    # The reference itself may have had to run in bfloat16.
    coarser = prior()[case.noise.architecture]["bfloat16"].body / case.noise.body
    if nearest <= 2 * max(case.mean(), max(coarser, 1) * case.expected.mean()):
        breakdown.case = case
    elif len(breakdown.found) == len(start.found):
        raise RolltapeError(
            f"the one at hand is {nearest:.2g} nats a token from both traces, so it has other weights. "
            "Give theirs with --model or --weights."
        )
    return breakdown


def _model_settings(case: Case, model: str | None, checkpoints: dict[int, str]) -> ModelSettings:
    """The model as the baseline built it, at full precision."""
    engine = case.baseline.engine if case.baseline.engine.model else case.candidate.engine
    name = model or engine.model or checkpoints.get(0)
    if not name:
        raise RolltapeError("the traces do not say which it is. Name it with --model.")

    carried = carry_over(engine)[0]
    if name != engine.model:
        carried = without_model(carried, engine.model)
    return replace(model_settings(locate(name) or name, carried, {}), head_dtype=None, tokenizer=None)


def _declaring(case: Case, temperature: float) -> Case:
    declared = {"temperature": temperature}
    rollouts = [replace(rollout, sampling=rollout.sampling | declared) for rollout in case.baseline.rollouts]
    return replace(case, baseline=replace(case.baseline, rollouts=rollouts))


class _Fits:
    """The hypotheses that hold for each side. Each is dropped from its side once it has been named as a cause."""

    def __init__(self, rescorer: Rescorer) -> None:
        self._rescorer = rescorer
        self._accepted = {side.name: Fit(rescorer, side).best() for side in rescorer.case.sides}

    def values(self, setting: str) -> set[float]:
        """What the sides were found to use, where that is not the declared value."""
        return {accepted[setting].value for accepted in self._accepted.values() if setting in accepted}

    def sound_logprobs(self) -> Array:
        """What a sound engine reports, given the hypotheses that both sides share."""
        return self._rescored(self._rescorer.case.baseline, self._accepted["baseline"])

    def subtract(self, breakdown: Breakdown) -> None:
        """Only the rescored tokens can be corrected, so the first cause narrows the breakdown to them."""
        whole, count = breakdown.case, len(breakdown.found)
        rescored = self._rescorer.case
        breakdown.narrow(replace(rescored, floor=np.maximum(rescored.floor, _TOLERANCE)))

        for check in all_checks():
            if explanation := self._explain(breakdown.case, check.code):
                breakdown.add(check, explanation)

        if len(breakdown.found) == count:
            breakdown.case = whole

    def _explain(self, case: Case, code: str) -> Explanation | None:
        rest, found, remaining = case, [], {}
        for side in case.sides:
            if own := self._own(side, case.other(side), code):
                remaining[side.name] = without(self._accepted[side.name], *own)
                found.append(self._undo(rest, side, own, remaining[side.name]))
                rest = found[-1].rest

        # Two fits of one shared value can differ slightly; then taking both away changes nothing.
        if not found or (len(found) == 2 and rest.mean() > 0.8 * case.mean()):
            return None

        self._accepted |= remaining
        if len(found) == 1:
            return found[0]

        one, other = found
        evidence = f"{one.evidence} {other.evidence}"
        fix = _joined([one.fix, other.fix])
        return Explanation("both", evidence, fix, rest, one.figures | other.figures, certain=True)

    def _own(self, side: Scores, other: Scores, code: str) -> Accepted:
        """The hypotheses of this cause that hold for `side` alone."""
        theirs = values_of(self._accepted[other.name])
        return {
            setting: hypothesis
            for setting, hypothesis in self._accepted[side.name].items()
            if hypothesis.code == code and theirs.get(setting) != hypothesis.value
        }

    def _undo(self, case: Case, side: Scores, own: Accepted, remaining: Accepted) -> Explanation:
        with_them = self._rescored(side, self._accepted[side.name])
        without_them = self._rescored(side, remaining)
        change = np.where(case.usable, np.nan_to_num(without_them - with_them), 0)

        # The top-k lists are not corrected, so they no longer pair with the other side's.
        rest = case.corrected(replace(side, top_ids=np.full_like(side.top_ids, -1)), side.logprobs + change)

        # The change is an estimate, whose error must not be taken for another cause.
        size = np.abs(change)
        error = 0.05 * (size + size.sum() / max(1, case.usable.sum()))
        if own.keys() & {"top_k", "top_p", "min_p"}:
            # Rounding moves tokens across the edge of the kept set: the mass jumps, or the token itself scores -inf.
            error += 0.5 * size
            rest = rest.without(np.isneginf(side.logprobs))
        rest = replace(rest, floor=rest.floor + error)

        observed = getattr(self._rescorer.case, side.name).logprobs
        before, after = (np.abs(rescored - observed)[case.usable].mean() for rescored in (without_them, with_them))
        claims = " and ".join(hypothesis.claim for hypothesis in own.values())
        evidence = (
            f"The {side.name} {claims}. Rescored that way, "
            f"the reference is {after:.3g} nats a token from it instead of {before:.3g}."
        )

        figures = {f"{side.name}_before": before, f"{side.name}_after": after}
        figures |= {setting: value for setting, value in values_of(own).items() if type(value) in (int, float)}
        fix = _joined([hypothesis.fix for hypothesis in own.values()])
        return Explanation(side.name, evidence, fix, rest, figures, certain=True)

    def _rescored(self, side: Scores, accepted: Accepted) -> Array:
        """For all the sample's tokens, with NaN for those that the reference did not score."""
        logprobs = np.full(len(side.logprobs), np.nan)
        logprobs[self._rescorer.tokens] = self._rescorer.rescore(side, values_of(accepted))
        return logprobs


def _joined(texts: list[str]) -> str:
    """Each sentence once."""
    sentences = [sentence for text in texts for sentence in re.split(r"(?<=\.) ", text)]
    return " ".join(dict.fromkeys(sentences))
